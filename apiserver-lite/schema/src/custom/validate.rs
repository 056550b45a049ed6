//! Holds an object to its schema's constraints, and then to its rules.
//!
//! An update is not blamed for a value that it leaves as it was, so that a schema can be tightened under stored objects.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::rules::Allowance;
use super::{Check, Node, Type, formats};
use crate::Violation;
use crate::error::note;
use crate::path::Path;
use crate::shape::Identity;

/// After one of these, rules could not rely on the types and sizes that they were written for.
const BLOCKING: [&str; 5] =
    ["FieldValueNotSupported", "FieldValueRequired", "FieldValueTooLong", "FieldValueTooMany", "FieldValueTypeInvalid"];

pub(super) fn validate(root: &Node, object: &Value, old: Option<&Value>) -> Vec<Violation> {
    let mut found = Vec::new();
    check_value(root, object, old, &Path::ROOT, &mut found);
    if root.has_rules && found.iter().any(|violation| BLOCKING.contains(&violation.reason)) {
        let why = "some validation rules were not checked because the object was invalid; correct the existing errors to complete validation";
        found.push(Violation::invalid("", &Value::Null, why));
    } else {
        check_rules(root, object, old, &Path::ROOT, &Allowance::for_object(), &mut found);
    }
    found
}

/// Calls `visit` for each part of a value that has a node, with the part that it replaces if that can be told.
fn for_each_part(
    node: &Node,
    value: &Value,
    old: Option<&Value>,
    path: &Path,
    mut visit: impl FnMut(&Node, &Value, Option<&Value>, &Path),
) {
    match (value, &node.elements) {
        (Value::Object(fields), _) => {
            for (name, value) in fields {
                if let Some(child) = node.child(name) {
                    visit(child, value, old.and_then(|old| old.get(name)), &path.field(name));
                }
            }
        }
        (Value::Array(items), Some(elements)) => {
            let keyed = old.and_then(Value::as_array).filter(|_| matches!(node.identity, Identity::Keys(_)));
            let before: HashMap<_, _> = keyed.into_iter().flatten().map(|item| (node.identify(item), item)).collect();
            // Only a list that is unchanged as a whole lets items without keys be paired.
            let unchanged = old == Some(value);
            for (index, item) in items.iter().enumerate() {
                let old =
                    if unchanged { Some(item) } else { keyed.and_then(|_| before.get(&node.identify(item)).copied()) };
                visit(elements, item, old, &path.index(index));
            }
        }
        _ => {}
    }
}

fn check_rules(
    node: &Node,
    value: &Value,
    old: Option<&Value>,
    path: &Path,
    allowance: &Allowance,
    found: &mut Vec<Violation>,
) {
    if !node.has_rules || value.is_null() || allowance.is_spent() {
        return;
    }
    for violation in super::rules::check(node, value, old.filter(|old| !old.is_null()), path, allowance) {
        note(found, || violation);
    }
    for_each_part(node, value, old, path, |node, value, old, path| {
        check_rules(node, value, old, path, allowance, found)
    });
}

fn check_value(node: &Node, value: &Value, old: Option<&Value>, path: &Path, found: &mut Vec<Violation>) {
    if old == Some(value) || value.is_null() && node.nullable {
        return;
    }
    if let Some(violation) = check_type(node, value, path) {
        return note(found, || violation);
    }
    let violations = node.checks.iter().flat_map(|check| run(check, value, path));
    // A text that is too long is not worth matching, and gets one complaint.
    let limit = if value.is_string() { 1 } else { usize::MAX };
    violations.take(limit).for_each(|violation| note(found, || violation));

    if node.is_resource && path.depth() > 0 {
        let missing = ["apiVersion", "kind"].into_iter().filter(|name| value[name].as_str().is_none_or(str::is_empty));
        missing.for_each(|name| note(found, || Violation::required(path.field(name), "")));
    }
    let mut seen = HashSet::new();
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        if let Some(repeated) = node.identify(item).and_then(|identity| seen.replace(identity)) {
            note(found, || Violation::duplicate(path.index(index), &repeated));
        }
    }
    for_each_part(node, value, old, path, |node, value, old, path| check_value(node, value, old, path, found));
}

fn type_of(value: &Value) -> Type {
    match value {
        Value::Null => Type::Any,
        Value::Bool(_) => Type::Boolean,
        Value::Number(number) if number.is_i64() => Type::Integer,
        Value::Number(_) => Type::Number,
        Value::String(_) => Type::String,
        Value::Array(_) => Type::Array,
        Value::Object(_) => Type::Object,
    }
}

fn check_type(node: &Node, value: &Value, path: &Path) -> Option<Violation> {
    let actual = type_of(value);
    let fits = match (node.ty, actual) {
        (Type::Any, _) | (Type::Number, Type::Integer) | (Type::IntOrString, Type::Integer | Type::String) => true,
        (wanted, actual) => wanted == actual,
    };
    let (wanted, shown) = match (node.format.as_deref(), value) {
        _ if !fits => (node.ty.name(), if value.is_null() { "null" } else { actual.name() }.into()),
        (Some(format), Value::String(text)) if !formats::conforms(format, text) => (format, value.clone()),
        (Some("int32"), Value::Number(number))
            if number.as_i64().is_some_and(|whole| i32::try_from(whole).is_err()) =>
        {
            ("int32", value.clone())
        }
        _ => return None,
    };
    let violation = Violation::invalid(path, &shown, format_args!("{path} in body must be of type {wanted}: {shown}"));
    Some(Violation { reason: "FieldValueTypeInvalid", ..violation })
}

fn run(check: &Check, value: &Value, path: &Path) -> Vec<Violation> {
    let (Check::AllOf(nodes) | Check::AnyOf(nodes) | Check::OneOf(nodes) | Check::NoneOf(nodes)) = check else {
        return Vec::from_iter(run_simple(check, value, path));
    };
    let mut outcomes = vec![Vec::new(); nodes.len()];
    nodes.iter().zip(&mut outcomes).for_each(|(node, found)| check_value(node, value, None, path, found));
    let demand = match (check, outcomes.iter().filter(|found| found.is_empty()).count()) {
        (Check::AllOf(_), _) => return outcomes.concat(),
        (Check::AnyOf(_), 0) => "validate at least one schema (anyOf)".into(),
        (Check::OneOf(_), 0) => "validate one and only one schema (oneOf). Found none valid".into(),
        (Check::OneOf(_), met @ 2..) => {
            format!("validate one and only one schema (oneOf). Found {met} valid alternatives")
        }
        (Check::NoneOf(_), 1..) => "not validate the schema (not)".into(),
        _ => return Vec::new(),
    };
    // If no alternative is met, the complaints of the nearest say what to do.
    let nearest = outcomes.into_iter().min_by_key(Vec::len).unwrap_or_default();
    [vec![Violation::invalid("", &"".into(), format_args!("\"{path}\" must {demand}"))], nearest].concat()
}

fn run_simple(check: &Check, value: &Value, path: &Path) -> Option<Violation> {
    let should = |shown: &Value, what: std::fmt::Arguments| {
        Violation::invalid(path, shown, format_args!("{path} in body should {what}"))
    };
    let or_equal = |exclusive| if exclusive { "" } else { " or equal to" };
    let size = |ty: Type| match value {
        _ if type_of(value) != ty => None,
        Value::Array(items) => Some(items.len()),
        Value::Object(fields) => Some(fields.len()),
        _ => Some(value.as_str()?.chars().count()),
    };
    match *check {
        Check::Required(ref name) => {
            (!value.as_object()?.contains_key(name)).then(|| Violation::required(path.field(name), ""))
        }
        Check::Enum(ref values) => (!values.contains(value)).then(|| Violation::unsupported(path, value, values)),
        Check::Maximum { limit, exclusive } => {
            let number = value.as_f64()?;
            (number > limit || exclusive && number == limit)
                .then(|| should(value, format_args!("be less than{} {limit}", or_equal(exclusive))))
        }
        Check::Minimum { limit, exclusive } => {
            let number = value.as_f64()?;
            (number < limit || exclusive && number == limit)
                .then(|| should(value, format_args!("be greater than{} {limit}", or_equal(exclusive))))
        }
        Check::MultipleOf(factor) => {
            let quotient = value.as_f64()? / factor;
            ((quotient - quotient.round()).abs() > 1e-9)
                .then(|| should(value, format_args!("be a multiple of {factor}")))
        }
        Check::Longest(ty, limit) => size(ty).filter(|&size| size > limit).map(|size| match ty {
            Type::String => Violation::new(
                path,
                "FieldValueTooLong",
                "Too long",
                format_args!("may not be more than {limit} bytes"),
            ),
            _ => Violation::new(
                path,
                "FieldValueTooMany",
                format_args!("Too many: {size}"),
                format_args!("must have at most {limit} items"),
            ),
        }),
        Check::Shortest(ty, limit) => size(ty).filter(|&size| size < limit).map(|size| match ty {
            Type::String => should(value, format_args!("be at least {limit} chars long")),
            Type::Array => should(&size.into(), format_args!("have at least {limit} items")),
            _ => should(&size.into(), format_args!("have at least {limit} properties")),
        }),
        Check::Pattern(ref pattern, ref text) => {
            (!pattern.is_match(value.as_str()?)).then(|| should(value, format_args!("match '{text}'")))
        }
        Check::AllOf(_) | Check::AnyOf(_) | Check::OneOf(_) | Check::NoneOf(_) => None,
    }
}
