//! How a machine that knows only an address, a token and a hash comes to trust a cluster.
//!
//! It reads `cluster-info` from a server that it cannot verify yet, and so sends nothing of its own. The hash then
//! proves whose authority that names, and the signature that the cluster knows the token.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use keelson_resources::bootstrap_token::{CLUSTER_INFO_PATH, SIGNATURE_PREFIX, Token};
use kube::Client;
use kube::client::Body;
use ring::digest::{SHA256, digest};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};
use x509_parser::pem::Pem;

/// A token that was made a moment ago may have no signature yet.
const SIGNATURE_PATIENCE: Duration = Duration::from_secs(3);
const ANSWER_PATIENCE: Duration = Duration::from_secs(15);
/// Twice the largest ConfigMap.
const LONGEST_ANSWER: usize = 2 << 20;
/// Certificates are backdated by five minutes.
const MOST_SKEW_SECONDS: i64 = 240;

const UNIX_LINES: pem::EncodeConfig = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);

/// The SHA-256 of an authority's public key, as kubeadm spells it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct AuthorityHash(Vec<u8>);

impl FromStr for AuthorityHash {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::decode(text.strip_prefix("sha256:").unwrap_or(text)).ok().filter(|bytes| bytes.len() == 32);
        bytes.map(Self).ok_or("expected sha256: and 64 hexadecimal digits")
    }
}

impl fmt::Display for AuthorityHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(&self.0))
    }
}

/// What `cluster-info` claims.
pub(super) struct ClusterInfo {
    pub(super) server: String,
    /// One certificate, in PEM.
    pub(super) authority: String,
    pub(super) hash: AuthorityHash,
}

impl ClusterInfo {
    pub(super) fn read(config_map: &Value) -> anyhow::Result<Self> {
        let kubeconfig = config_map["data"]["kubeconfig"].as_str().context("cluster-info holds no kubeconfig")?;
        let documents = keelson_conventions::decode_documents(kubeconfig.as_bytes())?;
        let cluster = &documents.first().context("the kubeconfig in cluster-info is empty")?["clusters"][0]["cluster"];
        let authority = BASE64_STANDARD.decode(cluster["certificate-authority-data"].as_str().unwrap_or_default())?;
        let block = Pem::iter_from_buffer(&authority).next().context("cluster-info names no authority")??;
        let hash = AuthorityHash(digest(&SHA256, block.parse_x509()?.public_key().raw).as_ref().into());
        // Written anew, so that nothing that the hash does not cover comes to be trusted with it.
        let authority = pem::encode_config(&pem::Pem::new("CERTIFICATE", block.contents), UNIX_LINES);
        Ok(Self { server: cluster["server"].as_str().unwrap_or_default().into(), authority, hash })
    }
}

pub(super) async fn get(api: &Client, path: &str) -> anyhow::Result<Value> {
    let answer = api.request(http::Request::get(path).body(Vec::new())?).await;
    answer.map_err(|error| anyhow!("cannot read {path}: {}", keelson_client::describe(&error)))
}

/// Returns the certificate of the cluster's authority.
pub(super) async fn authority(server: &str, token: &Token, hash: &AuthorityHash) -> anyhow::Result<String> {
    let mut unverified = kube::Config::new(server.parse()?);
    (unverified.accept_invalid_certs, unverified.root_cert) = (true, Some(Vec::new()));
    let (api, deadline) = (Client::try_from(unverified)?, Instant::now() + SIGNATURE_PATIENCE);
    loop {
        let answer = timeout(ANSWER_PATIENCE, fetch(&api)).await.unwrap_or_else(|_| bail!("it does not answer"));
        match verify(&answer.with_context(|| format!("cannot read cluster-info from {server}"))?, token, hash)? {
            Some(authority) => return Ok(authority),
            None if Instant::now() < deadline => sleep(Duration::from_millis(100)).await,
            None => bail!(
                "the cluster has no token {}, or it has expired; make one with `keelson token create`",
                token.id()
            ),
        }
    }
}

async fn fetch(api: &Client) -> anyhow::Result<Value> {
    let answer = api.send(http::Request::get(CLUSTER_INFO_PATH).body(Body::empty())?).await;
    let (head, body) = answer.map_err(|error| anyhow!(keelson_client::describe(&error)))?.into_parts();
    ensure!(head.status.is_success(), "it answers {}; was it made by `keelson init`?", head.status);
    let date = head.headers.get(http::header::DATE).and_then(|date| date.to_str().ok());
    if let Some(theirs) = date.and_then(|date| jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date).ok()) {
        let skew = theirs.duration_since(Timestamp::now()).as_secs().abs();
        ensure!(skew <= MOST_SKEW_SECONDS, "its clock and this machine's are {skew} s apart; set both with NTP");
    }
    let body = Limited::new(body, LONGEST_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

/// `None` while the token has no signature.
fn verify(config_map: &Value, token: &Token, hash: &AuthorityHash) -> anyhow::Result<Option<String>> {
    let (info, data) = (ClusterInfo::read(config_map)?, &config_map["data"]);
    ensure!(info.hash == *hash, "the server's authority does not have the hash in --ca-hash, so it is another cluster");
    let Some(signature) = data[format!("{SIGNATURE_PREFIX}{}", token.id())].as_str() else { return Ok(None) };
    ensure!(
        signature == token.sign(data["kubeconfig"].as_str().unwrap_or_default()),
        "the cluster's token {} is not the one in --token; check the part after the dot",
        token.id()
    );
    Ok(Some(info.authority))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::pki::Authority;
    use crate::machine::keys::kubeconfig;

    #[test]
    fn only_the_pinned_authority_is_trusted_and_only_with_the_tokens_signature() {
        let [real, other] = ["real", "other"].map(|name| Authority::new(name).unwrap().own().certificate);
        let [token, wrong] =
            ["abcdef.0123456789abcdef", "abcdef.0000000000000000"].map(|it| it.parse::<Token>().unwrap());
        let info = |authority: &str, signer: &Token| {
            let text = kubeconfig("https://a", authority, None);
            json!({"data": {"jws-kubeconfig-abcdef": signer.sign(&text), "kubeconfig": text}})
        };
        let hash = ClusterInfo::read(&info(&real, &token)).unwrap().hash.to_string().parse().unwrap();
        let verdict = |info: Value| verify(&info, &token, &hash).map_err(|error| error.to_string());

        assert_eq!(verdict(info(&format!("{real}{other}"), &token)), Ok(Some(real.clone())));
        assert!(verdict(info(&format!("{other}{real}"), &token)).unwrap_err().contains("--ca-hash"));
        assert!(verdict(info(&real, &wrong)).unwrap_err().contains("--token"));
        assert_eq!(verdict(json!({"data": {"kubeconfig": kubeconfig("https://a", &real, None)}})), Ok(None));
        assert!(verdict(json!({"data": {"kubeconfig": "clusters: 7"}})).is_err());
    }
}
