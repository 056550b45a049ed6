//! Approves the requests of kubelets, as far as RBAC lets whoever made them have that done.

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::request::{self, NODE_PREFIX, Request, Signer};
use crate::observe::{Change, Key, Object, World};
use crate::ownership::wake_self;
use crate::plan::{Action, Controller, Expectation, Pass, Plan, Step};

pub(crate) const APPROVAL: Controller = Controller {
    names: &["certificatesigningrequest-approving-controller", "csrapproving"],
    component: "certificate-controller",
    serial: false,
    wake,
    plan,
};

fn wake(change: &Change, world: &World, keys: &mut Vec<Key>) {
    wake_self::<CertificateSigningRequest>(change, keys);
    // A kubelet asks for its serving certificate before its Node shows the addresses in it.
    if change.of::<Node>().is_some_and(|node| node.alters(|node| addresses(node).collect::<Vec<_>>())) {
        let pending = world.all::<CertificateSigningRequest>().filter(|object| is_pending(object));
        keys.extend(pending.filter(|object| Signer::of(object) == Some(Signer::KubeletServing)).map(Object::key));
    }
}

fn is_pending(object: &CertificateSigningRequest) -> bool {
    !request::is_settled(object) && !request::is(object, "Approved")
}

fn plan(pass: &Pass, plan: &mut Plan) {
    let Some(object) = pass.object::<CertificateSigningRequest>().filter(|object| is_pending(object)) else { return };
    let Some(request) = Signer::of(object).and_then(|signer| Request::read(object, signer).ok()) else { return };
    let is_own = object.spec.username.as_ref() == Some(&request.common_name);
    let (subresources, what): (&[&str], _) = match request.signer {
        Signer::KubeletClient if is_own => (&["selfnodeclient", "nodeclient"], "self kubelet client"),
        Signer::KubeletClient => (&["nodeclient"], "kubelet client"),
        Signer::KubeletServing if is_own && names_only_itself(&request, pass.world) => {
            (&["selfnodeserver"], "self kubelet serving")
        }
        _ => return,
    };
    let reviews = subresources.iter().map(|subresource| review(object, subresource)).collect();
    plan.push(Step::expect(object.key(), Expectation::Allowed(reviews)));
    let message = format!("Auto approving {what} certificate after SubjectAccessReview.");
    let mut patch = request::with_condition(object, ["Approved", "AutoApproved", &message], pass.now);
    patch["metadata"] = json!({"uid": object.uid(), "resourceVersion": object.metadata.resource_version});
    plan.push(Step::new(object.key(), Action::Approve(patch)));
}

fn addresses(node: &Node) -> impl Iterator<Item = &str> {
    node.status.iter().flat_map(|status| status.addresses.iter().flatten()).map(|address| address.address.as_str())
}

/// A node reports its own addresses, so one that claims another's must not get a certificate for it.
fn names_only_itself(request: &Request, world: &World) -> bool {
    let name = request.common_name.strip_prefix(NODE_PREFIX);
    request.hosts.iter().flatten().all(|host| {
        let holders = world.all::<Node>().filter(|node| addresses(node).any(|address| address == host));
        holders.map(|node| Some(node.name())).eq([name])
    })
}

fn review(object: &CertificateSigningRequest, subresource: &str) -> Value {
    let (asker, group, resource) = (&object.spec, "certificates.k8s.io", "certificatesigningrequests");
    let access = json!({"verb": "create", "group": group, "resource": resource, "subresource": subresource});
    json!({
        "user": asker.username, "uid": asker.uid, "groups": asker.groups, "extra": asker.extra,
        "resourceAttributes": access,
    })
}
