//! `x-kubernetes-validations`: rules in the Common Expression Language.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use base64::Engine;
use cel::common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators};
use cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

use super::comprehensions::{call, int};
pub(super) use super::library::Allowance;
use super::typing::{Operand, Operands, Scope};
use super::{Node, RESOURCE_FIELDS, Type, formats, library, time, unordered};
use crate::Violation;
use crate::normalize::BASE64;
use crate::path::Path;

/// The parser and the interpreter recurse, so these bound their stacks.
const MAX_RULE_BYTES: usize = 10_000;
const MAX_DEPTH: u16 = 48;
/// The parser's frames are too large for a worker's stack. Only the part of this that a rule needs is ever touched.
const PARSER_STACK_BYTES: usize = 128 << 20;

const KEYWORDS: [&str; 21] = [
    "as",
    "break",
    "const",
    "continue",
    "else",
    "false",
    "for",
    "function",
    "if",
    "import",
    "in",
    "let",
    "loop",
    "namespace",
    "null",
    "package",
    "return",
    "true",
    "var",
    "void",
    "while",
];

#[derive(Debug)]
pub(super) struct Rule {
    pub(super) text: String,
    pub(super) expression: IdedExpr,
    message: Option<String>,
    pub(super) message_expression: Option<IdedExpr>,
    pub(super) reason: String,
    /// Below the rule's own place, as in `.a.b` or `.a['b.c']`.
    pub(super) field_path: String,
    /// Whether it compares with `oldSelf`.
    pub(super) is_transition: bool,
    /// Whether it needs the copies that [`unordered`] makes.
    needs_sorted: bool,
    pub(super) optional_old_self: bool,
}

impl Rule {
    pub(super) fn compile(source: &Value, node: &Node, path: &str) -> Result<Self, Violation> {
        let text = |key: &str| source[key].as_str().map(str::trim).filter(|text| !text.is_empty());
        let optional_old_self = source["optionalOldSelf"] == true;
        let compile = |key: &str| {
            let refuse = |why| {
                Violation::invalid(format!("{path}.{key}"), &source[key], format_args!("compilation failed: {why}"))
            };
            text(key)
                .map(|text| compile(text, node, Scope::of_rule(node, optional_old_self)).map_err(refuse))
                .transpose()
        };
        let expression =
            compile("rule")?.ok_or_else(|| Violation::required(format!("{path}.rule"), "rule is not specified"))?;
        let message_expression = compile("messageExpression")?;
        let uses = |expression: &IdedExpr, names: [&str; 2]| {
            let references = expression.references();
            names.into_iter().any(|name| references.has_variable(name))
        };
        let copies = [unordered::SELF, unordered::OLD_SELF];
        let needs_sorted = message_expression.iter().chain([&expression]).any(|part| uses(part, copies));
        Ok(Self {
            is_transition: uses(&expression, ["oldSelf", unordered::OLD_SELF]),
            needs_sorted,
            text: text("rule").unwrap_or_default().into(),
            expression,
            message: text("message").map(str::to_owned),
            message_expression,
            reason: text("reason").unwrap_or_default().into(),
            field_path: text("fieldPath").unwrap_or_default().into(),
            optional_old_self,
        })
    }

    fn failure(&self, node: &Node, path: &Path, context: &Context) -> Violation {
        let ty = node.ty;
        let message = match self.message_expression.as_ref().map(|expression| context.resolve(expression)) {
            Some(Ok(Cel::String(message))) if !message.trim().is_empty() && !message.contains('\n') => {
                message.to_string()
            }
            _ => self.message.clone().unwrap_or_else(|| format!("failed rule: {}", self.text)),
        };
        let field = format!("{path}{}", field_path(node, &self.field_path).as_ref().unwrap_or(&self.field_path));
        let field = field.trim_start_matches('.');
        match self.reason.as_str() {
            "FieldValueForbidden" => Violation::forbidden(field, message),
            "FieldValueRequired" => Violation::required(field, message),
            "FieldValueDuplicate" => Violation::duplicate(field, &ty.name().into()),
            _ => Violation::invalid(field, &ty.name().into(), message),
        }
    }
}

/// Runs a node's own rules.
pub(super) fn check(
    node: &Node,
    value: &Value,
    old: Option<&Value>,
    path: &Path,
    allowance: &Allowance,
) -> Vec<Violation> {
    let applies =
        |rule: &&Rule| if rule.is_transition { old.is_some() || rule.optional_old_self } else { old != Some(value) };
    let rules: Vec<_> = node.rules.iter().filter(applies).collect();
    if rules.is_empty() {
        return Vec::new();
    }
    let mut context = library::context();
    context.add_variable_from_value("self", convert(Some(node), value));
    let mut found = Vec::new();
    for rule in rules {
        let bind_old = |old: Option<Cel>| if rule.optional_old_self { library::optional(old) } else { old.into() };
        if rule.is_transition {
            context.add_variable_from_value("oldSelf", bind_old(old.map(|old| convert(Some(node), old))));
        }
        if rule.needs_sorted {
            let sorted = |value: &Value| convert(Some(node), &unordered::sorted(node, value));
            context.add_variable_from_value(unordered::SELF, sorted(value));
            context.add_variable_from_value(unordered::OLD_SELF, bind_old(old.map(sorted)));
        }
        let label = rule.message.as_ref().unwrap_or(&rule.text);
        let outcome = context.resolve(&rule.expression);
        let broken = |why: String| Violation::invalid(path, &node.ty.name().into(), why);
        if allowance.is_spent() {
            found.push(broken(
                "validation failed due to running out of cost budget, no further validation rules will be run".into(),
            ));
            break;
        }
        found.extend(match outcome {
            Ok(Cel::Bool(true)) => None,
            Ok(_) => Some(rule.failure(node, path, &context)),
            Err(ExecutionError::NoSuchKey(key)) => Some(broken(format!("no such key: {key} evaluating rule: {label}"))),
            Err(error) => Some(broken(format!("{error} evaluating rule: {label}"))),
        });
    }
    found
}

pub(super) fn compile(text: &str, node: &Node, scope: Scope) -> Result<IdedExpr, String> {
    if text.len() > MAX_RULE_BYTES {
        return Err(format!("the expression is longer than {MAX_RULE_BYTES} bytes"));
    }
    let parse = || {
        let mut expression =
            library::parser().max_recursion_depth(MAX_DEPTH).parse(text).map_err(|errors| errors.to_string())?;
        let operands = scope.operands(&expression);
        prepare(&mut expression, node, &operands, 0).map(|()| expression)
    };
    std::thread::scope(|threads| {
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(threads, parse);
        parser.map_err(|error| format!("starting the parser: {error}"))?.join().map_err(|_| "the parser failed")?
    })
}

/// Refuses unknown functions and fields, and makes each loop and search draw on the allowance.
fn prepare(expression: &mut IdedExpr, node: &Node, operands: &Operands, depth: u16) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("the expression is nested more than {MAX_DEPTH} levels deep"));
    }
    selected(&expression.expr, node)?;
    if let Expr::Call(call) = &mut expression.expr
        && let Some(simpler) = lower(call, operands.get(&expression.id).copied())?
    {
        expression.expr = simpler;
    }
    match &mut expression.expr {
        Expr::Call(call) => {
            if !library::declares(call) {
                return Err(format!("undeclared reference to '{}'", call.func_name));
            }
            if call.func_name == "matches" {
                call.func_name = library::MATCHES.into();
            }
            if let (operators::IN, [_, searched]) = (call.func_name.as_str(), call.args.as_mut_slice()) {
                meter(searched);
            }
            let is_unordered =
                |side: &IdedExpr| matches!(selected(&side.expr, node), Ok(Some(node)) if unordered::occurs_in(node));
            if matches!(call.func_name.as_str(), operators::EQUALS | operators::NOT_EQUALS)
                && call.args.iter().all(is_unordered)
            {
                call.args.iter_mut().for_each(unordered::redirect);
            }
        }
        Expr::Comprehension(fold) => meter(&mut fold.iter_range),
        Expr::Struct(literal) => return Err(format!("undeclared reference to '{}'", literal.type_name)),
        _ => {}
    }
    parts(&mut expression.expr).into_iter().try_for_each(|part| prepare(part, node, operands, depth + 1))
}

pub(super) fn parts(expression: &mut Expr) -> Vec<&mut IdedExpr> {
    match expression {
        Expr::Call(call) => call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::Comprehension(fold) => {
            vec![&mut fold.iter_range, &mut fold.accu_init, &mut fold.loop_cond, &mut fold.loop_step, &mut fold.result]
        }
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Map(map) => {
            let pairs = map.entries.iter_mut().map(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(pair) => vec![&mut pair.key, &mut pair.value],
                EntryExpr::StructField(field) => vec![&mut field.value],
            });
            pairs.flatten().collect()
        }
        Expr::Select(select) => vec![&mut select.operand],
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Vec::new(),
    }
}

/// Spells a call that the interpreter has no type for in those that it has: a format is its name, and a duration or a
/// timestamp is microseconds.
fn lower(written: &mut CallExpr, operand: Option<Operand>) -> Result<Option<Expr>, String> {
    let name = written.func_name.as_str();
    Ok(match (written.target.as_deref_mut(), written.args.as_mut_slice()) {
        (None, [seconds]) if name == "timestamp" && operand == Some(Operand::Int) => {
            Some(call(name, [call(operators::MULTIPLY, [take(seconds), int(time::SECOND)])]).expr)
        }
        (Some(IdedExpr { expr: Expr::Ident(namespace), .. }), [])
            if namespace == "format" && formats::complaints(name, "").is_some() =>
        {
            Some(Expr::Literal(LiteralValue::String(name.to_owned().into())))
        }
        (Some(target), []) => match (time::unit(name), operand) {
            (Some(unit), Some(Operand::Duration)) => {
                Some(call(operators::DIVIDE, [call("int", [take(target)]), int(unit)]).expr)
            }
            (Some(_), None) => {
                return Err(format!("cannot tell what '{name}' is called on: put that in timestamp() or duration()"));
            }
            _ => None,
        },
        _ => None,
    })
}

fn meter(collection: &mut IdedExpr) {
    *collection = call(library::SPEND, [take(collection)]);
}

/// The node that a chain such as `self.a.b` arrives at, where that can be told.
fn selected<'a>(expression: &Expr, root: &'a Node) -> Result<Option<&'a Node>, String> {
    let Expr::Select(select) = expression else {
        return Ok(matches!(expression, Expr::Ident(name) if name == "self" || name == "oldSelf").then_some(root));
    };
    match selected(&select.operand.expr, root)? {
        Some(parent) if parent.ty == Type::Object => field(parent, &select.field),
        _ => Ok(None),
    }
}

/// `None` for the fields that every resource has, which no schema describes in full.
pub(super) fn field<'a>(parent: &'a Node, field: &str) -> Result<Option<&'a Node>, String> {
    if parent.is_resource && RESOURCE_FIELDS.contains(&field) {
        return Ok(None);
    }
    let property =
        parent.properties.iter().find(|(name, _)| *name == field || escape(name) == field).map(|(_, node)| node);
    property.or(parent.elements.as_deref()).map(Some).ok_or_else(|| format!("undefined field '{field}'"))
}

/// A rule's `fieldPath` as a violation spells it, or `None` if the schema has no such field.
pub(super) fn field_path(node: &Node, path: &str) -> Option<String> {
    if path.is_empty() {
        return Some(String::new());
    }
    let (name, rest) = match path.strip_prefix('.') {
        Some(path) => path.split_at(path.find(['.', '[']).unwrap_or(path.len())),
        None => path.strip_prefix("['")?.split_once("']")?,
    };
    let rest = field_path(node.child(name)?, rest)?;
    Some(if node.properties.contains_key(name) { format!(".{name}{rest}") } else { format!("[{name}]{rest}") })
}

/// How a property is spelled as an identifier.
fn escape(name: &str) -> String {
    if KEYWORDS.contains(&name) {
        return format!("__{name}__");
    }
    name.replace("__", "__underscores__").replace('.', "__dot__").replace('-', "__dash__").replace('/', "__slash__")
}

pub(super) fn convert(node: Option<&Node>, value: &Value) -> Cel {
    match value {
        Value::Null => Cel::Null,
        Value::Bool(flag) => Cel::Bool(*flag),
        Value::Number(number) => match number.as_i64().filter(|_| node.is_none_or(|node| node.ty != Type::Number)) {
            Some(whole) => Cel::Int(whole),
            None => Cel::Float(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => {
            let typed = match node.and_then(|node| node.format.as_deref()) {
                Some("byte") => BASE64.decode(text).ok().map(Cel::from),
                Some("duration") => time::duration(text),
                Some("date-time") => time::timestamp(text),
                Some("date") => time::timestamp(&format!("{text}T00:00:00Z")),
                _ => None,
            };
            typed.unwrap_or_else(|| text.as_str().into())
        }
        Value::Array(items) => Cel::List(Arc::new(
            items.iter().map(|item| convert(node.and_then(|node| node.elements.as_deref()), item)).collect(),
        )),
        Value::Object(fields) => {
            let mut converted = HashMap::new();
            for (name, value) in fields {
                let is_property = node.is_some_and(|node| node.properties.contains_key(name));
                // A null property counts as absent, and the record of owners is nothing that a rule can see.
                if is_property && value.is_null() || !is_property && name == "managedFields" {
                    continue;
                }
                let value = convert(node.and_then(|node| node.child(name)), value);
                if let Some(escaped) = is_property.then(|| escape(name)).filter(|escaped| escaped != name) {
                    converted.insert(escaped, value.clone());
                }
                converted.insert(name.clone(), value);
            }
            converted.into()
        }
    }
}
