//! Sets and keyed lists are equal whatever their order, and the interpreter's lists are not. So a comparison of two
//! fields that hold such lists is pointed at copies of `self` and `oldSelf` in which they are sorted.

use cel::IdedExpr;
use cel::common::ast::Expr;
use serde_json::Value;

use super::Node;
use crate::shape::Identity;

/// No rule can spell these. They avoid `@`, as the interpreter lists no such name among the references.
pub(super) const SELF: &str = "#self";
pub(super) const OLD_SELF: &str = "#oldSelf";

pub(super) fn occurs_in(node: &Node) -> bool {
    !matches!(node.identity, Identity::Atomic)
        || node.properties.values().chain(node.elements.as_deref()).any(occurs_in)
}

/// Makes a chain such as `self.a.b` start at the sorted copy.
pub(super) fn redirect(chain: &mut IdedExpr) {
    match &mut chain.expr {
        Expr::Select(select) => redirect(&mut select.operand),
        Expr::Ident(name) => *name = if name == "self" { SELF } else { OLD_SELF }.into(),
        _ => {}
    }
}

pub(super) fn sorted(node: &Node, value: &Value) -> Value {
    let part = |node: Option<&Node>, value: &Value| node.map_or_else(|| value.clone(), |node| sorted(node, value));
    match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| (name.clone(), part(node.child(name), value))).collect()
        }
        Value::Array(items) => {
            let mut items: Vec<_> = items.iter().map(|item| part(node.elements.as_deref(), item)).collect();
            // The sort is stable, and the items of other lists all have the same key.
            items.sort_by_cached_key(|item| node.identify(item).map(|identity| identity.to_string()));
            items.into()
        }
        _ => value.clone(),
    }
}
