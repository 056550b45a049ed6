//! Rules that would run, but not as their author meant. A new definition is refused for them, and a stored one is not.

use cel::IdedExpr;
use serde_json::Value;

use super::rules::{self, Rule};
use super::typing::Scope;
use super::{Node, Type};
use crate::Violation;
use crate::shape::Identity;

const REASONS: [&str; 4] = ["FieldValueDuplicate", "FieldValueForbidden", "FieldValueInvalid", "FieldValueRequired"];

/// `unpaired` is the path of a list above, whose new items cannot be paired with its old ones.
pub(super) fn of(node: &Node, path: &str, unpaired: Option<&str>) -> Vec<Violation> {
    let mut found = Vec::new();
    if !node.has_rules {
        return found;
    }
    for (index, rule) in node.rules.iter().enumerate() {
        found.extend(to_rule(rule, node, &format!("{path}.x-kubernetes-validations[{index}]"), unpaired).err());
    }
    for (name, property) in &node.properties {
        found.extend(of(property, &format!("{path}.properties[{name}]"), unpaired));
    }
    if let Some(elements) = &node.elements {
        let keyword = if node.ty == Type::Array { "items" } else { "additionalProperties" };
        let is_unpaired = node.ty == Type::Array && !matches!(node.identity, Identity::Keys(_));
        found.extend(of(elements, &format!("{path}.{keyword}"), unpaired.or(is_unpaired.then_some(path))));
    }
    found
}

fn to_rule(rule: &Rule, node: &Node, path: &str, unpaired: Option<&str>) -> Result<(), Violation> {
    let invalid = |key: &str, value: Value, why: &str| Err(Violation::invalid(format!("{path}.{key}"), &value, why));
    let text = || Value::from(rule.text.as_str());
    let check = |key: &str, expression: &IdedExpr, wanted: &str, otherwise: &str| match Scope::of_rule(
        node,
        rule.optional_old_self,
    )
    .infer(expression)
    {
        Ok(ty) if ty.may_be(wanted) => Ok(()),
        Ok(_) => invalid(key, text(), otherwise),
        Err(why) => invalid(key, text(), &format!("compilation failed: {why}")),
    };
    check("rule", &rule.expression, "bool", "cel expression must evaluate to a bool")?;
    if let Some(message) = &rule.message_expression {
        check("messageExpression", message, "string", "messageExpression must evaluate to a string")?;
    }
    if let Some(list) = unpaired.filter(|_| rule.is_transition) {
        let why = format!("oldSelf cannot be used on the uncorrelatable portion of the schema within {list}");
        return invalid("rule", text(), &why);
    }
    if rule.optional_old_self && !rule.is_transition {
        return invalid("optionalOldSelf", true.into(), "may not be set if oldSelf is not used in rule");
    }
    if rules::field_path(node, &rule.field_path).is_none() {
        return invalid("fieldPath", rule.field_path.as_str().into(), "must be a valid path");
    }
    if !rule.reason.is_empty() && !REASONS.contains(&rule.reason.as_str()) {
        let reason = rule.reason.as_str().into();
        return Err(Violation::unsupported(format!("{path}.reason"), &reason, &REASONS.map(Value::from)));
    }
    Ok(())
}
