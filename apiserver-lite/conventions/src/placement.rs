//! Where a pod may run: tolerations, node selectors and required node affinity.

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint, Toleration,
};

use crate::selector::Operator;

/// Whether any of the tolerations covers the taint.
pub fn tolerates(tolerations: &[Toleration], taint: &Taint) -> bool {
    fn text(field: &Option<String>) -> &str {
        field.as_deref().unwrap_or_default()
    }
    tolerations.iter().any(|toleration| {
        let covers = |own: &str, taints: &str| own.is_empty() || own == taints;
        covers(text(&toleration.effect), &taint.effect)
            && covers(text(&toleration.key), &taint.key)
            && match text(&toleration.operator) {
                "" | "Equal" => text(&toleration.value) == text(&taint.value),
                operator => operator == "Exists",
            }
    })
}

/// Whether any term of the selector matches the node.
pub fn node_selector_matches(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| node_selector_term_matches(term, node))
}

/// Whether the node meets every requirement of the term. An empty term matches no node.
pub fn node_selector_term_matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let expressions = term.match_expressions.as_deref().unwrap_or_default();
    let fields = term.match_fields.as_deref().unwrap_or_default();
    let field = |key: &str| node.metadata.name.as_deref().filter(|_| key == "metadata.name");
    !(expressions.is_empty() && fields.is_empty())
        && expressions.iter().all(|requirement| holds(requirement, label(node, &requirement.key)))
        && fields.iter().all(|requirement| holds(requirement, field(&requirement.key)))
}

/// Whether the node meets the pod's `nodeSelector` and its required node affinity.
pub fn pod_fits_node(spec: &PodSpec, node: &Node) -> bool {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
    spec.node_selector.iter().flatten().all(|(key, value)| label(node, key) == Some(value))
        && required.is_none_or(|selector| node_selector_matches(selector, node))
}

fn label<'a>(node: &'a Node, key: &str) -> Option<&'a str> {
    node.metadata.labels.as_ref()?.get(key).map(String::as_str)
}

fn holds(requirement: &NodeSelectorRequirement, actual: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    Operator::from_api(&requirement.operator).is_some_and(|operator| operator.holds(actual, values))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_empty_key_or_effect_tolerates_any() {
        let taint = from_value(json!({"key": "k", "value": "v", "effect": "NoSchedule"})).unwrap();
        let cases = [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "k", "value": "v"}), true),
            (json!({"key": "k"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"key": "k", "operator": "Exists", "effect": "NoExecute"}), false),
        ];
        for (toleration, expected) in cases {
            assert_eq!(tolerates(&[from_value(toleration.clone()).unwrap()], &taint), expected, "{toleration}");
        }
    }

    #[test]
    fn a_term_needs_all_of_its_requirements_and_at_least_one() {
        let node = from_value(json!({"metadata": {"name": "n", "labels": {"cores": "8"}}})).unwrap();
        let many = json!([{"key": "cores", "operator": "Gt", "values": ["4"]}]);
        let named = |name| json!([{"key": "metadata.name", "operator": "In", "values": [name]}]);
        let cases = [
            (json!({}), false),
            (json!({"matchExpressions": many, "matchFields": named("n")}), true),
            (json!({"matchExpressions": many, "matchFields": named("other")}), false),
            (json!({"matchExpressions": [{"key": "zone", "operator": "NotIn", "values": ["a"]}]}), true),
        ];
        for (term, expected) in cases {
            assert_eq!(node_selector_term_matches(&from_value(term.clone()).unwrap(), &node), expected, "{term}");
        }
    }
}
