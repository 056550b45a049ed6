//! A binding: it puts a policy in force for some requests, with parameters, and says what comes of a failure.

use keelson_conventions::Selector;
use keelson_resources::Resource;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    json::Json,
    matching::{self, Matcher},
};

pub(crate) struct Binding {
    pub(crate) name: String,
    pub(crate) policy: String,
    pub(crate) matcher: Matcher,
    pub(crate) parameters: Option<Parameters>,
    pub(crate) sanctions: Vec<Sanction>,
}

/// One of `validationActions`.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) enum Sanction {
    Deny,
    Warn,
    Audit,
}

/// A `paramRef`.
pub(crate) struct Parameters {
    /// `None` if the selector chooses.
    pub(crate) name: Option<String>,
    pub(crate) selector: Selector,
    /// `None` for that of each request.
    pub(crate) namespace: Option<String>,
    pub(crate) are_required: bool,
}

impl Binding {
    /// `source` has been validated, and has its defaults.
    pub(crate) fn new(source: &Value) -> Self {
        let spec = &source["spec"];
        let parameters = |reference: &Value| Parameters {
            name: reference["name"].as_str().map(String::from),
            selector: matching::selector(&reference["selector"]),
            namespace: reference["namespace"].as_str().map(String::from),
            are_required: reference["parameterNotFoundAction"] == "Deny",
        };
        Self {
            name: source.name().into(),
            policy: spec["policyName"].text().into(),
            matcher: Matcher::of_resources(&spec["matchResources"]),
            parameters: spec.get("paramRef").map(parameters),
            sanctions: Deserialize::deserialize(&spec["validationActions"]).unwrap_or_default(),
        }
    }
}

impl Parameters {
    /// Where to look for objects of `resource`, for a request in the namespace `own`.
    pub(crate) fn namespace_for<'a>(&'a self, resource: &Resource, own: &'a str) -> Result<&'a str, &'static str> {
        match (resource.namespaced, self.namespace.as_deref()) {
            (true, Some(given)) => Ok(given),
            (true, None) if !own.is_empty() => Ok(own),
            (true, None) => {
                Err("cannot use namespaced paramRef in policy binding that matches cluster-scoped resources")
            }
            (false, None) => Ok(""),
            (false, Some(_)) => Err("paramRef.namespace must not be provided for a cluster-scoped `paramKind`"),
        }
    }
}
