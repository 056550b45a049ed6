//! What the server says about itself: health, version, and the groups and resources that it serves.

use std::{cmp::Reverse, sync::Arc};

use http::{HeaderMap, StatusCode};
use keelson_resources::{Resource, Subresource};
use serde_json::{Value, json};

use crate::{
    aggregation::{Extension, Offer, Priority},
    catalog::Kind,
    http::{
        query::Query,
        response::{self, Accepted, Response},
    },
    json::{self, Json},
    server::Server,
    status::{Result, Status},
};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

/// The paths that need no credentials. The server listens only once it is ready, so to answer is to be healthy.
pub(crate) fn public(path: &str, query: &Query) -> Option<Response> {
    Some(match path.trim_matches('/') {
        probe @ ("healthz" | "livez" | "readyz") if query.is_on("verbose") => {
            response::text(format!("[+]ping ok\n{probe} check passed\n"))
        }
        "healthz" | "livez" | "readyz" | "healthz/ping" | "livez/ping" | "readyz/ping" => response::text("ok"),
        "version" => response::json(StatusCode::OK, &version()),
        _ => return None,
    })
}

fn version() -> Value {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    json!({
        "major": "1", "minor": "34", "emulationMajor": "1", "emulationMinor": "34",
        "minCompatibilityMajor": "1", "minCompatibilityMinor": "33",
        "gitVersion": concat!("v1.34.0+keelson.", env!("CARGO_PKG_VERSION")),
        "gitCommit": "", "gitTreeState": "", "buildDate": "", "goVersion": "",
        "compiler": "rustc", "platform": format!("linux/{architecture}"),
    })
}

pub(crate) fn serve(server: &Server, path: &[&str], headers: &HeaderMap) -> Result<Response> {
    let kinds = [&server.catalog.all(&server.store), server.catalog.measured(&server.store)].concat();
    let (mut groups, extensions) = (groups(&kinds), server.aggregator.all(&server.store));
    extensions.iter().for_each(|extension| extend(&mut groups, extension, server.aggregator.offer(extension)));
    groups.sort_by_key(|group| Reverse(group.versions.iter().map(|version| version.priority.group).max()));
    let group = |name: &str| groups.iter().find(|group| group.name == name).ok_or_else(Status::no_such_path);
    let named = || groups.iter().filter(|group| !group.name.is_empty());
    let issuer = &server.authenticator.issuer;
    let document = match path {
        [] => json!({"paths": paths(&groups)}),
        ["api"] if wants_aggregated(headers) => return Ok(aggregated([group("")?].into_iter())),
        ["apis"] if wants_aggregated(headers) => return Ok(aggregated(named())),
        ["api"] => {
            let address = json!({"clientCIDR": "0.0.0.0/0", "serverAddress": server.address.to_string()});
            json!({"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": [address]})
        }
        ["apis"] => {
            json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": named().map(Group::summary).collect::<Value>()})
        }
        ["apis", name] => {
            let mut summary = group(name)?.summary();
            summary.set(&["kind"], "APIGroup");
            summary.set(&["apiVersion"], "v1");
            summary
        }
        ["api", version] => group("")?.version(version)?.resource_list(),
        ["apis", name, version] => group(name)?.version(version)?.resource_list(),
        [".well-known", "openid-configuration"] => json!({
            "issuer": issuer.url,
            "jwks_uri": format!("https://{}/openid/v1/jwks", server.address),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
        }),
        ["openid", "v1", "jwks"] => issuer.key_set(),
        _ => return Err(Status::no_such_path()),
    };
    Ok(response::json(StatusCode::OK, &document))
}

struct Group<'a> {
    name: &'a str,
    /// The preferred one first.
    versions: Vec<Version<'a>>,
}

struct Version<'a> {
    name: &'a str,
    api_version: String,
    priority: Priority,
    source: Source<'a>,
}

enum Source<'a> {
    Own(Vec<&'a Resource>),
    /// Another server, and what it serves if it is available.
    Extension(Option<Arc<Offer>>),
}

fn groups(kinds: &[Arc<Kind>]) -> Vec<Group<'_>> {
    let mut resources: Vec<&Resource> = kinds.iter().map(|kind| &*kind.resource).collect();
    // Groups keep the catalog's order, by which clients settle an ambiguous name such as `events`.
    let place = |resource: &Resource| kinds.iter().position(|kind| kind.resource.group == resource.group);
    resources.sort_by_cached_key(|&resource| (place(resource), preference(&resource.version), &resource.plural));
    resources
        .chunk_by(|a, b| a.group == b.group)
        .filter_map(|group| {
            let versions = group.chunk_by(|a, b| a.version == b.version).filter_map(|resources| {
                let first = *resources.first()?;
                let priority = if first.custom { Priority::CUSTOM } else { Priority::BUILTIN };
                let (api_version, source) = (first.api_version().to_owned(), Source::Own(resources.to_vec()));
                Some(Version { name: &first.version, api_version, priority, source })
            });
            Some(Group { name: &group.first()?.group, versions: versions.collect() })
        })
        .collect()
}

/// Adds an aggregated version, in place of this server's own if it has one.
fn extend<'a>(groups: &mut Vec<Group<'a>>, extension: &'a Extension, offer: Option<Arc<Offer>>) {
    let Extension { group, version: name, priority, .. } = extension;
    let version =
        Version { name, api_version: format!("{group}/{name}"), priority: *priority, source: Source::Extension(offer) };
    let Some(Group { versions, .. }) = groups.iter_mut().find(|known| known.name == group) else {
        return groups.push(Group { name: group, versions: vec![version] });
    };
    versions.retain(|known| known.name != name);
    versions.push(version);
    versions.sort_by_key(|version| (Reverse(version.priority.version), preference(version.name)));
}

/// Stable before beta before alpha, higher numbers first, and then other names by the alphabet.
fn preference(version: &str) -> impl Ord + '_ {
    let numbered = |numbers: &str| {
        let staged = |stage, name| numbers.split_once(name).map(|(major, minor)| (stage, major, minor));
        let (stage, major, minor) = staged(0, "alpha").or_else(|| staged(1, "beta")).unwrap_or((2, numbers, "0"));
        Some((stage, major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?))
    };
    (Reverse(version.strip_prefix('v').and_then(numbered)), version)
}

fn paths(groups: &[Group]) -> Vec<String> {
    let fixed = [
        "/api",
        "/api/v1",
        "/apis",
        "/healthz",
        "/livez",
        "/metrics",
        "/openapi/v2",
        "/openapi/v3",
        "/readyz",
        "/version",
    ];
    let mut paths = Vec::from(fixed.map(String::from));
    for group in groups.iter().filter(|group| !group.name.is_empty()) {
        paths.push(format!("/apis/{}", group.name));
        paths.extend(group.versions.iter().map(|version| format!("/apis/{}", version.api_version)));
    }
    paths.sort();
    paths
}

impl Group<'_> {
    fn version(&self, name: &str) -> Result<&Version<'_>> {
        self.versions.iter().find(|version| version.name == name).ok_or_else(Status::no_such_path)
    }

    fn summary(&self) -> Value {
        let entry = |version: &Version| json!({"groupVersion": version.api_version, "version": version.name});
        let versions: Vec<_> = self.versions.iter().map(entry).collect();
        json!({"name": self.name, "preferredVersion": versions.first(), "versions": versions})
    }
}

impl Version<'_> {
    fn resource_list(&self) -> Value {
        let mut entries = Vec::new();
        // Another server is asked for its list itself.
        let own = if let Source::Own(resources) = &self.source { resources.as_slice() } else { &[] };
        for resource in own {
            entries.push(with_aliases(
                resource,
                json!({
                    "name": resource.plural, "singularName": resource.singular, "namespaced": resource.namespaced,
                    "kind": resource.kind, "verbs": resource.verbs(),
                }),
            ));
            for subresource in &resource.subresources {
                let (group, version, kind) = subresource.kind(resource);
                let mut entry = json!({
                    "name": format!("{}/{}", resource.plural, subresource.name()), "singularName": "",
                    "namespaced": resource.namespaced, "kind": kind, "verbs": subresource.verbs(),
                });
                if group != resource.group {
                    entry.set(&["group"], group);
                    entry.set(&["version"], version);
                }
                entries.push(entry);
            }
        }
        json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": self.api_version, "resources": entries})
    }
}

fn with_aliases(resource: &Resource, mut entry: Value) -> Value {
    for (key, names) in [("shortNames", &resource.short_names), ("categories", &resource.categories)] {
        if !names.is_empty() {
            entry.set(&[key], names.as_slice());
        }
    }
    entry
}

fn wants_aggregated(headers: &HeaderMap) -> bool {
    let is_aggregated =
        |entry: Accepted| entry.parameter("as") == Some("APIGroupDiscoveryList") && entry.parameter("v") == Some("v2");
    let served = |entry: &Accepted| entry.is_json() && (entry.parameter("as").is_none() || is_aggregated(*entry));
    Accepted::all(headers).into_iter().find(served).is_some_and(is_aggregated)
}

/// Everything in one document, which spares a client a request for each version.
fn aggregated<'a>(groups: impl Iterator<Item = &'a Group<'a>>) -> Response {
    let version = |version: &Version| {
        let (resources, freshness): (Vec<_>, _) = match &version.source {
            Source::Own(resources) => {
                (resources.iter().map(|resource| aggregated_resource(resource)).collect(), "Current")
            }
            Source::Extension(Some(offer)) => (offer.resources.clone(), "Current"),
            Source::Extension(None) => (Vec::new(), "Stale"),
        };
        json!({"version": version.name, "resources": resources, "freshness": freshness})
    };
    let group = |group: &Group| json!({"metadata": {"name": group.name}, "versions": group.versions.iter().map(version).collect::<Value>()});
    let items: Value = groups.map(group).collect();
    let list = json!({"kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2", "metadata": {}, "items": items});
    response::bytes(StatusCode::OK, AGGREGATED, json::encode(&list))
}

fn aggregated_resource(resource: &Resource) -> Value {
    let subresource = |subresource: &Subresource| {
        let (group, version, kind) = subresource.kind(resource);
        let kind = json!({"group": group, "version": version, "kind": kind});
        json!({"subresource": subresource.name(), "responseKind": kind, "verbs": subresource.verbs()})
    };
    with_aliases(
        resource,
        json!({
            "resource": resource.plural,
            "singularResource": resource.singular,
            "responseKind": {"group": resource.group, "version": resource.version, "kind": resource.kind},
            "scope": if resource.namespaced { "Namespaced" } else { "Cluster" },
            "verbs": resource.verbs(),
            "subresources": resource.subresources.iter().map(subresource).collect::<Value>(),
        }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stable_and_newer_versions_are_preferred() {
        let expected =
            ["v10", "v2", "v1", "v11beta2", "v10beta3", "v3beta1", "v12alpha1", "v11alpha2", "foo1", "foo10"];
        let mut versions = expected;
        versions.reverse();
        versions.sort_by_key(|&version| preference(version));
        assert_eq!(versions, expected);
    }
}
