//! The configurations of admission webhooks, and the way to reach a webhook of any sort.

use std::collections::HashSet;

use keelson_conventions::names;
use keelson_schema::Expression;
use serde_json::{Value, json};

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::Rules;
use crate::table::{AGE, counted};

const REVIEW_VERSIONS: [&str; 2] = ["v1", "v1beta1"];
const MAX_CONDITIONS: usize = 64;

const CONFIGURATION: Rules = Rules {
    default: |configuration| configuration.items_mut("webhooks").iter_mut().for_each(default),
    validate,
    columns: &[counted("Webhooks", |row| row.items("webhooks").len().into()), AGE],
    ..Rules::GENERATIONAL
};

pub(crate) static VALIDATING: Rules = CONFIGURATION;

pub(crate) static MUTATING: Rules = Rules {
    default: |configuration| {
        for webhook in configuration.items_mut("webhooks") {
            default(webhook);
            webhook.fill("reinvocationPolicy", "Never");
        }
    },
    ..CONFIGURATION
};

fn default(webhook: &mut Value) {
    webhook.fill("failurePolicy", "Fail");
    webhook.fill("timeoutSeconds", 10);
    webhook.at_mut("clientConfig.service").into_iter().for_each(|service| service.fill("port", 443));
    default_matching(webhook, &["rules"]);
}

/// For the fields with which a webhook, an admission policy or its binding chooses requests.
pub(super) fn default_matching(matching: &mut Value, rule_lists: &[&str]) {
    matching.fill("matchPolicy", "Equivalent");
    matching.fill("namespaceSelector", json!({}));
    matching.fill("objectSelector", json!({}));
    for list in rule_lists {
        matching.items_mut(list).iter_mut().for_each(|rule| rule.fill("scope", "*"));
    }
}

fn validate(configuration: &Field) {
    configuration.field("webhooks").unique_by("name");
    for webhook in configuration.each("webhooks") {
        let name = webhook.field("name");
        name.require_shaped(names::dns_subdomain);
        if !name.is_empty() && name.str().split('.').count() < 3 {
            name.invalid("should be a domain with at least three segments separated by dots");
        }
        validate_matching(&webhook, &["rules"]);
        webhook.field("failurePolicy").one_of(&["Fail", "Ignore"]);
        webhook.field("reinvocationPolicy").one_of(&["IfNeeded", "Never"]);
        // So every webhook may see a dry run.
        webhook.field("sideEffects").require_one_of(&["None", "NoneOnDryRun"]);
        if !(1..=30).contains(&webhook.int("timeoutSeconds")) {
            webhook.field("timeoutSeconds").invalid("the timeout value must be between 1 and 30 seconds");
        }
        client_config(&webhook.field("clientConfig"));
        review_versions(&webhook.field("admissionReviewVersions"));
        conditions(&webhook.field("matchConditions"), Expression::ADMISSION);
    }
}

pub(super) fn validate_matching(matching: &Field, rule_lists: &[&str]) {
    rule_lists.iter().flat_map(|list| matching.each(list)).for_each(|entry| rule(&entry));
    matching.field("matchPolicy").one_of(&["Equivalent", "Exact"]);
    metadata::label_selector(&matching.field("namespaceSelector"));
    metadata::label_selector(&matching.field("objectSelector"));
}

fn rule(rule: &Field) {
    for (path, noun) in [("operations", "operations"), ("apiGroups", "API groups"), ("apiVersions", "API versions")] {
        let list = rule.field(path);
        if list.require() && list.items("").len() > 1 && list.lists("", "*") {
            list.invalid(format_args!("if '*' is present, must not specify other {noun}"));
        }
    }
    rule.each("operations").for_each(|operation| operation.one_of(&["*", "CONNECT", "CREATE", "DELETE", "UPDATE"]));
    rule.each("apiVersions").chain(rule.each("resources")).for_each(|name| _ = name.require());
    rule.field("scope").one_of(&["*", "Cluster", "Namespaced"]);
    let resources = rule.field("resources");
    let named = resources.texts("");
    if resources.require() && named.len() > 1 && named.contains(&"*/*") {
        resources.invalid("if '*/*' is present, must not specify other resources");
    }
    if named.contains(&"*") && named.iter().any(|name| *name != "*" && !name.contains('/')) {
        resources.invalid("if '*' is present, must not specify other resources without subresources");
    }
}

pub(super) fn conditions(list: &Field, inputs: &[&str]) {
    list.at_most_items(MAX_CONDITIONS);
    list.unique_by("name");
    for condition in list.each("").take(MAX_CONDITIONS) {
        condition.field("name").require_shaped(names::qualified_name);
        compiles(&condition.field("expression"), inputs);
    }
}

pub(super) fn compiles(expression: &Field, inputs: &[&str]) -> Option<Expression> {
    let compiled = expression.require().then(|| Expression::compile(expression.str(), inputs))?;
    compiled.inspect_err(|why| expression.invalid(format_args!("compilation failed: {why}"))).ok()
}

pub(crate) fn review_versions(list: &Field) {
    let mut seen = HashSet::new();
    for version in list.each("") {
        version.shaped(names::dns_1035_label);
        version.unique(&mut seen);
    }
    if list.require() && !REVIEW_VERSIONS.iter().any(|known| seen.contains(known)) {
        list.invalid(format_args!("must include at least one of {}", REVIEW_VERSIONS.join(", ")));
    }
}

pub(crate) fn client_config(config: &Field) {
    match (config.present("url"), config.present("service")) {
        (Some(url), None) => https_url(&url),
        (None, Some(service)) => service_reference(&service),
        _ => config.required("exactly one of url or service is required"),
    }
}

fn https_url(field: &Field) {
    let url = match url::Url::parse(field.str()) {
        Ok(url) => url,
        Err(fault) => return field.invalid(format_args!("url must be a valid URL: {fault}")),
    };
    if url.scheme() != "https" {
        field.invalid_as(url.scheme(), "'https' is the only allowed URL scheme; desired format: https://host[/path]");
    }
    // The URL is not quoted, as it may hold a password.
    for (present, part) in [
        (!url.username().is_empty() || url.password().is_some(), "user information is"),
        (url.query().is_some(), "query parameters are"),
        (url.fragment().is_some(), "fragments are"),
    ] {
        if present {
            field.invalid_as("", format_args!("{part} not permitted in the URL"));
        }
    }
}

pub(crate) fn service_reference(service: &Field) {
    service.require_all(&["name", "namespace"]);
    service.field("port").port();
    let Some(path) = service.filled("path").filter(|path| path.str() != "/") else { return };
    let Some(segments) = path.str().strip_prefix('/') else { return path.invalid("must start with a '/'") };
    for (index, segment) in segments.split_terminator('/').enumerate() {
        names::dns_subdomain(segment).iter().for_each(|why| path.invalid(format_args!("segment[{index}]: {why}")));
    }
}
