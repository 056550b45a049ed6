//! Fills a ClusterRole with the rules of the roles that its aggregation rule selects.

use std::collections::BTreeSet;

use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule};
use keelson_conventions::Selector;

use crate::observe::{Change, Key, Object, World};
use crate::plan::{Controller, Pass, Plan, Step};
use crate::values::non_empty;

pub(crate) const ROLE_AGGREGATION: Controller = Controller {
    names: &["clusterrole-aggregation-controller", "clusterrole-aggregation"],
    component: "clusterrole-aggregation-controller",
    serial: false,
    wake,
    plan,
};

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    if change.of::<ClusterRole>().is_some() {
        keys.extend(world.all::<ClusterRole>().filter(|role| role.aggregation_rule.is_some()).map(Object::key));
    }
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(role @ ClusterRole { aggregation_rule: Some(_), .. }) = pass.object() else { return };
    let mut rules = Vec::new();
    gather(role, pass.world, &mut BTreeSet::from([role.name()]), &mut rules);
    if rules != role.rules.as_deref().unwrap_or_default() {
        plan.extend(Step::update(role, &ClusterRole { rules: non_empty(rules), ..role.clone() }));
    }
}

/// Follows aggregated roles to their sources, so that roles which select each other cannot keep a withdrawn rule alive.
fn gather<'w>(role: &ClusterRole, world: &'w World, visited: &mut BTreeSet<&'w str>, rules: &mut Vec<PolicyRule>) {
    let Some(aggregation) = &role.aggregation_rule else {
        for rule in role.rules.iter().flatten() {
            if !rules.contains(rule) {
                rules.push(rule.clone());
            }
        }
        return;
    };
    let selectors = aggregation.cluster_role_selectors.iter().flatten().filter_map(|it| Selector::try_from(it).ok());
    for source in selectors.flat_map(|selector| world.select::<ClusterRole>("", &selector)) {
        if visited.insert(source.name()) {
            gather(source, world, visited, rules);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::simulation::{Cluster, object};

    #[test]
    fn a_rule_spreads_through_roles_that_select_each_other_and_is_withdrawn_again() {
        let mut cluster = Cluster::default();
        for (name, other) in [("edit", "view"), ("view", "edit")] {
            let rule = json!({"clusterRoleSelectors": [{"matchLabels": {"to": name}}]});
            cluster.create(object(
                "ClusterRole",
                name,
                json!({"metadata": {"labels": {"to": other}}, "aggregationRule": rule}),
            ));
        }
        let rules = json!([{"verbs": ["get"], "resources": ["widgets"]}]);
        cluster.create(object(
            "ClusterRole",
            "widgets",
            json!({"metadata": {"labels": {"to": "view"}}, "rules": rules}),
        ));
        assert_eq!(cluster.get("ClusterRole", "edit")["rules"], rules);
        cluster.delete("ClusterRole", "widgets", "Background");
        assert!(cluster.list("ClusterRole").all(|role| role["rules"].is_null()));
    }
}
