//! Comprehensions with two variables, as in `all(key, value, ...)`. The interpreter's loops have one, so each becomes a
//! loop over a collection's entries, whose body binds the two names.

use std::collections::HashMap;
use std::mem::take;

use cel::common::ast::operators::{ADD, CONDITIONAL, EQUALS, LOGICAL_AND, LOGICAL_NOT, LOGICAL_OR, NOT_STRICTLY_FALSE};
use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedEntryExpr, ListExpr, LiteralValue, MapEntryExpr, MapExpr,
};
use cel::common::types::{CelInt, CelList, CelMap, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::parser::{Macro, MacroExprHelper};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr, ParseError};

/// Gives a list of `[index, item]` or of `[key, value]`.
pub(super) const ENTRIES: &str = "@entries";
/// The variable that holds one of those.
pub(super) const ENTRY: &str = "@entry";
/// These give its two halves.
pub(super) const KEY: &str = "@key";
pub(super) const VALUE: &str = "@value";
/// Makes one map of a list of maps.
const MERGE: &str = "@merge";
const RESULT: &str = "@result";

#[derive(Clone, Copy)]
enum Kind {
    All,
    Exists,
    ExistsOne,
    List,
    Map,
    MapEntry,
}

/// With the numbers of arguments that each takes. The third of four is a filter.
const MACROS: [(&str, &[usize], Kind); 7] = [
    ("all", &[3], Kind::All),
    ("exists", &[3], Kind::Exists),
    ("existsOne", &[3], Kind::ExistsOne),
    ("exists_one", &[3], Kind::ExistsOne),
    ("transformList", &[3, 4], Kind::List),
    ("transformMap", &[3, 4], Kind::Map),
    ("transformMapEntry", &[3, 4], Kind::MapEntry),
];

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    for (name, arities, kind) in MACROS {
        for &arity in arities {
            env.add_macro(Macro::receiver(name, arity, move |helper, target, arguments| {
                let [key, value, rest @ ..] = arguments.as_mut_slice() else { return Ok(None) };
                let variables = variables(helper, key, value)?;
                let (Some((body, filter)), Some(range)) = (rest.split_last_mut(), target) else { return Ok(None) };
                let expansion = expand(kind, &variables, take(range), filter.first_mut().map(take), take(body));
                Ok(Some(helper.next_expr(expansion.expr)))
            }))?;
        }
    }
    env.add_overload(ENTRIES, ENTRIES, vec![DYN_TYPE], entries)?;
    env.add_overload(KEY, KEY, vec![DYN_TYPE], half::<0>)?;
    env.add_overload(VALUE, VALUE, vec![DYN_TYPE], half::<1>)?;
    env.add_overload(MERGE, MERGE, vec![DYN_TYPE], merge)
}

fn variables(helper: &MacroExprHelper, key: &IdedExpr, value: &IdedExpr) -> Result<[String; 2], ParseError> {
    match (&key.expr, &value.expr) {
        (Expr::Ident(first), Expr::Ident(second)) if first != second => Ok([first.clone(), second.clone()]),
        (Expr::Ident(name), Expr::Ident(_)) => {
            Err(helper.new_error(value.id, format!("duplicate variable name: {name}")))
        }
        _ => Err(helper.new_error(key.id, "argument must be a simple name")),
    }
}

/// The steps have the forms of the standard macros, by which the interpreter knows to let a later item outweigh an
/// error, and to append in place.
fn expand(
    kind: Kind,
    [key, value]: &[String; 2],
    range: IdedExpr,
    filter: Option<IdedExpr>,
    body: IdedExpr,
) -> IdedExpr {
    let (so_far, part) = (|| name(RESULT), |half| call(half, [name(ENTRY)]));
    let bound = |inner| bind(key, part(KEY), bind(value, part(VALUE), inner));
    let only_if = |condition, step| call(CONDITIONAL, [condition, step, so_far()]);
    let fold = |accu_init, loop_cond, loop_step, result| {
        let (iter_range, iter_var, accu_var) = (call(ENTRIES, [range]), ENTRY.into(), RESULT.into());
        let fold = ComprehensionExpr {
            iter_range,
            iter_var,
            iter_var2: None,
            accu_var,
            accu_init,
            loop_cond,
            loop_step,
            result,
        };
        node(Expr::Comprehension(Box::new(fold)))
    };
    let body = bound(body);
    match kind {
        Kind::All => {
            fold(flag(true), call(NOT_STRICTLY_FALSE, [so_far()]), call(LOGICAL_AND, [so_far(), body]), so_far())
        }
        Kind::Exists => {
            let undecided = call(NOT_STRICTLY_FALSE, [call(LOGICAL_NOT, [so_far()])]);
            fold(flag(false), undecided, call(LOGICAL_OR, [so_far(), body]), so_far())
        }
        Kind::ExistsOne => {
            fold(int(0), flag(true), only_if(body, call(ADD, [so_far(), int(1)])), call(EQUALS, [so_far(), int(1)]))
        }
        Kind::List | Kind::Map | Kind::MapEntry => {
            let item = if matches!(kind, Kind::Map) { map(part(KEY), body) } else { body };
            let step = filter
                .into_iter()
                .fold(call(ADD, [so_far(), list([item])]), |step, filter| only_if(bound(filter), step));
            let items = fold(list([]), flag(true), step, so_far());
            if matches!(kind, Kind::List) { items } else { call(MERGE, [items]) }
        }
    }
}

/// A loop over nothing, whose accumulator is the variable.
fn bind(variable: &str, value: IdedExpr, result: IdedExpr) -> IdedExpr {
    node(Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_range: list([]),
        iter_var: "@unused".into(),
        iter_var2: None,
        accu_var: variable.into(),
        accu_init: value,
        loop_cond: flag(false),
        loop_step: name(variable),
        result,
    })))
}

pub(super) fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

fn name(variable: &str) -> IdedExpr {
    node(Expr::Ident(variable.into()))
}

pub(super) fn flag(value: bool) -> IdedExpr {
    node(Expr::Literal(LiteralValue::Boolean(value.into())))
}

pub(super) fn int(value: i64) -> IdedExpr {
    node(Expr::Literal(LiteralValue::Int(value.into())))
}

fn list<const COUNT: usize>(items: [IdedExpr; COUNT]) -> IdedExpr {
    node(Expr::List(ListExpr::new(items.into())))
}

fn map(key: IdedExpr, value: IdedExpr) -> IdedExpr {
    let expr = EntryExpr::MapEntry(MapEntryExpr { key, value, optional: false });
    node(Expr::Map(MapExpr { entries: vec![IdedEntryExpr { id: 0, expr }] }))
}

pub(super) fn call<const COUNT: usize>(function: &str, arguments: [IdedExpr; COUNT]) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: function.into(), target: None, args: arguments.into() }))
}

fn refusal(why: impl ToString) -> ExecutionError {
    ExecutionError::function_error("comprehension", why)
}

fn items<'a, 'v>(arguments: &'a [CowVal<'_, 'v>]) -> Option<&'a [Box<dyn Val + 'v>]> {
    arguments.first()?.downcast_ref::<CelList>().map(CelList::inner)
}

/// A map's are in the order of its keys, so that a rule gives the same result every time.
fn entries<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let entry = |key: Box<dyn Val + 'v>, value| Box::new(CelList::from(vec![key, value])) as Box<dyn Val + 'v>;
    let entries: Vec<_> = match arguments.first().and_then(|range| range.downcast_ref::<CelMap>()) {
        Some(map) => {
            let mut pairs: Vec<_> = map.iter().collect();
            pairs.sort_unstable_by_key(|(key, _)| *key);
            pairs.into_iter().map(|(key, value)| entry(key.inner().clone_as_boxed(), value.clone())).collect()
        }
        None => {
            let items = items(&arguments).ok_or_else(|| refusal("the range is neither a list nor a map"))?;
            (0_i64..).zip(items).map(|(index, item)| entry(Box::new(CelInt::from(index)), item.clone())).collect()
        }
    };
    Ok(CowVal::owned(CelList::from(entries)))
}

fn half<'b, 'v, const INDEX: usize>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let half = items(&arguments).and_then(|entry| entry.get(INDEX)).ok_or_else(|| refusal("an entry is not a pair"))?;
    Ok(CowVal::Owned(half.clone()))
}

fn merge<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let mut merged = HashMap::new();
    for part in items(&arguments).unwrap_or_default() {
        let part = part.downcast_ref::<CelMap>().ok_or_else(|| refusal("transformMapEntry must give a map"))?;
        for (key, value) in part.iter() {
            if merged.insert(key.clone(), value.clone()).is_some() {
                return Err(ExecutionError::DuplicateKey(key.inner().try_into()?));
            }
        }
    }
    Ok(CowVal::owned(CelMap::from(merged)))
}
