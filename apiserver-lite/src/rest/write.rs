//! Creating and updating: admit, prepare, validate, store.

use std::sync::Arc;

use jiff::Timestamp;
use keelson_resources::{
    Access, Denied, FieldError, Subresource,
    admission::{self, Operation},
    definition, rbac,
};
use keelson_schema::{Schema, Violation, Writer};
use serde_json::Value;

use super::{Call, extensions};
use crate::{
    allocator::Reservation,
    authz::{Decision, RBAC_GROUP},
    catalog::{self, DEFINITIONS},
    json::{self, Json},
    limits,
    policy::{BINDINGS, POLICIES},
    status::{Result, Status, unless_raced, violation},
    store::{Key, Mutation, Object},
};

const STALE: &str = "the object has been modified; please apply your changes to the latest version and try again";
const SIGNING_REQUESTS: &str = "certificatesigningrequests.certificates.k8s.io";
const GENERATED_NAME_ATTEMPTS: usize = 8;

pub(crate) struct Written {
    pub(crate) object: Arc<Object>,
    pub(crate) created: bool,
}

/// Makes the wanted object from the live one, if there is one. It runs again whenever another write comes first.
pub(super) type Change<'a> = &'a (dyn Fn(Option<&Value>) -> Result<Value> + Sync);

impl Call {
    pub(crate) async fn create(&self, mut object: Value) -> Result<Written> {
        if !object["metadata"]["resourceVersion"].text().is_empty() {
            return Err(Status::bad_request("resourceVersion should not be set on objects to be created"));
        }
        self.track(None, &mut object)?;
        self.mutate(&mut object, None).await?;
        let prefix = object["metadata"]["generateName"].text().to_owned();
        if object.name().is_empty() && !prefix.is_empty() {
            let mut names = (0..GENERATED_NAME_ATTEMPTS).map(|_| generate_name(&prefix));
            let free = names.find(|name| self.stored(name).is_none());
            object.set(&["metadata", "name"], free.unwrap_or_else(|| generate_name(&prefix)));
        }
        let name = object.name().to_owned();
        // A Service also loses the race when another server hands out the address or the port that it was given.
        while self.kind.collection() == "services" && self.stored(&name).is_none() {
            if let Some(written) = Box::pin(self.try_create(object.clone())).await? {
                return Ok(written);
            }
        }
        self.try_create(object).await?.ok_or_else(|| {
            let being_deleted = self.stored(&name).is_some_and(|existing| existing.value().is_being_deleted());
            Status::already_exists(self.resource(), &name, being_deleted)
        })
    }

    pub(crate) async fn replace(&self, object: Value) -> Result<Written> {
        let change = |old: Option<&Value>| {
            if old.is_some()
                && !self.resource().unconditional_update
                && object["metadata"]["resourceVersion"].text().is_empty()
            {
                let error = FieldError::invalid("metadata.resourceVersion", 0, "must be specified for an update");
                return Err(Status::invalid_fields(self.resource(), &self.name, vec![error]));
            }
            let mut new = object.clone();
            self.track(old, &mut new)?;
            Ok(new)
        };
        self.update(self.resource().create_on_update, &change).await
    }

    pub(super) async fn update(&self, may_create: bool, change: Change<'_>) -> Result<Written> {
        loop {
            let written = match self.stored(&self.name) {
                Some(current) => self.try_update(current, change).await?,
                None if may_create && self.subresource.is_none() => {
                    self.authorize_create().await?;
                    let mut object = self.without_identity(change(None)?)?;
                    self.mutate(&mut object, None).await?;
                    self.try_create(object).await?
                }
                None => return Err(self.not_found(&self.name)),
            };
            if let Some(written) = written {
                return Ok(written);
            }
        }
    }

    pub(super) fn writer<'a>(&'a self, time: &'a str) -> Writer<'a> {
        let separate_status = self.resource().subresources.contains(&Subresource::Status);
        Writer {
            manager: &self.manager,
            subresource: self.subresource.map_or("", Subresource::name),
            separate_status,
            time,
        }
    }

    /// Records in `managedFields` what this call changed.
    pub(super) fn track(&self, old: Option<&Value>, new: &mut Value) -> Result<()> {
        self.kind.schema()?.track(old, new, self.writer(&json::timestamp(Timestamp::now())));
        Ok(())
    }

    async fn authorize_create(&self) -> Result<()> {
        let (resource, namespace, name) = (self.resource(), &self.namespace, &self.name);
        let access = Access {
            verb: "create",
            group: &resource.group,
            version: &resource.version,
            resource: &resource.plural,
            namespace,
            name,
            ..Access::default()
        };
        self.server.authorizer.require(&self.server.store, &self.user, &access).await
    }

    /// An update that names a UID is meant for that object, and must not bring it back.
    fn without_identity(&self, mut object: Value) -> Result<Value> {
        self.check_precondition("UID", object.uid(), "")?;
        object.unset(&["metadata", "resourceVersion"]);
        Ok(object)
    }

    pub(super) fn check_precondition(&self, what: &str, wanted: &str, actual: &str) -> Result<()> {
        if wanted.is_empty() || wanted == actual {
            return Ok(());
        }
        let why = format!("Precondition failed: {what} in precondition: {wanted}, {what} in object meta: {actual}");
        Err(Status::conflict(self.resource(), &self.name, why))
    }

    /// Looks again, because a definition's deletion may have begun while the body was on its way.
    fn check_still_defined(&self, name: &str) -> Result<()> {
        let resource = self.resource();
        if !resource.custom {
            return Ok(());
        }
        let kind = self.server.catalog.find(&self.server.store, &resource.group, &resource.version, &resource.plural);
        if kind.ok_or_else(Status::no_such_path)?.is_terminating() {
            return Err(Status::forbidden(
                resource,
                name,
                "create not allowed while custom resource definition is terminating",
            ));
        }
        Ok(())
    }

    /// Mutating admission: the server's own, and then the webhooks'. A generated name is not there yet.
    async fn mutate(&self, object: &mut Value, old: Option<&Value>) -> Result<()> {
        let builtin = |object: &mut Value| {
            let name =
                object["metadata"][if object.name().is_empty() { "generateName" } else { "name" }].text().to_owned();
            let request = self.admission(if old.is_some() { Operation::Update } else { Operation::Create }, &name, old);
            admission::mutate(&request, object, &self.server.store).map_err(self.denied(&name))
        };
        builtin(object)?;
        self.mutate_by_webhooks(operation(old), object, &builtin).await
    }

    /// `None` if the name is taken.
    async fn try_create(&self, mut object: Value) -> Result<Option<Written>> {
        let (name, now) = (object.name().to_owned(), Timestamp::now());
        self.check_still_defined(&name)?;
        for field in ["deletionTimestamp", "deletionGracePeriodSeconds", "selfLink"] {
            object.unset(&["metadata", field]);
        }
        object.set(&["metadata", "uid"], uuid::Uuid::new_v4().to_string());
        object.set(&["metadata", "creationTimestamp"], json::timestamp(now));

        let request = self.admission(Operation::Create, &name, None);
        self.resource().prepare_create(&mut object, &self.user, now);
        // Known early, so that a Service that exists is not blamed for its own address, nor a quota charged for it.
        let taken = self.stored(&name).is_some();
        let reservation = if taken { None } else { self.settle(&mut object, None, now)? };
        self.check(&request, &object).await?;
        if taken {
            return Ok(None);
        }
        self.charge_quota(&request, &object).await?;
        let created = self.commit(&name, Mutation::Create(self.to_stored(object).await?), reservation).await?;
        Ok(created.map(|object| Written { object, created: true }))
    }

    /// `None` if another write came first.
    async fn try_update(&self, current: Arc<Object>, change: Change<'_>) -> Result<Option<Written>> {
        let is_outdated = self.is_stored_in_old_version(&current);
        let current = self.served(current).await?;
        let (old, now) = (self.kind.value(&current), Timestamp::now());
        let mut new = change(Some(&old))?;
        let (version, live) = (new["metadata"]["resourceVersion"].text(), old["metadata"]["resourceVersion"].text());
        if !matches!(version, "" | "0") && version != live {
            return Err(Status::conflict(self.resource(), &self.name, STALE));
        }
        self.check_precondition("UID", new.uid(), old.uid())?;
        new.set(&["metadata", "resourceVersion"], live);

        self.mutate(&mut new, Some(&old)).await?;
        let request = self.admission(Operation::Update, &self.name, Some(&old));
        self.resource().prepare_update(&mut new, &old, request.subresource, now);
        let reservation = self.settle(&mut new, Some(&old), now)?;
        self.check(&request, &new).await?;

        let grace_is_over = old["metadata"]["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) == 0;
        let updated = if old.is_being_deleted() && grace_is_over && !self.resource().is_held(&new) {
            self.remove(&current, new, self.dry_run).await?
        } else if !is_outdated && keelson_schema::is_unchanged(&old, &new) {
            Some(current)
        } else {
            self.charge_quota(&request, &new).await?;
            self.commit(&self.name, Mutation::Update(current.revision, self.to_stored(new).await?), reservation).await?
        };
        Ok(updated.map(|object| Written { object, created: false }))
    }

    /// Fills in what depends on other objects: a Service's addresses and ports, and a definition's accepted names.
    fn settle(&self, object: &mut Value, old: Option<&Value>, now: Timestamp) -> Result<Option<Reservation<'_>>> {
        match (self.kind.collection(), self.subresource) {
            ("services", None) => return self.server.allocator.reserve(&self.server.store, object, old).map(Some),
            (DEFINITIONS, None) => definition::establish(object, &catalog::rivals(&self.server.store, object), now),
            _ => {}
        }
        Ok(None)
    }

    /// Everything that may still refuse the object, now that nothing more will change it.
    async fn check(&self, request: &admission::Request<'_>, object: &Value) -> Result<()> {
        if json::is_deeper_than(object, limits::NESTING) {
            return Err(Status::bad_request(format!("the object is nested more than {} levels deep", limits::NESTING)));
        }
        if json::encoded_len(object) > limits::BODY_BYTES {
            return Err(Status::too_large(format!("limit is {}", limits::BODY_BYTES)));
        }
        let (resource, violations) = (self.resource(), self.violations(request, object)?);
        if !violations.is_empty() {
            return Err(Status::invalid(&resource.group, &resource.kind, request.name, violations));
        }
        self.check_authority(request, object).await.map_err(self.denied(request.name))?;
        self.admit(request, Some(object))?;
        if request.subresource.is_none() {
            self.warn(resource.warnings(object));
        }
        self.validate_by_extensions(operation(request.old), object).await
    }

    /// Granting a role, giving a policy parameters, and approving or signing a certificate, take more than the
    /// permission to write the object.
    async fn check_authority(&self, request: &admission::Request<'_>, object: &Value) -> Result<(), Denied> {
        let (resource, authorizer, store) = (self.resource(), &self.server.authorizer, &self.server.store);
        if resource.group == RBAC_GROUP {
            let verdict = authorizer.policy(store).check_escalation(&self.user, object, request.old);
            // Another authorizer than RBAC may give the permission to escalate.
            let is_waived = verdict.is_err() && self.may(&rbac::escalation_waiver(object)).await;
            return if is_waived { Ok(()) } else { verdict };
        }
        if [POLICIES, BINDINGS].contains(&self.kind.collection()) {
            return self.check_parameter_access(object, request.old).await;
        }
        let old =
            request.old.filter(|_| resource.qualified_name() == SIGNING_REQUESTS && request.subresource.is_some());
        let Some(signing) = old.and_then(|old| rbac::Signing::of(object, old)) else { return Ok(()) };
        let [exact, whole_domain] = signing.permissions();
        if self.may(&exact).await || self.may(&whole_domain).await { Ok(()) } else { Err(signing.refusal()) }
    }

    pub(super) async fn may(&self, access: &Access<'_>) -> bool {
        matches!(self.server.authorizer.decide(&self.server.store, &self.user, access).await, Decision::Allow(_))
    }

    fn violations(&self, request: &admission::Request, object: &Value) -> Result<Vec<Violation>> {
        let errors = match request.old {
            Some(old) => self.resource().validate_update(object, old, request.subresource),
            None => self.resource().validate_create(object),
        };
        let mut violations: Vec<_> = errors.into_iter().map(violation).collect();
        violations.extend(self.kind.schema()?.validate(object, request.old));
        let has_new_schemas = || request.old.is_none_or(|old| old["spec"]["versions"] != object["spec"]["versions"]);
        if self.kind.collection() == DEFINITIONS && violations.is_empty() && has_new_schemas() {
            violations = Schema::faults(object);
        }
        Ok(violations)
    }

    async fn commit(
        &self,
        name: &str,
        mutation: Mutation,
        reservation: Option<Reservation<'_>>,
    ) -> Result<Option<Arc<Object>>> {
        let key = Key::new(&self.namespace, name);
        match reservation.as_ref().filter(|_| !self.dry_run).map(Reservation::fence) {
            Some(fence) => unless_raced(self.server.store.write_behind(&fence, "services", key, mutation).await),
            None => self.store(key, mutation, self.dry_run).await,
        }
    }

    /// Takes an object out of the store, with `last` as the state that watchers see.
    pub(super) async fn remove(&self, current: &Object, last: Value, dry_run: bool) -> Result<Option<Arc<Object>>> {
        let mutation = Mutation::Delete(current.revision, self.to_stored(last).await?);
        self.store(current.key.clone(), mutation, dry_run).await
    }

    pub(super) async fn store(&self, key: Key, mutation: Mutation, dry_run: bool) -> Result<Option<Arc<Object>>> {
        if dry_run {
            let (Mutation::Create(value) | Mutation::Update(_, value) | Mutation::Delete(_, value)) = &mutation;
            return Ok(Some(Arc::new(Object::unsaved(key, value))));
        }
        unless_raced(self.server.store.write(self.kind.collection(), key, mutation).await)
    }
}

fn operation(old: Option<&Value>) -> extensions::Operation<'_> {
    old.map_or(extensions::Operation::Create, extensions::Operation::Update)
}

/// The prefix and five characters that cannot spell a word, within the 63 that every kind of name allows.
fn generate_name(prefix: &str) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let suffix = (0..5).filter_map(|_| fastrand::choice(LETTERS)).map(|letter| char::from(*letter));
    prefix.chars().take(58).chain(suffix).collect()
}
