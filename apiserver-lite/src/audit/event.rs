//! What is known of one request, as an `audit.k8s.io/v1` Event.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, Method, StatusCode, header};
use jiff::Timestamp;
use keelson_resources::{Access, User};
use serde_json::{Value, json};

use super::policy::{Level, Policy, Stage, Treatment};
use crate::{
    authn::user_info,
    http::{
        Request,
        body::Payload,
        query::Query,
        target::{Target, Verb},
    },
    json::{self, Json},
    rest::selection::FieldSelector,
};

pub(super) const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// For the headers that a client fills as it likes.
const MAX_HEADER_CHARACTERS: usize = 1024;

pub(super) struct Event {
    pub(super) id: String,
    pub(super) is_long_running: bool,
    /// Whether it has had its first stage, and not yet its last.
    pub(super) is_open: bool,
    method: Method,
    path: String,
    /// `None` for a path that names no resource.
    aim: Option<(Verb, Target, FieldSelector)>,
    /// `None` until the policy has been asked.
    treatment: Option<Treatment>,
    fields: Value,
}

impl Event {
    pub(super) fn new(request: &Request, client: IpAddr) -> Self {
        let (uri, headers) = (request.uri(), request.headers());
        let query = Query::parse(uri.query().unwrap_or_default());
        let aim = Target::parse(uri.path()).ok().flatten().and_then(|target| {
            let verb = Verb::of(request.method(), &target, query.is_on("watch")).ok()?;
            Some((verb, target, FieldSelector::of(verb, &query).unwrap_or_default()))
        });
        let is_long_running = aim.as_ref().is_some_and(|(verb, target, _)| {
            *verb == Verb::Watch || matches!(&*target.subresource, "attach" | "exec" | "log" | "portforward" | "proxy")
        });
        let id = header_text(headers, &AUDIT_ID).unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let mut fields = json!({
            "kind": "Event", "apiVersion": "audit.k8s.io/v1", "auditID": id, "user": {},
            "requestURI": uri.path_and_query().map(|path| path.as_str()),
            "sourceIPs": sources(headers, client),
            "requestReceivedTimestamp": format!("{:.6}", Timestamp::now()),
        });
        if let Some(agent) = header_text(headers, &header::USER_AGENT) {
            fields.set(&["userAgent"], agent);
        }
        let (method, path) = (request.method().clone(), uri.path().to_owned());
        Self { id, is_long_running, is_open: false, method, path, aim, treatment: None, fields }
    }

    fn level(&self) -> Level {
        self.treatment.as_ref().map_or(Level::None, |treatment| treatment.level)
    }

    /// A refusal's body has its reason, which every level records.
    pub(super) fn wants_body(&self, code: StatusCode) -> bool {
        if code.is_success() {
            self.level() == Level::RequestResponse && self.aim.is_some()
        } else {
            self.level() > Level::None
        }
    }

    pub(super) fn is_short_write(&self) -> bool {
        !self.is_long_running && self.aim.as_ref().is_some_and(|(verb, ..)| !verb.is_read())
    }

    /// Records who asks, and settles how much more is to be recorded.
    pub(super) fn attribute(&mut self, user: Option<&User>, policy: &Policy) {
        let anonymous = || User {
            name: "system:anonymous".into(),
            groups: vec!["system:unauthenticated".into()],
            ..User::default()
        };
        let user = user.cloned().unwrap_or_else(anonymous);
        self.fields.set(&["user"], user_info(&user));
        self.judge(&user, policy);
    }

    fn judge(&mut self, user: &User, policy: &Policy) {
        let method = self.method.as_str().to_ascii_lowercase();
        let access = match &self.aim {
            Some((verb, target, fields)) => target.access(*verb, fields),
            None => Access { verb: &method, path: Some(&self.path), ..Access::default() },
        };
        self.treatment = Some(policy.judge(user, &access));
        self.fields.set(&["verb"], access.verb);
        let Access { group, version, resource, subresource, namespace, name, .. } = access;
        let parts = [
            ("apiGroup", group),
            ("apiVersion", version),
            ("resource", resource),
            ("subresource", subresource),
            ("namespace", namespace),
            ("name", name),
        ];
        for (field, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()) {
            self.fields.set(&["objectRef", field], text);
        }
    }

    pub(super) fn impersonates(&mut self, user: &User) {
        self.fields.set(&["impersonatedUser"], user_info(user));
    }

    pub(super) fn annotate(&mut self, key: &str, value: &str) {
        self.fields.set(&["annotations", key], value);
    }

    pub(super) fn received(&mut self, payload: &Payload) {
        if self.level() == Level::None {
            return;
        }
        // A patch has a media type of its own, and is JSON or YAML.
        let Ok((object, _)) = payload.decode().or_else(|_| payload.yaml()) else { return };
        for field in ["name", "uid", "resourceVersion"] {
            if let Some(text) = object["metadata"][field].as_str().filter(|_| self.fields["objectRef"][field].is_null())
            {
                self.fields.set(&["objectRef", field], text);
            }
        }
        self.attach(Level::Request, "requestObject", object);
    }

    pub(super) fn answered(&mut self, code: StatusCode, policy: &Policy) {
        if self.treatment.is_none() {
            self.judge(&User::default(), policy);
        }
        self.fields.set(&["responseStatus"], json!({"metadata": {}, "code": code.as_u16()}));
    }

    pub(super) fn sent(&mut self, body: &[u8]) {
        let Ok(object) = serde_json::from_slice::<Value>(body) else { return };
        for field in ["status", "message", "reason", "details"].into_iter().filter(|_| object["kind"] == "Status") {
            if let Some(value) = object.get(field) {
                self.fields.set(&["responseStatus", field], value.clone());
            }
        }
        self.attach(Level::RequestResponse, "responseObject", object);
    }

    fn attach(&mut self, least: Level, field: &str, mut object: Value) {
        let Some(treatment) = self.treatment.as_ref().filter(|treatment| treatment.level >= least) else { return };
        if treatment.omits_managed_fields {
            let items = object.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten();
            items.for_each(|item| item.unset(&["metadata", "managedFields"]));
            object.unset(&["metadata", "managedFields"]);
        }
        if self.aim.is_some() {
            self.fields.set(&[field], object);
        }
    }

    /// Moves on to a stage, and gives its line unless the policy omits it.
    pub(super) fn line(&mut self, stage: Stage) -> Option<Vec<u8>> {
        self.is_open = stage == Stage::RequestReceived || (self.is_open && stage == Stage::ResponseStarted);
        let level = self.treatment.as_ref().filter(|treatment| treatment.records(stage))?.level;
        self.fields.set(&["level"], json!(level));
        self.fields.set(&["stage"], json!(stage));
        self.fields.set(&["stageTimestamp"], format!("{:.6}", Timestamp::now()));
        let mut line = json::encode(&self.fields);
        line.push(b'\n');
        Some(line)
    }
}

fn header_text(headers: &HeaderMap, name: &HeaderName) -> Option<String> {
    let text = String::from_utf8_lossy(headers.get(name).filter(|value| !value.is_empty())?.as_bytes());
    Some(text.chars().take(MAX_HEADER_CHARACTERS).collect())
}

/// What proxies claim comes first. Only the last address is certain.
fn sources(headers: &HeaderMap, client: IpAddr) -> Vec<IpAddr> {
    let claims = ["x-forwarded-for", "x-real-ip"].map(|name| header_text(headers, &HeaderName::from_static(name)));
    let claimed = claims.iter().flatten().flat_map(|list| list.split(',')).filter_map(|text| text.trim().parse().ok());
    let mut sources: Vec<_> = claimed.chain([client.to_canonical()]).collect();
    sources.dedup();
    sources
}
