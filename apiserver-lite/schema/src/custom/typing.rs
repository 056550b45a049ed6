//! Finds the mistakes that show without running an expression: unknown variables and fields, and operands that do not
//! go together. Where a type cannot be told, anything passes.

use std::collections::HashMap;

use cel::IdedExpr;
use cel::common::ast::{CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators};

use super::{Node, Type, comprehensions, formats, library, rules, time, unordered};

/// The names of types, and the first parts of functions such as `sets.contains`.
const PREDECLARED: &str =
    "bool bytes double dyn int list map null_type optional_type string type uint format ip lists optional sets strings";
const NUMBERS: [&str; 3] = ["double", "int", "uint"];

#[derive(Clone, Copy)]
pub(super) enum Ty<'a> {
    Unknown,
    Scalar(&'static str),
    /// An object, a map or a list.
    Composite(&'a Node),
    /// Passes for anything, until its value is taken.
    Optional(&'a Node),
}

const BOOL: Ty = Ty::Scalar("bool");
const INT: Ty = Ty::Scalar("int");
const STRING: Ty = Ty::Scalar("string");
const DURATION: &str = "google.protobuf.Duration";
const TIMESTAMP: &str = "google.protobuf.Timestamp";
const SEMVER: &str = "kubernetes.Semver";

/// The types that are all integers to the interpreter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operand {
    Int,
    Duration,
    Timestamp,
}

/// By a call's id, which of them its first operand is known to be.
pub(super) type Operands = HashMap<u64, Operand>;

impl<'a> Ty<'a> {
    pub(super) fn of(node: &'a Node) -> Self {
        match (node.ty, node.format.as_deref()) {
            (Type::Any | Type::IntOrString, _) | (_, Some("byte")) => Self::Unknown,
            (Type::String, Some("date" | "date-time")) => Self::Scalar(TIMESTAMP),
            (Type::String, Some("duration")) => Self::Scalar(DURATION),
            (_, Some("date" | "date-time" | "duration")) => Self::Unknown,
            (Type::Object | Type::Array, _) => Self::Composite(node),
            (Type::String, _) => STRING,
            (Type::Integer, _) => INT,
            (Type::Number, _) => Self::Scalar("double"),
            (Type::Boolean, _) => BOOL,
        }
    }

    pub(super) fn may_be(self, scalar: &str) -> bool {
        ["dyn", scalar].contains(&self.name())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Unknown | Self::Optional(_) => "dyn",
            Self::Scalar(name) => name,
            Self::Composite(node) if node.ty == Type::Array => "list",
            Self::Composite(_) => "map",
        }
    }

    fn is_time(self) -> bool {
        matches!(self, Self::Scalar(DURATION | TIMESTAMP))
    }

    fn operand(self) -> Option<Operand> {
        match self.value() {
            Self::Scalar("int") => Some(Operand::Int),
            Self::Scalar(DURATION) => Some(Operand::Duration),
            Self::Scalar(TIMESTAMP) => Some(Operand::Timestamp),
            _ => None,
        }
    }

    fn value(self) -> Self {
        if let Self::Optional(node) = self { Self::of(node) } else { self }
    }

    fn optional_element(self) -> Self {
        let Self::Composite(Node { elements: Some(elements), .. }) = self.value() else { return Self::Unknown };
        Self::Optional(elements)
    }

    fn optional_field(self, name: &str) -> Self {
        let Self::Composite(node) = self.value() else { return Self::Unknown };
        rules::field(node, name).ok().flatten().map_or(Self::Unknown, Self::Optional)
    }

    fn element(self) -> Self {
        let Self::Composite(Node { elements: Some(elements), .. }) = self else { return Self::Unknown };
        Self::of(elements)
    }

    fn field(self, name: &str) -> Result<Self, String> {
        match self {
            Self::Unknown | Self::Optional(_) => Ok(self.optional_field(name)),
            Self::Composite(node) if node.ty == Type::Object => {
                Ok(rules::field(node, name)?.map_or(Self::Unknown, Self::of))
            }
            _ => Err(format!("type '{}' does not support field selection", self.name())),
        }
    }
}

pub(super) struct Scope<'a> {
    /// Innermost last.
    variables: Vec<(&'a str, Ty<'a>)>,
    first_mistake: Option<String>,
    operands: Operands,
}

impl<'a> Scope<'a> {
    pub(super) fn new(variables: impl IntoIterator<Item = (&'a str, Ty<'a>)>) -> Self {
        let variables = PREDECLARED.split(' ').map(|name| (name, Ty::Unknown)).chain(variables).collect();
        Self { variables, first_mistake: None, operands: Operands::new() }
    }

    pub(super) fn of_rule(node: &'a Node, optional_old_self: bool) -> Self {
        let old = if optional_old_self { Ty::Optional(node) } else { Ty::of(node) };
        Self::new([("self", Ty::of(node)), ("oldSelf", old)])
    }

    pub(super) fn infer(mut self, expression: &'a IdedExpr) -> Result<Ty<'a>, String> {
        let ty = self.visit(expression);
        self.first_mistake.map_or(Ok(ty), Err)
    }

    /// Looks past mistakes, as a stored definition must go on working with those that it has.
    pub(super) fn operands(mut self, expression: &'a IdedExpr) -> Operands {
        self.visit(expression);
        // What has no id was not written by the rule's author.
        self.operands.remove(&0);
        self.operands
    }

    fn visit(&mut self, expression: &'a IdedExpr) -> Ty<'a> {
        self.type_of(expression).unwrap_or_else(|mistake| {
            self.first_mistake.get_or_insert(mistake);
            Ty::Unknown
        })
    }

    fn type_of(&mut self, expression: &'a IdedExpr) -> Result<Ty<'a>, String> {
        match &expression.expr {
            Expr::Literal(literal) => Ok(match literal {
                LiteralValue::Boolean(_) => BOOL,
                LiteralValue::Double(_) => Ty::Scalar("double"),
                LiteralValue::Int(_) => INT,
                LiteralValue::String(_) => STRING,
                LiteralValue::UInt(_) => Ty::Scalar("uint"),
                LiteralValue::Bytes(_) | LiteralValue::Null => Ty::Unknown,
            }),
            Expr::Ident(name) => self.variable(name),
            Expr::Select(select) => {
                let field = self.visit(&select.operand).field(&select.field)?;
                Ok(if select.test { BOOL } else { field })
            }
            Expr::Call(call) => self.call(expression.id, call),
            Expr::Comprehension(fold) => Ok(self.fold(fold)),
            Expr::List(list) => Ok(self.visit_all(&list.elements)),
            Expr::Map(map) => Ok(self.visit_all(map.entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(pair) => vec![&pair.key, &pair.value],
                EntryExpr::StructField(field) => vec![&field.value],
            }))),
            Expr::Struct(_) | Expr::Unspecified => Ok(Ty::Unknown),
        }
    }

    fn call(&mut self, id: u64, call: &'a CallExpr) -> Result<Ty<'a>, String> {
        let operands = call.target.as_deref().into_iter().chain(&call.args);
        let operands: Vec<_> = operands.map(|operand| self.visit(operand)).collect();
        self.operands.extend(operands.first().and_then(|first| first.operand()).map(|first| (id, first)));
        let ty = match (call.func_name.as_str(), operands.as_slice(), last_text(call)) {
            (operators::OPT_SELECT, [object, _], Some(field)) => Some(object.optional_field(field)),
            (function, ..) => result(function, &operands),
        };
        self.first_mistake = self.first_mistake.take().or_else(|| check_literal(call).err());
        ty.ok_or_else(|| {
            let names: Vec<_> = operands.iter().map(|operand| operand.name()).collect();
            format!("found no matching overload for '{}' applied to '({})'", call.func_name, names.join(", "))
        })
    }

    fn fold(&mut self, fold: &'a ComprehensionExpr) -> Ty<'a> {
        let (range, so_far, outer) = (self.visit(&fold.iter_range), self.visit(&fold.accu_init), self.variables.len());
        let item = match (fold.iter_var.as_str(), range.name()) {
            // An entry goes by the type of its collection, which tells that of both its halves.
            (comprehensions::ENTRY, _) => range,
            (_, "list") => range.element(),
            _ => Ty::Unknown,
        };
        self.variables.extend([(fold.accu_var.as_str(), so_far), (fold.iter_var.as_str(), item)]);
        self.visit(&fold.loop_step);
        let result = self.visit(&fold.result);
        self.variables.truncate(outer);
        result
    }

    fn visit_all(&mut self, parts: impl IntoIterator<Item = &'a IdedExpr>) -> Ty<'a> {
        parts.into_iter().for_each(|part| _ = self.visit(part));
        Ty::Unknown
    }

    fn variable(&self, name: &str) -> Result<Ty<'a>, String> {
        let name = match name {
            unordered::SELF => "self",
            unordered::OLD_SELF => "oldSelf",
            name => name,
        };
        let found = self.variables.iter().rfind(|(declared, _)| *declared == name);
        found.map(|(_, ty)| *ty).ok_or_else(|| format!("undeclared reference to '{name}'"))
    }
}

/// What a call gives, or `None` if no values of these types could be its operands.
fn result<'a>(function: &str, operands: &[Ty<'a>]) -> Option<Ty<'a>> {
    use operators::*;
    let alike = |left: Ty, right: Ty| left.may_be(right.name()) || right.may_be(left.name());
    match (function, operands) {
        (LOGICAL_AND | LOGICAL_OR | LOGICAL_NOT, _) => operands.iter().all(|ty| ty.may_be("bool")).then_some(BOOL),
        (CONDITIONAL, &[condition, yes, no]) => {
            (condition.may_be("bool") && alike(yes, no)).then(|| time_among([yes, no]))
        }
        (EQUALS | NOT_EQUALS, &[left, right]) => alike(left, right).then_some(BOOL),
        (LESS | LESS_EQUALS | GREATER | GREATER_EQUALS, &[left, right]) => {
            (alike(left, right) || operands.iter().all(|ty| NUMBERS.contains(&ty.name()))).then_some(BOOL)
        }
        (ADD | SUBSTRACT, &[left, right]) if left.is_time() || right.is_time() => time_sum(function, left, right),
        (ADD | SUBSTRACT | MULTIPLY | DIVIDE | MODULO, &[left, right]) => alike(left, right)
            .then_some(if let (Ty::Scalar(_), Ty::Scalar(_)) = (left, right) { left } else { Ty::Unknown }),
        (library::MATCHES | "contains" | "endsWith" | "startsWith", [_, _]) => {
            operands.iter().all(|ty| ty.may_be("string")).then_some(BOOL)
        }
        (INDEX, [container, _]) => Some(container.element()),
        (library::SPEND, &[collection]) => Some(collection),
        (comprehensions::ENTRIES, &[range]) => (!matches!(range, Ty::Scalar(_))).then_some(range),
        (comprehensions::KEY, [entry]) => Some(match entry.name() {
            "list" => INT,
            "map" => STRING,
            _ => Ty::Unknown,
        }),
        (comprehensions::VALUE, [entry]) => Some(entry.element()),
        (OPT_INDEX, [container, _]) | ("first" | "last", [container]) => Some(container.optional_element()),
        ("value", [optional]) => Some(optional.value()),
        ("orValue", &[optional, otherwise]) => Some(time_among([optional.value(), otherwise])),
        ("min" | "max" | "sum", [list]) => Some(time_among([list.element()])),
        (NEGATE, &[operand]) => Some(time_among([operand])),
        ("size", [_]) => Some(INT),
        _ => library_result(function, operands),
    }
}

/// Likewise, for the functions of times and versions.
fn library_result<'a>(function: &str, operands: &[Ty]) -> Option<Ty<'a>> {
    let take = |wanted: &[&str]| {
        operands.len() == wanted.len() && operands.iter().zip(wanted).all(|(ty, name)| ty.may_be(name))
    };
    let has_version = operands.iter().any(|ty| ty.name() == SEMVER);
    match function {
        "duration" => Some(Ty::Scalar(DURATION)),
        "timestamp" => Some(Ty::Scalar(TIMESTAMP)),
        _ if time::unit(function).is_some() && take(&[DURATION]) => Some(INT),
        _ if time::is_accessor(function) => (take(&[TIMESTAMP]) || take(&[TIMESTAMP, "string"])).then_some(INT),
        "isSemver" => (take(&["string"]) || take(&["string", "bool"])).then_some(BOOL),
        "semver" => (take(&["string"]) || take(&["string", "bool"])).then_some(Ty::Scalar(SEMVER)),
        "major" | "minor" | "patch" => take(&[SEMVER]).then_some(INT),
        "compareTo" if has_version => take(&[SEMVER, SEMVER]).then_some(INT),
        "isLessThan" | "isGreaterThan" if has_version => take(&[SEMVER, SEMVER]).then_some(BOOL),
        _ => Some(Ty::Unknown),
    }
}

fn time_among<'a>(types: impl IntoIterator<Item = Ty<'a>>) -> Ty<'a> {
    types.into_iter().find(|ty| ty.is_time()).unwrap_or(Ty::Unknown)
}

/// A sum or a difference of which one side is a duration or a timestamp.
fn time_sum<'a>(operator: &str, left: Ty, right: Ty) -> Option<Ty<'a>> {
    const SUMS: [(&str, [&str; 3]); 6] = [
        (operators::ADD, [DURATION, DURATION, DURATION]),
        (operators::ADD, [DURATION, TIMESTAMP, TIMESTAMP]),
        (operators::ADD, [TIMESTAMP, DURATION, TIMESTAMP]),
        (operators::SUBSTRACT, [DURATION, DURATION, DURATION]),
        (operators::SUBSTRACT, [TIMESTAMP, DURATION, TIMESTAMP]),
        (operators::SUBSTRACT, [TIMESTAMP, TIMESTAMP, DURATION]),
    ];
    let mut fitting = SUMS.iter().filter(|(name, [a, b, _])| *name == operator && left.may_be(a) && right.may_be(b));
    let (_, [.., sum]) = fitting.next()?;
    Some(if fitting.next().is_none() { Ty::Scalar(sum) } else { Ty::Unknown })
}

/// The last argument, if it is a string that is spelled out.
fn last_text(call: &CallExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &call.args.last()?.expr { Some(text.inner()) } else { None }
}

/// A pattern, a duration or a time that is spelled out must be one.
fn check_literal(call: &CallExpr) -> Result<(), String> {
    let Some(text) = last_text(call) else { return Ok(()) };
    let name = call.func_name.trim_start_matches('@');
    let is_sound = match name {
        "matches" | "find" | "findAll" => formats::pattern(text).is_ok(),
        "duration" => time::duration(text).is_some(),
        "timestamp" => time::timestamp(text).is_some(),
        _ => true,
    };
    if is_sound { Ok(()) } else { Err(format!("invalid {name} argument")) }
}
