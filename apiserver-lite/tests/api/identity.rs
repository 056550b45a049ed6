//! Identities and permissions that come from outside: OpenID Connect, and the token and authorization webhooks.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use parking_lot::Mutex;
use rcgen::KeyPair;
use ring::{rsa::PublicKeyComponents, signature::RsaKeyPair};
use serde_json::{Value, json};

use crate::{
    harness::{CONFIG_MAPS, Cluster, Files, PODS, example, named, new_key, text, until},
    peer::{Peer, Reply, Seen},
};

/// Made for these tests, as ring generates no RSA key.
const RSA_KEY: &[u8] = include_bytes!("../fixtures/test-provider-rsa.der");

struct Provider {
    peer: Peer,
    key: Arc<Mutex<KeyPair>>,
}

impl Provider {
    fn start() -> Self {
        let key = Arc::new(Mutex::new(new_key()));
        let current = Arc::clone(&key);
        let peer = Peer::start(move |seen| {
            let url = format!("https://{}", seen.head.headers["host"].to_str().unwrap());
            let [x, y] =
                [1..33, 33..65].map(|range| BASE64_URL_SAFE_NO_PAD.encode(&current.lock().public_key_raw()[range]));
            Some(match seen.head.uri.path() {
                "/.well-known/openid-configuration" => (200, json!({"issuer": url, "jwks_uri": format!("{url}/keys")})),
                _ => (200, json!({"keys": [{"kty": "oct", "k": "AA"}, {"kty": "EC", "crv": "P-256", "x": x, "y": y}]})),
            })
        });
        Self { peer, key }
    }

    fn claims(&self, more: Value) -> Value {
        let mut claims =
            json!({"iss": self.peer.url(""), "aud": "keelson", "sub": "7", "exp": 1_u64 << 40, "groups": ["dev"]});
        claims.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
        claims
    }

    fn token(&self, more: Value) -> String {
        sign(&self.key.lock(), &self.claims(more))
    }
}

fn sign(key: &KeyPair, claims: &Value) -> String {
    jsonwebtoken::encode(&Header::new(Algorithm::ES256), claims, &EncodingKey::from_ec_der(&key.serialize_der()))
        .unwrap()
}

#[tokio::test]
async fn a_providers_tokens_are_good_through_a_new_key_and_an_outage() {
    let (files, mut provider) = (Files::new(), Provider::start());
    let (cluster, admin) = Cluster::start(&[
        &format!("--oidc-issuer-url={}", provider.peer.url("")),
        &files.flag("oidc-ca-file", provider.peer.authority.pem()),
        "--oidc-client-id=keelson",
        "--oidc-signing-algs=RS256,ES256",
        "--oidc-groups-claim=groups",
        "--oidc-groups-prefix=login:",
    ]);
    let (old, name) = (provider.token(json!({})), provider.peer.url("#7"));
    let expected = json!({"username": name, "groups": ["login:dev", "system:authenticated"]});
    assert_eq!(cluster.bearer(&old).whoami().await, expected);
    let review = admin.post("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": old}})).await.ok();
    assert_eq!((&review["status"]["user"], provider.peer.seen().len()), (&expected, 2));

    let claims = provider.claims(json!({}));
    let shared = jsonwebtoken::encode(&Header::default(), &claims, &EncodingKey::from_secret(&[0])).unwrap();
    let [expired, foreign] = [json!({"exp": 1}), json!({"aud": "other"})].map(|claims| provider.token(claims));
    for token in [expired, foreign, shared, sign(&new_key(), &claims)] {
        cluster.bearer(&token).get("/api").await.refused(401, "Unauthorized");
    }

    *provider.key.lock() = new_key();
    let new = cluster.bearer(&provider.token(json!({})));
    new.get("/api").await.ok();
    provider.peer.stop().await;
    cluster.bearer(&old).get("/api").await.refused(401, &provider.peer.url(""));
    new.get("/api").await.ok();
}

#[tokio::test]
async fn a_token_signed_with_rsa_is_good_by_default_and_only_under_its_keys_name() {
    let PublicKeyComponents::<Vec<u8>> { n, e } = RsaKeyPair::from_der(RSA_KEY).unwrap().public().into();
    let key = |id, n| json!({"kty": "RSA", "use": "sig", "kid": id, "n": BASE64_URL_SAFE_NO_PAD.encode(n), "e": BASE64_URL_SAFE_NO_PAD.encode(&e)});
    let keys = [key("plain", n.clone()), key("signed", [vec![0], n].concat())];
    let peer = Peer::start(move |seen| {
        let url = format!("https://{}/realm/", seen.head.headers["host"].to_str().unwrap());
        Some(match seen.head.uri.path() {
            "/realm/.well-known/openid-configuration" => {
                (200, json!({"issuer": url, "jwks_uri": format!("{url}keys")}))
            }
            _ => (200, json!({"keys": keys})),
        })
    });
    let files = Files::new();
    let (cluster, _admin) = Cluster::start(&[
        &format!("--oidc-issuer-url={}", peer.url("/realm/")),
        &files.flag("oidc-ca-file", peer.authority.pem()),
        "--oidc-client-id=keelson",
        "--oidc-username-claim=email",
    ]);
    let claims =
        json!({"iss": peer.url("/realm/"), "aud": ["keelson"], "email": "bob@example.com", "exp": 1_u64 << 40});
    let bearer = |algorithm, id: &str| {
        let header = Header { kid: Some(id.into()), ..Header::new(algorithm) };
        cluster.bearer(&jsonwebtoken::encode(&header, &claims, &EncodingKey::from_rsa_der(RSA_KEY)).unwrap())
    };
    for id in ["plain", "signed"] {
        assert_eq!(bearer(Algorithm::RS256, id).whoami().await["username"], "bob@example.com");
    }
    bearer(Algorithm::RS256, "other").get("/api").await.refused(401, "Unauthorized");
    bearer(Algorithm::PS256, "plain").get("/api").await.refused(401, "Unauthorized");
}

#[tokio::test]
async fn the_example_configuration_maps_and_refuses_by_expressions() {
    let (files, mut provider, [mut configuration]) =
        (Files::new(), Provider::start(), example("apiserver/authentication.yaml"));
    configuration["jwt"][0]["issuer"]["url"] = provider.peer.url("").into();
    configuration["jwt"][0]["issuer"]["certificateAuthority"] = provider.peer.authority.pem().into();
    let (cluster, _admin) = Cluster::start(&[&files.flag("authentication-config", configuration.to_string())]);
    let bearer = |email, verified| cluster.bearer(&provider.token(json!({"email": email, "email_verified": verified})));
    let user = bearer("bob@example.com", true).whoami().await;
    let shown = [&user["username"], &user["uid"], &user["groups"][0], &user["extra"]["example.com/domain"][0]];
    assert_eq!(shown.map(text), ["bob@example.com", "7", "login:dev", "example.com"]);
    bearer("bob@example.com", false).get("/api").await.refused(401, "Unauthorized");
    bearer("system:bob@example.com", true).get("/api").await.refused(401, "Unauthorized");

    let bob = bearer("bob@example.com", true);
    provider.peer.stop().await;
    configuration["jwt"][0]["claimMappings"]["uid"] = json!({"expression": "'new-' + claims.sub"});
    files.write("authentication-config", configuration.to_string());
    until(async || bob.whoami().await["uid"] == "new-7").await;
}

/// The example's kubeconfig, as an editor on Windows would save it, and the files that it names.
pub(crate) fn kubeconfig(files: &Files, peer: &Peer, flag: &str) -> String {
    files.write("webhook-ca.crt", peer.authority.pem());
    files.write("webhook.token", "ours\r\n");
    let text = include_str!("../../../examples/apiserver/webhook.kubeconfig").replace("8443", &peer.port.to_string());
    files.flag(flag, format!("\u{feff}{}", text.replace('\n', "\r\n")))
}

fn review_token(seen: &Seen) -> Reply {
    let user = json!({"username": "bob", "uid": "2", "groups": ["dev"], "extra": {"a": ["b"]}});
    let status = match text(&seen.body["spec"]["token"]) {
        "bob" => json!({"authenticated": true, "user": user}),
        "elsewhere" => json!({"authenticated": true, "user": user, "audiences": ["other"]}),
        "nameless" => json!({"authenticated": true}),
        "slow" => return None,
        _ => json!({"authenticated": false}),
    };
    Some((200, json!({"status": status})))
}

#[tokio::test]
async fn a_token_webhook_is_asked_once_and_only_about_unknown_tokens() {
    let (files, mut peer) = (Files::new(), Peer::start(review_token));
    let (cluster, _admin) = Cluster::start(&[&kubeconfig(&files, &peer, "authentication-token-webhook-config-file")]);
    let slow = cluster.bearer("slow");
    let slow = tokio::spawn(async move { slow.get("/api").await });
    peer.called().await;
    assert_eq!(peer.seen()[0].head.headers["authorization"], "Bearer ours");

    let bob = json!({"username": "bob", "uid": "2", "groups": ["dev", "system:authenticated"], "extra": {"a": ["b"]}});
    for _ in 0..2 {
        assert_eq!(cluster.bearer("bob").whoami().await, bob);
        cluster.bearer("ann").get("/api").await.ok();
        for token in ["unknown", "elsewhere", "nameless"] {
            cluster.bearer(token).get("/api").await.refused(401, "Unauthorized");
        }
    }
    let asked: Vec<_> = peer.seen().iter().map(|seen| seen.body["spec"]["token"].clone()).collect();
    assert_eq!(asked, ["bob", "unknown", "elsewhere", "nameless", "nameless"], "only a broken answer is forgotten");

    peer.stop().await;
    slow.await.unwrap().refused(401, "the token webhook");
    cluster.bearer("bob").get("/api").await.ok();
}

fn review_access(seen: &Seen) -> Reply {
    let status = match text(&seen.body["spec"]["resourceAttributes"]["resource"]) {
        "configmaps" | "roles" | "users" => json!({"allowed": true}),
        "selfsubjectreviews" => json!({"allowed": false, "denied": true, "reason": "not today"}),
        _ => json!({"allowed": false}),
    };
    Some((200, json!({"status": status})))
}

#[tokio::test]
async fn an_authorization_webhook_allows_denies_or_leaves_it_to_the_next() {
    let (files, mut peer) = (Files::new(), Peer::start(review_access));
    let file = kubeconfig(&files, &peer, "authorization-webhook-config-file");
    let (cluster, admin) =
        Cluster::start(&[&file, "--authorization-mode=Webhook,RBAC", "--authorization-webhook-version=v1"]);
    let ann = cluster.bearer("ann");
    admin.post(CONFIG_MAPS, named("c")).await.ok();
    ann.get(CONFIG_MAPS).await.ok();
    ann.get(CONFIG_MAPS).await.ok();
    let attributes = json!({"verb": "list", "version": "v1", "resource": "configmaps", "namespace": "default"});
    let spec = json!({"user": "ann", "uid": "1", "groups": ["staff", "system:authenticated"], "resourceAttributes": attributes});
    assert_eq!(peer.seen().iter().map(|seen| &seen.body["spec"]).collect::<Vec<_>>(), [&spec]);

    ann.get(PODS).await.refused(403, "cannot list");
    ann.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await.refused(403, ": not today");
    ann.with("impersonate-user", "bob").get(CONFIG_MAPS).await.ok();
    let role =
        json!({"metadata": {"name": "r"}, "rules": [{"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}]});
    ann.post("/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles", role).await.ok();

    peer.stop().await;
    ann.get("/api/v1/nodes").await.refused(500, "the authorization webhook failed");
    ann.get("/api").await.ok();
    ann.get(CONFIG_MAPS).await.ok();
}

#[tokio::test]
async fn the_example_authorization_configuration_guards_one_namespace_and_can_be_changed() {
    let (files, mut peer, [mut configuration]) =
        (Files::new(), Peer::start(review_access), example("apiserver/authorization.yaml"));
    kubeconfig(&files, &peer, "kubeconfig");
    configuration["authorizers"][0]["webhook"]["connectionInfo"]["kubeConfigFile"] = json!(files.path("kubeconfig"));
    configuration["authorizers"][0]["webhook"]["timeout"] = "30s".into();
    let (cluster, admin) = Cluster::start(&[&files.flag("authorization-config", configuration.to_string())]);
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    let binding = json!({"metadata": {"name": "ann"}, "roleRef": role, "subjects": [{"kind": "User", "name": "ann"}]});
    admin.post("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await.ok();
    let (ann, guarded) = (cluster.bearer("ann"), "/api/v1/namespaces/kube-system");
    for path in ["/api", "/api/v1/nodes", PODS, &format!("{guarded}/pods")] {
        ann.get(path).await.ok();
    }
    assert_eq!(peer.seen().len(), 1);

    peer.stop().await;
    let secrets = format!("{guarded}/secrets");
    ann.get(&secrets).await.refused(500, r#"the authorization webhook "guard" failed"#);
    ann.get(PODS).await.ok();
    configuration["authorizers"][0]["webhook"]["failurePolicy"] = "NoOpinion".into();
    files.write("authorization-config", configuration.to_string());
    until(async || ann.get(&secrets).await.code == 200).await;
}
