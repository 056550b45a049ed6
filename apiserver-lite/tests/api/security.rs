//! Who gets in, and what they may do.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Authority, CONFIG_MAPS, Cluster, PODS, named, text};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

#[tokio::test]
async fn strangers_get_health_and_version_only() {
    let (cluster, _) = Cluster::start(&[]);
    assert_eq!(cluster.anonymous().get("/readyz").await.ok(), "ok");
    assert_eq!(cluster.anonymous().get("/version").await.ok()["minor"], "34");
    let foreign = cluster.certified(&Authority::new(), "admin", "system:masters");
    for client in [cluster.anonymous(), cluster.bearer("wrong"), foreign] {
        for path in ["/api", "/metrics", CONFIG_MAPS] {
            client.get(path).await.refused(401, "Unauthorized");
        }
    }
}

#[tokio::test]
async fn a_grant_holds_from_its_write_until_its_deletion_and_cannot_be_widened() {
    let (cluster, admin) = Cluster::start(&[]);
    let ann = cluster.bearer("ann");
    let message = r#"configmaps is forbidden: User "ann" cannot list resource "configmaps" in API group "" in the namespace "default""#;
    ann.get(CONFIG_MAPS).await.refused(403, message);
    let role = |name, resources| json!({"metadata": {"name": name}, "rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["list", "create"]}]});
    admin.post(&format!("{RBAC}/roles"), role("r", ["configmaps", "roles"])).await.ok();
    let binding = json!({"metadata": {"name": "b"}, "roleRef": {"kind": "Role", "name": "r"}, "subjects": [{"kind": "Group", "name": "staff"}]});
    admin.post(&format!("{RBAC}/rolebindings"), binding).await.ok();
    ann.get(CONFIG_MAPS).await.ok();
    ann.get("/api/v1/configmaps").await.refused(403, "at the cluster scope");
    ann.post(&format!("{RBAC}/roles"), role("more", ["configmaps", "secrets"]))
        .await
        .refused(403, "not currently held");
    admin.delete(&format!("{RBAC}/rolebindings/b")).await.ok();
    ann.get(CONFIG_MAPS).await.refused(403, message);
}

#[tokio::test]
async fn impersonation_needs_permission_and_drops_the_callers_own() {
    let (cluster, admin) = Cluster::start(&[]);
    let bob = admin.with("impersonate-user", "bob");
    assert_eq!(bob.post(WHO_AM_I, json!({})).await.ok()["status"]["userInfo"]["username"], "bob");
    bob.get(CONFIG_MAPS).await.refused(403, r#"User "bob""#);
    cluster.bearer("ann").with("impersonate-user", "admin").get("/api").await.refused(403, "cannot impersonate");
}

#[tokio::test]
async fn a_node_reads_only_the_secrets_of_its_pods() {
    let (cluster, admin) = Cluster::start(&[]);
    let secrets = "/api/v1/namespaces/default/secrets";
    admin.post(secrets, named("s")).await.ok();
    admin.create_pod("p", "one", json!({"volumes": [{"name": "v", "secret": {"secretName": "s"}}]})).await;
    let [one, two] =
        ["system:node:one", "system:node:two"].map(|name| cluster.certified(&cluster.authority, name, "system:nodes"));
    one.get(&format!("{secrets}?fieldSelector=metadata.name=s")).await.ok();
    one.get("/api/v1/pods?fieldSelector=spec.nodeName=one").await.ok();
    one.get(secrets).await.refused(403, "forbidden");
    two.get(&format!("{secrets}/s")).await.refused(403, "forbidden");
    two.delete(&format!("{PODS}/p")).await.refused(403, "forbidden");
}

#[tokio::test]
async fn a_bound_token_is_for_its_audience_and_dies_with_its_pod() {
    let (cluster, admin) = Cluster::start(&[]);
    let pod = admin.create_pod("p", "one", json!({})).await;
    let node = cluster.certified(&cluster.authority, "system:node:one", "system:nodes");
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": pod["metadata"]["uid"]});
    let tokens = "/api/v1/namespaces/default/serviceaccounts/default/token";

    let for_vault = admin.post(tokens, json!({"spec": {"audiences": ["vault"]}})).await.ok()["status"]["token"].clone();
    cluster.bearer(text(&for_vault)).get("/api").await.refused(401, "Unauthorized");
    let review = json!({"spec": {"token": for_vault, "audiences": ["vault"]}});
    assert_eq!(
        admin.post("/apis/authentication.k8s.io/v1/tokenreviews", review).await.ok()["status"]["authenticated"],
        true
    );

    let request = node.post(tokens, json!({"spec": {"boundObjectRef": bound}})).await.ok();
    let bearer = cluster.bearer(text(&request["status"]["token"]));
    let user = &bearer.post(WHO_AM_I, json!({})).await.ok()["status"]["userInfo"];
    assert_eq!(user["username"], "system:serviceaccount:default:default");
    assert_eq!(user["extra"]["authentication.kubernetes.io/pod-name"], json!(["p"]));
    admin.delete(&format!("{PODS}/p?gracePeriodSeconds=0")).await.ok();
    bearer.get("/api").await.refused(401, "Unauthorized");
}

#[tokio::test]
async fn past_the_limit_of_writes_in_flight_only_administrators_heartbeats_and_the_control_plane_are_served() {
    let (cluster, admin) = Cluster::start(&["--max-mutating-requests-inflight=1"]);
    let (ann, mut unfinished) = (cluster.bearer("ann"), cluster.anonymous().connect().await);
    let head = format!(
        "POST {WHO_AM_I} HTTP/1.1\r\nAuthorization: Bearer ann\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n"
    );
    unfinished.write_all(head.as_bytes()).await.unwrap();
    // The server asks for the body once the request has its slot.
    unfinished.read_u8().await.unwrap();
    let refusal = ann.post(WHO_AM_I, json!({})).await;
    assert_eq!((refusal.code, refusal.headers["retry-after"].as_bytes()), (429, &b"1"[..]));
    ann.get("/api").await.ok();
    admin.post(WHO_AM_I, json!({})).await.ok();
    cluster.certified(&cluster.authority, "system:kube-scheduler", "any").post(WHO_AM_I, json!({})).await.ok();
    let node = cluster.certified(&cluster.authority, "system:node:a", "system:nodes");
    node.post("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", named("a")).await.ok();
    node.post(WHO_AM_I, json!({})).await.refused(429, "Too many requests");
}

#[tokio::test]
async fn approving_a_certificate_needs_permission_for_its_signer() {
    let (cluster, admin) = Cluster::start(&[]);
    let (rbac, requests) =
        ("/apis/rbac.authorization.k8s.io/v1", "/apis/certificates.k8s.io/v1/certificatesigningrequests");
    let rule = json!({"apiGroups": ["*"], "resources": ["certificatesigningrequests/approval"], "verbs": ["patch"]});
    admin.post(&format!("{rbac}/clusterroles"), json!({"metadata": {"name": "r"}, "rules": [rule]})).await.ok();
    let binding = json!({"metadata": {"name": "b"}, "roleRef": {"kind": "ClusterRole", "name": "r"}, "subjects": [{"kind": "User", "name": "ann"}]});
    admin.post(&format!("{rbac}/clusterrolebindings"), binding).await.ok();
    let request = rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap();
    let spec = json!({"request": STANDARD.encode(request.pem().unwrap()), "signerName": "example.com/a", "usages": ["client auth"]});
    admin.post(requests, json!({"metadata": {"name": "c"}, "spec": spec})).await.ok();

    let (path, approval) =
        (format!("{requests}/c/approval"), json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}}));
    cluster.bearer("ann").merge(&path, approval.clone()).await.refused(403, "not permitted to approve");
    admin.merge(&path, approval).await.ok();
}
