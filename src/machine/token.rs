//! `keelson token`: makes, lists and revokes bootstrap tokens.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use jiff::{SignedDuration, Timestamp};
use keelson_resources::bootstrap_token::{CLUSTER_INFO_PATH, SECRET_TYPE, Token, TokenSecret};
use kube::Client;
use serde_json::Value;

use super::discovery::{ClusterInfo, get};
use super::paths;

pub(super) const GROUP: &str = "system:bootstrappers:keelson:default-node-token";
const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

#[derive(clap::Args, Debug)]
#[group(id = "tokens")]
pub(crate) struct Options {
    #[command(subcommand)]
    verb: Verb,
    /// An administrator's credentials [default: those that init wrote on this machine]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Subcommand, Debug)]
enum Verb {
    /// Make a token, and print the command that joins with it
    Create {
        /// How long it lasts; 0 for ever
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = lifetime)]
        ttl: SignedDuration,
    },
    /// Print the id and the expiry of each token
    List,
    /// Revoke a token. Machines that joined with it stay
    Delete {
        /// The token, or its first six characters
        id: String,
    },
}

pub(super) fn lifetime(text: &str) -> Result<SignedDuration, &'static str> {
    let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    parsed.ok().filter(|lifetime| !lifetime.is_negative()).ok_or("expected a duration such as 30m or 24h")
}

pub(super) fn generate() -> anyhow::Result<Token> {
    Token::generate().context("the kernel gives no random numbers")
}

/// Not left to clap, whose message would repeat a nearly right token.
pub(super) fn parse(text: &str) -> anyhow::Result<Token> {
    text.trim().parse().map_err(|shape| anyhow!("--token: {shape}"))
}

pub(super) async fn run(options: Options) -> anyhow::Result<()> {
    let kubeconfig = options.kubeconfig.unwrap_or_else(paths::admin_kubeconfig);
    let api = keelson_client::connect(Some(&kubeconfig), "keelson").await;
    let api = api.context("run this as root on the control plane, or give --kubeconfig")?;
    match options.verb {
        Verb::Create { ttl } => println!("{}", publish(&api, &generate()?, ttl).await?),
        Verb::List => {
            let secrets = get(&api, &format!("{SECRETS}?fieldSelector=type%3D{SECRET_TYPE}")).await?;
            println!("ID      EXPIRES");
            for secret in secrets["items"].as_array().into_iter().flatten() {
                let id = secret["metadata"]["name"].as_str().unwrap_or_default().trim_start_matches("bootstrap-token-");
                let expires = TokenSecret::of(secret).and_then(|token| token.expires());
                println!("{id}  {}", expires.map_or("never".into(), |time| time.to_string()));
            }
        }
        Verb::Delete { id } => {
            let id = id.split('.').next().unwrap_or_default();
            ensure!(
                id.len() == 6 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
                "an id is 6 letters or digits"
            );
            let request = http::Request::delete(format!("{SECRETS}/bootstrap-token-{id}")).body(Vec::new())?;
            api.request_text(request).await.map_err(|error| anyhow!(keelson_client::describe(&error)))?;
        }
    }
    Ok(())
}

/// Stores a token, and returns the command that joins with it.
pub(super) async fn publish(api: &Client, token: &Token, lifetime: SignedDuration) -> anyhow::Result<String> {
    let info = get(api, CLUSTER_INFO_PATH).await.context("only a cluster that `keelson init` made can be joined")?;
    let info = ClusterInfo::read(&info)?;
    let expires = (!lifetime.is_zero()).then(|| Timestamp::now().checked_add(lifetime)).transpose()?;
    create_object(api, &token.to_secret(expires, GROUP)).await?;
    Ok(format!("keelson join {} --token {token} --ca-hash {}", info.server, info.hash))
}

/// For a kind whose plural is its name and an s.
pub(super) async fn create_object(api: &Client, object: &Value) -> anyhow::Result<()> {
    let [version, kind, name] =
        [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]].map(|it| it.as_str().unwrap_or_default());
    let root = if version == "v1" { "api" } else { "apis" };
    let scope = object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
    let request = http::Request::post(format!("/{root}/{version}{scope}/{}s", kind.to_lowercase()))
        .header(http::header::CONTENT_TYPE, "application/json");
    let created = api.request_text(request.body(serde_json::to_vec(object)?)?).await;
    created.map(drop).map_err(|error| anyhow!("cannot create the {kind} {name}: {}", keelson_client::describe(&error)))
}
