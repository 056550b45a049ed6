use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_resources::bootstrap_token::{SECRET_TYPE, Token};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair};
use serde_json::{Value, json};
use x509_parser::pem::parse_x509_pem;

use super::Signers;
use super::authority::Authority;
use super::request::Signer;
use crate::simulation::{Cluster, merged, node, object};

const KIND: &str = "CertificateSigningRequest";
const KUBELET_CLIENT: &str = "kube-apiserver-client-kubelet";
const SERVING: &str = "kubelet-serving";
const NODE: &str = "system:node:a";

/// Also returns the authority's certificate.
fn cluster() -> (Cluster, String) {
    let (key, mut params) = (KeyPair::generate().unwrap(), CertificateParams::default());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let pem = params.self_signed(&key).unwrap().pem();
    assert!(Authority::parse(&pem, &KeyPair::generate().unwrap().serialize_pem()).is_err());
    let authorities = [Signer::Client, Signer::KubeletClient, Signer::KubeletServing]
        .map(|signer| (signer, Authority::parse(&pem, &key.serialize_pem()).unwrap()));
    let mut cluster = Cluster::default();
    cluster.settings.signers = Signers { authorities: authorities.into(), longest_seconds: 30 * 365 * 86400 };
    (cluster, pem)
}

/// Every request also asks to be an authority. The simulation allows whoever is in a group named after a subresource.
fn request(signer: &str, groups: &[&str], hosts: &[&str], spec: Value) -> Value {
    let mut params = CertificateParams::new(Vec::from_iter(hosts.iter().map(ToString::to_string))).unwrap();
    params.distinguished_name = DistinguishedName::new();
    for (kind, group) in [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])].into_iter().zip(groups) {
        params.distinguished_name.push(kind, *group);
    }
    params.distinguished_name.push(DnType::CommonName, NODE);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let pem = params.serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let usual = json!({
        "request": BASE64_STANDARD.encode(pem),
        "signerName": format!("kubernetes.io/{signer}"),
        "usages": ["digital signature", if signer == SERVING { "server auth" } else { "client auth" }],
        "username": NODE,
    });
    object(KIND, "r", json!({"spec": merged(usual, &spec)}))
}

fn approved(request: Value) -> Value {
    merged(request, &json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}}))
}

fn issued(cluster: &Cluster) -> Option<Vec<u8>> {
    Some(BASE64_STANDARD.decode(cluster.only(KIND)["status"]["certificate"].as_str()?).unwrap())
}

#[test]
fn a_kubelet_is_approved_only_with_the_right_to_what_it_asks() {
    for (signer, user, right, expected) in [
        (KUBELET_CLIENT, "system:bootstrap:abcdef", "nodeclient", true),
        (KUBELET_CLIENT, NODE, "selfnodeclient", true),
        (KUBELET_CLIENT, NODE, "nodeclient", true),
        (KUBELET_CLIENT, "system:node:b", "selfnodeclient", false),
        (KUBELET_CLIENT, NODE, "selfnodeserver", false),
        ("kube-apiserver-client", NODE, "nodeclient", false),
    ] {
        let (mut cluster, _) = cluster();
        cluster.create(request(signer, &["system:nodes"], &[], json!({"username": user, "groups": [right]})));
        assert_eq!(issued(&cluster).is_some(), expected, "{signer} for {user} with {right}");
    }
}

#[test]
fn a_serving_certificate_waits_until_its_node_alone_has_the_addresses() {
    let (mut cluster, _) = cluster();
    let at = |name, ip| merged(node(name), &json!({"status": {"addresses": [{"type": "InternalIP", "address": ip}]}}));
    cluster.create(at("b", "10.0.0.1"));
    cluster.create(request(SERVING, &["system:nodes"], &["10.0.0.1"], json!({"groups": ["selfnodeserver"]})));
    cluster.create(at("a", "10.0.0.1"));
    assert_eq!(issued(&cluster), None);
    cluster.delete("Node", "b", "Background");
    assert!(issued(&cluster).is_some());
}

#[test]
fn a_certificate_keeps_every_group_and_its_lifetime_and_is_no_authority() {
    for (asked, lifetime) in [(json!(600), 900), (json!(86400), 86400), (Value::Null, 30 * 365 * 86400)] {
        let (mut cluster, authority) = cluster();
        let spec = json!({"expirationSeconds": asked});
        cluster.create(approved(request("kube-apiserver-client", &["dev", "ops"], &[], spec)));
        let [pem, authority] = [issued(&cluster).unwrap(), authority.into()].map(|pem| parse_x509_pem(&pem).unwrap().1);
        let certificate = pem.parse_x509().unwrap();
        certificate.verify_signature(Some(authority.parse_x509().unwrap().public_key())).unwrap();
        assert_eq!(certificate.subject().to_string(), "O=dev, O=ops, CN=system:node:a");
        let validity = certificate.validity();
        assert_eq!(validity.not_after.timestamp() - validity.not_before.timestamp(), lifetime);
        assert!(!certificate.is_ca() && certificate.extended_key_usage().unwrap().unwrap().value.client_auth);
    }
}

#[test]
fn what_a_signer_does_not_allow_fails_though_approved_and_is_cleared_after_an_hour() {
    for request in [
        request(KUBELET_CLIENT, &["system:nodes", "system:masters"], &[], json!({})),
        request(KUBELET_CLIENT, &["system:nodes"], &["kubernetes"], json!({})),
        request(SERVING, &["system:nodes"], &[], json!({})),
        request("kube-apiserver-client", &[], &[], json!({"usages": ["client auth", "server auth"]})),
        request("kube-apiserver-client", &[], &[], json!({"request": "AAAA"})),
    ] {
        let (mut cluster, _) = cluster();
        cluster.create(approved(request));
        cluster.advance(3599);
        assert_eq!(cluster.condition(KIND, "r", "Failed"), "True SignerValidationFailure");
        cluster.advance(1);
        assert_eq!(cluster.list(KIND).count(), 0);
    }
}

#[test]
fn a_token_signs_cluster_info_until_it_expires_and_is_deleted() {
    let (mut cluster, token) = (Cluster::default(), "abcdef.0123456789abcdef".parse::<Token>().unwrap());
    let info = json!({"metadata": {"namespace": "kube-public"}, "data": {"kubeconfig": "text"}});
    cluster.create(object("ConfigMap", "cluster-info", info));
    let secret = token.to_secret(Some("2030-01-01T00:01:00Z".parse().unwrap()), "");
    let encoded = |(key, text): (&String, &Value)| (key.clone(), BASE64_STANDARD.encode(text.as_str().unwrap()));
    let data = Value::from_iter(secret["stringData"].as_object().unwrap().iter().map(encoded));
    cluster.create(object("Secret", "", json!({"metadata": secret["metadata"], "type": SECRET_TYPE, "data": data})));
    assert_eq!(cluster.only("ConfigMap")["data"]["jws-kubeconfig-abcdef"], token.sign("text"));
    cluster.advance(60);
    assert_eq!(cluster.only("ConfigMap")["data"], json!({"kubeconfig": "text"}));
    assert_eq!(cluster.list("Secret").count(), 0);
}
