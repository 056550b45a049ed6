//! FlowSchemas and PriorityLevelConfigurations. They are stored for aggregated servers, which do not become ready
//! before they have listed both.

use keelson_conventions::names;
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::Rules;
use crate::table::{AGE, NONE, computed, number, text};

const QUEUING: &str = "spec.limited.limitResponse.queuing";

const STORED_ONLY: Rules = Rules {
    warnings: |_| vec!["Keelson's own API server does not apply flow control objects; aggregated servers may".into()],
    ..Rules::GENERATIONAL
};

pub(crate) static SCHEMA: Rules = Rules {
    default: |schema| replace_zero(schema, "spec.matchingPrecedence", 1000),
    validate: |schema| validate_schema(&schema.field("spec")),
    columns: &[
        text("PriorityLevel", "spec.priorityLevelConfiguration.name"),
        number("MatchingPrecedence", "spec.matchingPrecedence"),
        text("DistinguisherMethod", "spec.distinguisherMethod.type").or(NONE),
        AGE,
        computed("MissingPL", |row| row.condition("Dangling").shown("status")).or("?"),
    ],
    ..STORED_ONLY
};

pub(crate) static PRIORITY_LEVEL: Rules = Rules {
    default: default_level,
    validate: |level| validate_level(&level.field("spec")),
    columns: &[
        text("Type", "spec.type"),
        computed("NominalConcurrencyShares", |row| row.shown("spec.limited.nominalConcurrencyShares")).or(NONE),
        computed("Queues", |row| row.at(QUEUING).shown("queues")).or(NONE),
        computed("HandSize", |row| row.at(QUEUING).shown("handSize")).or(NONE),
        computed("QueueLengthLimit", |row| row.at(QUEUING).shown("queueLengthLimit")).or(NONE),
        AGE,
    ],
    ..STORED_ONLY
};

fn replace_zero(object: &mut Value, path: &str, default: i64) {
    if object.int(path) == 0 {
        object.set(path, default);
    }
}

fn default_level(level: &mut Value) {
    for (path, shares) in [("spec.limited", 30), ("spec.exempt", 0)] {
        if let Some(settings) = level.at_mut(path) {
            settings.fill("nominalConcurrencyShares", shares);
            settings.fill("lendablePercent", 0);
        }
    }
    if let Some(queuing) = level.at_mut(QUEUING) {
        for (path, default) in [("queues", 64), ("handSize", 8), ("queueLengthLimit", 50)] {
            replace_zero(queuing, path, default);
        }
    }
}

fn validate_schema(spec: &Field) {
    spec.field("matchingPrecedence").between(1, 10_000);
    spec.field("priorityLevelConfiguration.name").require_shaped(names::dns_subdomain);
    spec.field("distinguisherMethod.type").one_of(&["ByNamespace", "ByUser"]);
    for rule in spec.each("rules") {
        rule.field("subjects").require();
        for subject in rule.each("subjects") {
            match subject.text("kind") {
                "Group" => subject.require_all(&["group.name"]),
                "ServiceAccount" => subject.require_all(&["serviceAccount.name", "serviceAccount.namespace"]),
                "User" => subject.require_all(&["user.name"]),
                _ => subject.field("kind").unsupported(&["Group", "ServiceAccount", "User"]),
            }
        }
        if rule.lacks("resourceRules") && rule.lacks("nonResourceRules") {
            rule.required("at least one of resourceRules and nonResourceRules has to be non-empty");
        }
        for entry in rule.each("resourceRules") {
            entry.require_all(&["verbs", "apiGroups", "resources"]);
            if entry.lacks("namespaces") && !entry.flag("clusterScope") {
                entry.field("namespaces").required("a rule without clusterScope must name at least one namespace");
            }
        }
        rule.each("nonResourceRules").for_each(|entry| entry.require_all(&["verbs", "nonResourceURLs"]));
    }
}

fn validate_level(spec: &Field) {
    match spec.text("type") {
        "Exempt" => spec.field("limited").forbid("must be nil if the type is not Limited"),
        "Limited" => {
            spec.field("exempt").forbid("must be nil if the type is Limited");
            if spec.field("limited").require() {
                validate_response(&spec.field("limited.limitResponse"));
            }
        }
        _ => spec.field("type").unsupported(&["Exempt", "Limited"]),
    }
    for settings in ["limited", "exempt"].map(|path| spec.field(path)) {
        settings.non_negative(&["nominalConcurrencyShares", "borrowingLimitPercent"]);
        settings.field("lendablePercent").between(0, 100);
    }
}

fn validate_response(response: &Field) {
    let queuing = response.field("queuing");
    match response.text("type") {
        "Reject" => queuing.forbid("must be nil if limited.limitResponse.type is not Queue"),
        "Queue" if queuing.require() => {
            queuing.field("queues").between(1, 10_000_000);
            queuing.field("handSize").between(1, queuing.int("queues").max(1));
            queuing.field("queueLengthLimit").positive();
        }
        "Queue" => {}
        _ => response.field("type").unsupported(&["Queue", "Reject"]),
    }
}
