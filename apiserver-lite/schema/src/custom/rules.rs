//! `x-kubernetes-validations`: rules in the Common Expression Language.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use cel::common::ast::{CallExpr, EntryExpr, Expr, operators};
use cel::objects::OptionalValue;
use cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

pub(super) use super::library::Allowance;
use super::{Node, RESOURCE_FIELDS, Type, library};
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
    expression: IdedExpr,
    /// The message if there is one, or else the rule's text.
    label: String,
    message: String,
    message_expression: Option<IdedExpr>,
    reason: String,
    /// Below the rule's own place, as in `.a.b`.
    field_path: String,
    /// Whether it compares with `oldSelf`.
    is_transition: bool,
    optional_old_self: bool,
}

impl Rule {
    pub(super) fn compile(source: &Value, node: &Node, path: &str) -> Result<Self, Violation> {
        let text = |key: &str| source[key].as_str().map(str::trim).filter(|text| !text.is_empty());
        let compile = |key: &str| {
            let refuse = |why| {
                Violation::invalid(format!("{path}.{key}"), &source[key], format_args!("compilation failed: {why}"))
            };
            text(key).map(|text| compile(text, node).map_err(refuse)).transpose()
        };
        let expression =
            compile("rule")?.ok_or_else(|| Violation::required(format!("{path}.rule"), "rule is not specified"))?;
        let rule = text("rule").unwrap_or_default();
        Ok(Self {
            is_transition: expression.references().has_variable("oldSelf"),
            expression,
            label: text("message").unwrap_or(rule).into(),
            message: text("message").map_or_else(|| format!("failed rule: {rule}"), str::to_owned),
            message_expression: compile("messageExpression")?,
            reason: text("reason").unwrap_or_default().into(),
            field_path: text("fieldPath").unwrap_or_default().into(),
            optional_old_self: source["optionalOldSelf"] == true,
        })
    }

    fn failure(&self, ty: Type, path: &Path, context: &Context) -> Violation {
        let message = match self.message_expression.as_ref().map(|expression| context.resolve(expression)) {
            Some(Ok(Cel::String(message))) if !message.trim().is_empty() && !message.contains('\n') => {
                message.to_string()
            }
            _ => self.message.clone(),
        };
        let field = format!("{path}{}", self.field_path);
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
        if rule.is_transition {
            let old = old.map(|old| convert(Some(node), old));
            let optional =
                |old: Option<Cel>| Cel::Opaque(Arc::new(old.map_or_else(OptionalValue::none, OptionalValue::of)));
            context.add_variable_from_value("oldSelf", if rule.optional_old_self { optional(old) } else { old.into() });
        }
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
            Ok(_) => Some(rule.failure(node.ty, path, &context)),
            Err(ExecutionError::NoSuchKey(key)) => {
                Some(broken(format!("no such key: {key} evaluating rule: {}", rule.label)))
            }
            Err(error) => Some(broken(format!("{error} evaluating rule: {}", rule.label))),
        });
    }
    found
}

pub(super) fn compile(text: &str, node: &Node) -> Result<IdedExpr, String> {
    if text.len() > MAX_RULE_BYTES {
        return Err(format!("the expression is longer than {MAX_RULE_BYTES} bytes"));
    }
    let parse = || {
        let mut expression =
            library::parser().max_recursion_depth(MAX_DEPTH).parse(text).map_err(|errors| errors.to_string())?;
        prepare(&mut expression, node, 0).map(|()| expression)
    };
    std::thread::scope(|scope| {
        let parser = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
        parser.map_err(|error| format!("starting the parser: {error}"))?.join().map_err(|_| "the parser failed")?
    })
}

/// Refuses unknown functions and fields, and makes each loop and search draw on the allowance.
fn prepare(expression: &mut IdedExpr, node: &Node, depth: u16) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("the expression is nested more than {MAX_DEPTH} levels deep"));
    }
    selected(&expression.expr, node)?;
    let parts: Vec<&mut IdedExpr> = match &mut expression.expr {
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
            call.target.as_deref_mut().into_iter().chain(&mut call.args).collect()
        }
        Expr::Comprehension(fold) => {
            meter(&mut fold.iter_range);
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
        Expr::Struct(literal) => return Err(format!("undeclared reference to '{}'", literal.type_name)),
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => Vec::new(),
    };
    parts.into_iter().try_for_each(|part| prepare(part, node, depth + 1))
}

fn meter(collection: &mut IdedExpr) {
    let args = vec![std::mem::take(collection)];
    collection.expr = Expr::Call(CallExpr { func_name: library::SPEND.into(), target: None, args });
}

/// The node that a chain such as `self.a.b` arrives at, where that can be told.
fn selected<'a>(expression: &Expr, root: &'a Node) -> Result<Option<&'a Node>, String> {
    let Expr::Select(select) = expression else {
        return Ok(matches!(expression, Expr::Ident(name) if name == "self" || name == "oldSelf").then_some(root));
    };
    let (field, parent) = (&select.field, selected(&select.operand.expr, root)?);
    let Some(parent) = parent.filter(|parent| {
        parent.ty == Type::Object && !(parent.is_resource && RESOURCE_FIELDS.contains(&field.as_str()))
    }) else {
        return Ok(None);
    };
    let property =
        parent.properties.iter().find(|(name, _)| *name == field || escape(name) == *field).map(|(_, node)| node);
    property.or(parent.elements.as_deref()).map(Some).ok_or_else(|| format!("undefined field '{field}'"))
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
                Some("duration") => library::duration(text),
                Some("date-time") => library::timestamp(text),
                Some("date") => library::timestamp(&format!("{text}T00:00:00Z")),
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
