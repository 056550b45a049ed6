//! What a URL names, and what a method does to it.

use http::Method;
use keelson_resources::Access;
use percent_encoding::percent_decode_str;

use crate::{
    rest::selection::FieldSelector,
    status::{Result, Status},
};

/// A path below an API version. Parts that it does not have are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) group: String,
    pub(crate) version: String,
    pub(crate) namespace: String,
    pub(crate) resource: String,
    pub(crate) name: String,
    pub(crate) subresource: String,
    /// What follows the subresource, still escaped: the path that a proxy passes on.
    pub(crate) rest: String,
    /// The old spelling of a watch, `/api/v1/watch/pods`.
    pub(crate) watch: bool,
}

impl Target {
    /// `None` for a path that names no resource, such as discovery.
    pub(crate) fn parse(path: &str) -> Result<Option<Self>> {
        let segments: Vec<_> = path.trim_start_matches('/').split('/').collect();
        let (group, version, below) = match segments.as_slice() {
            ["api", version, below @ ..] => ("", *version, below),
            ["apis", group, version, below @ ..] if !group.is_empty() => (*group, *version, below),
            _ => return Ok(None),
        };
        let (watch, below) = below.strip_prefix(&["watch"]).map_or((false, below), |below| (true, below));
        let (namespace, below) = match below {
            ["namespaces", _, "status" | "finalize" | "", ..] => ("", below),
            ["namespaces", namespace, below @ ..] if !below.is_empty() => (*namespace, below),
            _ => ("", below),
        };
        let part = |index: usize| segment(below.get(index).copied().unwrap_or_default());
        let target = Self {
            group: segment(group)?,
            version: segment(version)?,
            namespace: segment(namespace)?,
            resource: part(0)?,
            name: part(1)?,
            subresource: part(2)?,
            rest: below.get(3..).unwrap_or_default().join("/"),
            watch,
        };
        if target.name.is_empty() && !target.subresource.is_empty() {
            return Err(Status::no_such_path());
        }
        Ok((!target.resource.is_empty()).then_some(target))
    }

    /// What a request for it would do, as authorizers and the audit policy see it.
    pub(crate) fn access<'a>(&'a self, verb: Verb, fields: &'a FieldSelector) -> Access<'a> {
        let selected_name = fields.exactly("metadata.name").filter(|_| verb.is_read() && self.name.is_empty());
        // A namespace is inside itself, so that a role there can grant access to it.
        let is_namespace = self.group.is_empty() && self.resource == "namespaces";
        Access {
            verb: verb.as_str(),
            group: &self.group,
            version: &self.version,
            resource: &self.resource,
            subresource: &self.subresource,
            namespace: if is_namespace { &self.name } else { &self.namespace },
            name: selected_name.unwrap_or(&self.name),
            path: None,
            selected_node: fields.exactly("spec.nodeName"),
        }
    }
}

fn segment(escaped: &str) -> Result<String> {
    let text = percent_decode_str(escaped).decode_utf8().map_err(|_| Status::bad_request("the path is not UTF-8"))?;
    if matches!(&*text, "." | "..") || text.contains(['/', '%']) {
        return Err(Status::bad_request(format!(
            "invalid path segment {text:?}: may not be '.' or '..', or contain '/' or '%'"
        )));
    }
    Ok(text.into_owned())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    pub(crate) fn of(method: &Method, target: &Target, watch_asked: bool) -> Result<Self> {
        let collection = target.name.is_empty();
        Ok(match *method {
            Method::GET if target.watch || (watch_asked && target.subresource.is_empty()) => Self::Watch,
            _ if target.watch => return Err(Status::method_not_allowed()),
            Method::GET | Method::HEAD if collection => Self::List,
            Method::GET | Method::HEAD => Self::Get,
            Method::OPTIONS if target.subresource == "proxy" => Self::Get,
            Method::POST => Self::Create,
            Method::PUT => Self::Update,
            Method::PATCH => Self::Patch,
            Method::DELETE if collection => Self::DeleteCollection,
            Method::DELETE => Self::Delete,
            _ => return Err(Status::method_not_allowed()),
        })
    }

    /// As RBAC and discovery spell it.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }

    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::List | Self::Watch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(path: &str) -> Option<String> {
        let Target { group, namespace, resource, name, subresource, rest, .. } = Target::parse(path).unwrap()?;
        Some([group, namespace, resource, name, subresource, rest].join("|"))
    }

    #[test]
    fn paths_name_their_parts() {
        for (path, expected) in [
            ("/api/v1/pods", "||pods|||"),
            ("/api/v1/watch/namespaces/a/pods/", "|a|pods|||"),
            ("/api/v1/namespaces/a", "||namespaces|a||"),
            ("/api/v1/namespaces/a/", "||namespaces|a||"),
            ("/api/v1/namespaces/a/finalize", "||namespaces|a|finalize|"),
            ("/apis/apps/v1/namespaces/a/deployments/d/scale", "apps|a|deployments|d|scale|"),
            ("/api/v1/nodes/n%3A80/proxy/a%2Fb/c/", "||nodes|n:80|proxy|a%2Fb/c/"),
        ] {
            assert_eq!(parts(path).as_deref(), Some(expected), "{path}");
        }
    }

    #[test]
    fn discovery_paths_name_no_resource() {
        for path in ["/", "/api", "/api/v1", "/api/v1/", "/apis/apps", "/apis/apps/v1", "/healthz"] {
            assert_eq!(parts(path), None, "{path}");
        }
    }

    #[test]
    fn no_segment_can_reach_into_another_key() {
        let pieces = ["/", "/", "a", "%2F", "%", "..", "%ff", "namespaces", "watch", "status"];
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..5000 {
            let tail: String = (0..random.usize(..10)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            if let Ok(Some(target)) = Target::parse(&format!("/api/v1/{tail}")) {
                assert!(
                    ![target.namespace, target.name].iter().any(|part| part.contains('/') || part == ".."),
                    "{tail}"
                );
            }
        }
    }
}
