//! A request's way in: authenticate, authorize, take a slot, and hand over.

use std::{net::IpAddr, sync::Arc, time::Instant};

use http::{HeaderMap, Method};
use keelson_resources::{Access, User};
use tokio::time::timeout;

use crate::{
    audit::Trail,
    authn::{Peer, impersonation},
    authz::Decision,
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

pub(crate) async fn answer(server: Arc<Server>, peer: Peer, client: IpAddr, request: Request) -> Response {
    let trail = Trail::new(server.auditor.as_ref(), &request, client);
    if !trail.wants_outcome() {
        return respond(server, peer, trail, request).await;
    }
    let answered = tokio::spawn(Box::pin(respond(server, peer, trail, request))).await;
    answered.unwrap_or_else(|cause| response::failure(Status::internal(cause)))
}

async fn respond(server: Arc<Server>, peer: Peer, trail: Trail, request: Request) -> Response {
    let started = Instant::now();
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut labels = Labels::default();
    let response = route(&server, &peer, &trail, request, &mut labels).await.unwrap_or_else(|status| {
        if status.code().is_server_error() {
            tracing::warn!(%method, path = uri.path(), %status, "request failed");
        }
        response::failure(status)
    });
    tracing::debug!(%method, path = uri.path(), code = response.status().as_u16(), took = ?started.elapsed());
    server.metrics.record(labels, response.status(), started.elapsed());
    trail.finish(response).await
}

async fn route(
    server: &Arc<Server>,
    peer: &Peer,
    trail: &Trail,
    mut request: Request,
    labels: &mut Labels,
) -> Result<Response> {
    // First of all, as who may do what is in the store too. These few paths must answer without it.
    if !matches!(request.uri().path(), "/livez" | "/livez/ping" | "/version" | "/metrics") {
        server.store.catch_up().await.map_err(|cause| Status::unavailable(cause).retry_after(1))?;
    }
    let user = identify(server, peer, trail, request.headers_mut()).await?;
    let query = Query::parse(request.uri().query().unwrap_or_default());
    if let Some(response) = discovery::public(request.uri().path(), &query) {
        return Ok(response);
    }
    let user = user.or_else(|| crate::authn::bootstrap::stranger(&request)).ok_or_else(Status::unauthorized)?;
    let Some(mut target) = Target::parse(request.uri().path())? else {
        return Box::pin(non_resource(server, &user, trail, &query, request)).await;
    };
    let verb = Verb::of(request.method(), &target, query.is_on("watch"))?;
    let fields = FieldSelector::of(verb, &query)?;
    authorize(server, &user, trail, &target.access(verb, &fields)).await?;
    if let Some(extension) = server.aggregator.find(&server.store, &target.group, &target.version) {
        trail.accompany(&mut request);
        return Box::pin(extension.forward(&server.store, &user, request)).await;
    }
    let mut call = Call::new(Arc::clone(server), user, &target, query, request.headers())?;
    call.trail = trail.clone();
    *labels = Labels::of(verb, &target);
    call.allow(verb)?;
    if let Some(connection) = connect::Kind::of(call.subresource) {
        call.admit_connection(&mut target.rest).await?;
        trail.accompany(&mut request);
        return connect::serve(&call, connection, &target.rest, request).await;
    }
    if verb == Verb::Watch {
        return rest::watch(call, request.headers());
    }
    call.slot = server.slots.take(&call.user, &target.access(verb, &fields))?.into();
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

async fn identify(server: &Server, peer: &Peer, trail: &Trail, headers: &mut HeaderMap) -> Result<Option<Arc<User>>> {
    let user = server.authenticator.authenticate(&server.store, peer, headers).await?;
    trail.begin(user.as_deref()).await?;
    let Some(user) = user else { return Ok(None) };
    let Some(asked) = impersonation::take(headers)? else { return Ok(Some(user)) };
    for access in &impersonation::permissions(&asked) {
        server.authorizer.require(&server.store, &user, access).await?;
    }
    let other = impersonation::complete(asked);
    trail.impersonates(&other);
    Ok(Some(Arc::new(other)))
}

async fn authorize(server: &Server, user: &User, trail: &Trail, access: &Access<'_>) -> Result<()> {
    let decision = server.authorizer.decide(&server.store, user, access).await;
    trail.annotate(
        "authorization.k8s.io/decision",
        if matches!(decision, Decision::Allow(_)) { "allow" } else { "forbid" },
    );
    trail.annotate("authorization.k8s.io/reason", decision.reason());
    decision.enforce(user, access)
}

fn readable(headers: &HeaderMap, query: &Query) -> Option<Readable> {
    match Accepted::all(headers).into_iter().find(|accepted| accepted.is_served()) {
        Some(accepted) if !accepted.is_json() => Some(Readable::Yaml),
        _ => query.is_on("pretty").then_some(Readable::Indented),
    }
}

async fn non_resource(
    server: &Server,
    user: &User,
    trail: &Trail,
    query: &Query,
    request: Request,
) -> Result<Response> {
    let verb = request.method().as_str().to_ascii_lowercase();
    let access = Access { verb: &verb, path: Some(request.uri().path()), ..Access::default() };
    authorize(server, user, trail, &access).await?;
    if let Some(extension) = server.aggregator.describer(&server.store, request.uri().path()) {
        return extension.forward(&server.store, user, request).await;
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return Err(Status::method_not_allowed());
    }
    let _slot = server.slots.take(user, &access)?;
    let (request, _) = request.into_parts();
    let segments: Vec<_> = request.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
    match segments.as_slice() {
        ["metrics"] => server.metrics.render(&server.store),
        ["keelson", "backup"] => crate::backup::serve(server, user).await,
        ["openapi", below @ ..] => openapi::serve(server, below, query, &request.headers).await,
        path => discovery::serve(server, path, &request.headers),
    }
}
