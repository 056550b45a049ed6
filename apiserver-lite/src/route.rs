//! A request's way in: authenticate, authorize, take a slot, and hand over.

use std::{sync::Arc, time::Instant};

use http::{HeaderMap, Method};
use keelson_resources::{Access, User};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use crate::{
    authn::{MASTERS, Peer, impersonation},
    connect, discovery,
    http::{
        Request,
        query::Query,
        response::{self, Accepted, Readable, Response},
        target::{Target, Verb},
    },
    limits,
    metrics::Labels,
    openapi,
    rest::{self, Call, selection::FieldSelector},
    server::Server,
    status::{Result, Status},
};

pub(crate) async fn answer(server: Arc<Server>, peer: Peer, request: Request) -> Response {
    let started = Instant::now();
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut labels = Labels::default();
    let response = route(&server, &peer, request, &mut labels).await.unwrap_or_else(|status| {
        if status.code().is_server_error() {
            tracing::warn!(%method, path = uri.path(), %status, "request failed");
        }
        response::failure(status)
    });
    tracing::debug!(%method, path = uri.path(), code = response.status().as_u16(), took = ?started.elapsed());
    server.metrics.record(labels, response.status(), started.elapsed());
    response
}

async fn route(server: &Arc<Server>, peer: &Peer, mut request: Request, labels: &mut Labels) -> Result<Response> {
    // First of all, as who may do what is in the store too. These few paths must answer without it.
    if !matches!(request.uri().path(), "/livez" | "/livez/ping" | "/version" | "/metrics") {
        server.store.catch_up().await.map_err(|cause| Status::unavailable(cause).retry_after(1))?;
    }
    let user = identify(server, peer, request.headers_mut())?;
    let query = Query::parse(request.uri().query().unwrap_or_default());
    if let Some(response) = discovery::public(request.uri().path(), &query) {
        return Ok(response);
    }
    let user = user.or_else(|| crate::authn::bootstrap::stranger(&request)).ok_or_else(Status::unauthorized)?;
    let Some(mut target) = Target::parse(request.uri().path())? else {
        return non_resource(server, &user, &query, request).await;
    };
    let verb = Verb::of(request.method(), &target, query.is_on("watch"))?;
    authorize(server, &user, verb, &target, &query)?;
    let mut call = Call::new(Arc::clone(server), user, &target, query, request.headers())?;
    *labels = Labels::of(verb, &target);
    call.allow(verb)?;
    if let Some(connection) = connect::Kind::of(call.subresource) {
        call.admit_connection(&mut target.rest).await?;
        return connect::serve(&call, connection, &target.rest, request).await;
    }
    if verb == Verb::Watch {
        return rest::watch(call, request.headers());
    }
    call.slot = take_slot(server, &call.user, verb.is_read())?.into();
    let readable = readable(request.headers(), &call.query);
    let work = async move {
        let response = rest::serve(call, verb, request).await?;
        match readable {
            Some(readable) => readable.rewrite(response).await,
            None => Ok(response),
        }
    };
    if verb.is_read() {
        return work.await;
    }
    // A write is a task of its own, as a client that hangs up must not free what it has reserved while it is in flight.
    let finished = timeout(limits::REQUEST_TIME, tokio::spawn(work)).await;
    finished
        .map_err(|_| Status::timeout("request did not complete within the allotted timeout"))?
        .map_err(Status::internal)?
}

fn identify(server: &Server, peer: &Peer, headers: &mut HeaderMap) -> Result<Option<Arc<User>>> {
    let Some(user) = server.authenticator.authenticate(&server.store, peer, headers)? else { return Ok(None) };
    let other = impersonation::take(headers, |access| server.authorizer.require(&server.store, &user, access))?;
    Ok(Some(other.map_or(user, Arc::new)))
}

fn authorize(server: &Server, user: &User, verb: Verb, target: &Target, query: &Query) -> Result<()> {
    let selects = matches!(verb, Verb::List | Verb::Watch | Verb::DeleteCollection);
    let fields: FieldSelector = query.get("fieldSelector").filter(|_| selects).unwrap_or_default().parse()?;
    let selected_name = fields.exactly("metadata.name").filter(|_| verb.is_read() && target.name.is_empty());
    // A namespace is inside itself, so that a role there can grant access to it.
    let is_namespace = target.group.is_empty() && target.resource == "namespaces";
    let access = Access {
        verb: verb.as_str(),
        group: &target.group,
        resource: &target.resource,
        subresource: &target.subresource,
        namespace: if is_namespace { &target.name } else { &target.namespace },
        name: selected_name.unwrap_or(&target.name),
        path: None,
        selected_node: fields.exactly("spec.nodeName"),
    };
    server.authorizer.require(&server.store, user, &access)
}

/// Administrators are served even when every slot is taken, so that they can end an overload.
fn take_slot(server: &Server, user: &User, read: bool) -> Result<Option<OwnedSemaphorePermit>> {
    match Arc::clone(if read { &server.read_slots } else { &server.write_slots }).try_acquire_owned() {
        Ok(slot) => Ok(Some(slot)),
        Err(_) if user.is_in(MASTERS) => Ok(None),
        Err(_) => Err(Status::too_many_requests("Too many requests, please try again later.").retry_after(1)),
    }
}

fn readable(headers: &HeaderMap, query: &Query) -> Option<Readable> {
    match Accepted::all(headers).into_iter().find(|accepted| accepted.is_served()) {
        Some(accepted) if !accepted.is_json() => Some(Readable::Yaml),
        _ => query.is_on("pretty").then_some(Readable::Indented),
    }
}

async fn non_resource(server: &Server, user: &User, query: &Query, request: Request) -> Result<Response> {
    let (request, _) = request.into_parts();
    let verb = request.method.as_str().to_ascii_lowercase();
    let access = Access { verb: &verb, path: Some(request.uri.path()), ..Access::default() };
    server.authorizer.require(&server.store, user, &access)?;
    if !matches!(request.method, Method::GET | Method::HEAD) {
        return Err(Status::method_not_allowed());
    }
    let _slot = take_slot(server, user, true)?;
    let segments: Vec<_> = request.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    match segments.as_slice() {
        ["metrics"] => server.metrics.render(&server.store),
        ["keelson", "backup"] => crate::backup::serve(server, user).await,
        ["openapi", below @ ..] => openapi::serve(server, below, query, &request.headers).await,
        path => discovery::serve(server, path, &request.headers),
    }
}
