//! The one pipeline that every resource takes.
//!
//! A [`Call`] is an authorized request, resolved to a row of the catalog. Reads go from the store through a
//! [`selection`] and a [`view`]. Writes are decoded ([`decode`]), combined with the live object ([`patch`],
//! [`scale`]), and then admitted, validated and stored ([`write`], [`delete`]). On the way they are shown
//! to the admission [`extensions`], which are [`webhooks`] and [`policies`], and a custom resource may have to
//! [`convert`] between its versions.

mod connection;
mod convert;
mod decode;
pub(crate) mod delete;
mod extensions;
mod list;
mod patch;
mod pod;
mod policies;
mod quota;
mod review;
mod scale;
pub(crate) mod selection;
mod token;
mod usage;
mod view;
mod watch;
mod webhooks;
mod write;

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header};
use keelson_resources::{Denied, FieldError, Resource, Storage, Subresource, User, admission};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

pub(crate) use self::watch::watch;
use self::{decode::Strictness, view::View};
use crate::{
    audit::Trail,
    catalog::Kind,
    http::{
        Request,
        body::Payload,
        query::Query,
        response::{self, Response},
        target::{Target, Verb},
    },
    limits,
    server::Server,
    status::{Result, Status},
    store::Object,
};

const MAX_MANAGER_LENGTH: usize = 128;

pub(crate) struct Call {
    pub(crate) server: Arc<Server>,
    pub(crate) kind: Arc<Kind>,
    pub(crate) user: Arc<User>,
    /// Empty for a resource without namespaces, and for a read across all of them.
    pub(crate) namespace: String,
    /// Empty for a collection.
    pub(crate) name: String,
    pub(crate) subresource: Option<Subresource>,
    pub(crate) query: Query,
    /// Who `managedFields` will say wrote.
    manager: String,
    dry_run: bool,
    strictness: Strictness,
    warnings: Mutex<Vec<String>>,
    /// False for the server's own writes, as it must be able to start while a webhook is down.
    meets_extensions: bool,
    pub(crate) slot: Slot,
    pub(crate) trail: Trail,
}

/// A call's place among the requests in flight. It is given up to wait for a webhook, which has places of its own.
#[derive(Clone, Default)]
pub(crate) struct Slot(Arc<Mutex<Option<OwnedSemaphorePermit>>>);

impl Slot {
    fn release(&self) {
        self.0.lock().take();
    }
}

impl From<Option<OwnedSemaphorePermit>> for Slot {
    fn from(permit: Option<OwnedSemaphorePermit>) -> Self {
        Self(Arc::new(Mutex::new(permit)))
    }
}

impl Call {
    pub(crate) fn new(
        server: Arc<Server>,
        user: Arc<User>,
        target: &Target,
        query: Query,
        headers: &HeaderMap,
    ) -> Result<Self> {
        let kind = server.catalog.find(&server.store, &target.group, &target.version, &target.resource);
        let kind = kind.ok_or_else(Status::no_such_path)?;
        let subresource = match target.subresource.as_str() {
            "" => None,
            name => Some(kind.resource.subresource(name).ok_or_else(Status::no_such_path)?),
        };
        let misplaced = match target.namespace.as_str() {
            "" => kind.resource.namespaced && !target.name.is_empty(),
            _ => !kind.resource.namespaced,
        };
        if misplaced || (!target.rest.is_empty() && subresource != Some(Subresource::Proxy)) {
            return Err(Status::no_such_path());
        }
        let call = Self::on_behalf(server, kind, user, &target.namespace, &target.name);
        let mut call = Self { subresource, meets_extensions: true, ..call };
        // A proxied request's query belongs to whoever is behind the proxy.
        if subresource != Some(Subresource::Proxy) {
            call.manager = manager(&query, headers)?;
            call.dry_run = is_dry_run(query.all("dryRun"))?;
            call.strictness = Strictness::of(&query)?;
            call.query = query;
        }
        Ok(call)
    }

    /// A call that the server makes itself, with no options.
    pub(crate) fn on_behalf(
        server: Arc<Server>,
        kind: Arc<Kind>,
        user: Arc<User>,
        namespace: &str,
        name: &str,
    ) -> Self {
        Self {
            server,
            kind,
            user,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            subresource: None,
            query: Query::default(),
            manager: "kube-apiserver".into(),
            dry_run: false,
            strictness: Strictness::Ignore,
            warnings: Mutex::default(),
            meets_extensions: false,
            slot: Slot::default(),
            trail: Trail::default(),
        }
    }

    /// Refuses a verb that the resource does not have.
    pub(crate) fn allow(&self, verb: Verb) -> Result<()> {
        let verbs = self.subresource.map_or_else(|| self.resource().verbs(), Subresource::verbs);
        let well_aimed = match verb {
            Verb::Create => self.name.is_empty() == self.subresource.is_none(),
            Verb::Update | Verb::Patch => !self.name.is_empty(),
            _ => true,
        };
        let in_scope = verb.is_read() || !self.resource().namespaced || !self.namespace.is_empty();
        if verbs.contains(&verb.as_str()) && well_aimed && in_scope {
            Ok(())
        } else {
            Err(Status::method_not_allowed())
        }
    }

    pub(crate) fn resource(&self) -> &Resource {
        &self.kind.resource
    }

    fn stored(&self, name: &str) -> Option<Arc<Object>> {
        self.server.store.get(self.kind.collection(), &self.namespace, name)
    }

    fn not_found(&self, name: &str) -> Status {
        Status::not_found(self.resource().qualified_name(), name)
    }

    /// The object that the call names.
    pub(crate) fn current(&self) -> Result<Arc<Object>> {
        self.stored(&self.name).ok_or_else(|| self.not_found(&self.name))
    }

    fn warn(&self, warnings: impl IntoIterator<Item = String>) {
        let mut known = self.warnings.lock();
        // More would not fit the headers.
        for warning in warnings.into_iter().take(256) {
            if !known.contains(&warning) {
                known.push(warning);
            }
        }
    }

    fn admission<'a>(
        &'a self,
        operation: admission::Operation,
        name: &'a str,
        old: Option<&'a Value>,
    ) -> admission::Request<'a> {
        // To admission, scaling is an update of the object itself.
        let subresource = self.subresource.filter(|subresource| *subresource != Subresource::Scale);
        let (resource, namespace, user) = (self.resource(), &self.namespace, &self.user);
        admission::Request { operation, resource, subresource, namespace, name, user, old }
    }

    /// Validating admission.
    fn admit(&self, request: &admission::Request, object: Option<&Value>) -> Result<()> {
        let (store, pod_security) = (&self.server.store, &self.server.plugins.pod_security);
        if let Some(object) = object {
            self.trail.annotate_with(|| pod_security.audit_annotations(request, object, store));
        }
        admission::validate(request, object, store).map_err(self.denied(request.name))?;
        if let Some(object) = object {
            self.warn(pod_security.validate(request, object, store).map_err(self.denied(request.name))?);
        }
        Ok(())
    }

    fn denied(&self, name: &str) -> impl FnOnce(Denied) -> Status {
        move |denied| Status::denied(self.resource(), name, denied)
    }
}

fn manager(query: &Query, headers: &HeaderMap) -> Result<String> {
    match query.get("fieldManager") {
        Some(manager) if manager.len() > MAX_MANAGER_LENGTH || manager.contains(char::is_control) => {
            let why = format!("must be at most {MAX_MANAGER_LENGTH} bytes, all printable");
            Err(Status::invalid_option("UpdateOptions", FieldError::invalid("fieldManager", manager, why)))
        }
        Some(manager) => Ok(manager.to_owned()),
        None => {
            let agent = headers.get(header::USER_AGENT).and_then(|agent| agent.to_str().ok()).unwrap_or_default();
            let program = agent.split('/').next().filter(|program| !program.is_empty()).unwrap_or("unknown");
            Ok(program.chars().take(MAX_MANAGER_LENGTH).collect())
        }
    }
}

fn is_dry_run<'a>(mut values: impl Iterator<Item = &'a str>) -> Result<bool> {
    values.try_fold(false, |_, value| match value {
        "All" => Ok(true),
        other => Err(Status::invalid_option(
            "UpdateOptions",
            FieldError::invalid("dryRun", other, "the only value is \"All\""),
        )),
    })
}

/// Answers every call but a watch or a connection.
pub(crate) async fn serve(call: Call, verb: Verb, request: Request) -> Result<Response> {
    let mut response = match dispatch(&call, verb, request).await {
        Err(status) if call.warnings.lock().is_empty() => return Err(status),
        outcome => outcome.unwrap_or_else(response::failure),
    };
    response::warn(&mut response, &call.warnings.lock());
    Ok(response)
}

async fn dispatch(call: &Call, verb: Verb, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let view = View::negotiate(call, &head.headers)?;
    match (verb, call.subresource) {
        _ if call.resource().storage == Storage::Measured => Box::pin(usage::serve(call, view)).await,
        (Verb::Get, Some(Subresource::Scale)) => Ok(scale::respond(call, &*call.served(call.current()?).await?)),
        (Verb::Get, _) => Ok(view.respond(StatusCode::OK, &*call.served(list::get(call)?).await?)),
        (Verb::List, _) => list::list(call, view).await,
        _ => {
            let payload = timeout(limits::REQUEST_TIME, Payload::read(&head.headers, body)).await;
            let payload = payload.map_err(|_| Status::timeout("the body did not arrive in time"))??;
            call.trail.received(&payload);
            Box::pin(mutate(call, verb, &payload, view)).await
        }
    }
}

async fn mutate(call: &Call, verb: Verb, payload: &Payload, view: View) -> Result<Response> {
    let is_review = matches!(call.resource().storage, Storage::Review);
    let written = match (verb, call.subresource) {
        (Verb::Create, Some(Subresource::Binding)) => return pod::bind(call, payload).await,
        (Verb::Create, Some(Subresource::Eviction)) => return pod::evict(call, payload).await,
        (Verb::Create, Some(Subresource::Token)) => return token::request(call, payload).await,
        (Verb::Create, _) if is_review && call.resource().kind == "Binding" => return pod::bind(call, payload).await,
        (Verb::Create, _) if is_review => return review::answer(call, payload).await,
        (Verb::Update, Some(Subresource::Scale)) => return scale::replace(call, payload).await,
        (Verb::Patch, Some(Subresource::Scale)) => return scale::patch(call, payload).await,
        (Verb::Delete, _) => return delete::one(call, payload, &view).await,
        (Verb::DeleteCollection, _) => return delete::collection(call, payload, view).await,
        (Verb::Create, _) => call.create(call.decode_object(payload)?).await?,
        (Verb::Update, _) => call.replace(call.decode_object(payload)?).await?,
        (Verb::Patch, _) => patch::patch(call, payload).await?,
        (Verb::Get | Verb::List | Verb::Watch, _) => return Err(Status::method_not_allowed()),
    };
    let code = if written.created { StatusCode::CREATED } else { StatusCode::OK };
    Ok(view.respond(code, &*call.served(written.object).await?))
}
