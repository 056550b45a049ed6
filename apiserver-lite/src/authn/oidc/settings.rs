//! How a provider is described: by an entry of an `AuthenticationConfiguration`, or by flags that stand for one.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use jsonwebtoken::Algorithm::{self, ES256, ES384, PS256, PS384, PS512, RS256, RS384, RS512};
use keelson_schema::Expression;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use crate::{json::Json, options::read_document};

/// Only those with a public key: with a shared one, whoever can verify a token can forge one.
const ALGORITHMS: [Algorithm; 8] = [ES256, ES384, PS256, PS384, PS512, RS256, RS384, RS512];

#[derive(clap::Args, Debug)]
#[group(id = "oidc")]
pub(crate) struct Options {
    /// An AuthenticationConfiguration that lists OpenID Connect providers, in place of the --oidc-* flags
    #[arg(long, conflicts_with = "oidc_issuer_url")]
    pub(crate) authentication_config: Option<PathBuf>,
    /// HTTPS address of an OpenID Connect provider whose tokens are accepted
    #[arg(long, requires = "oidc_client_id")]
    oidc_issuer_url: Option<String>,
    /// Audience that its tokens must have
    #[arg(long, requires = "oidc_issuer_url")]
    oidc_client_id: Option<String>,
    /// Authorities of the provider's certificate; without it, the machine's
    #[arg(long)]
    oidc_ca_file: Option<PathBuf>,
    /// Claim that names the user
    #[arg(long, default_value = "sub")]
    oidc_username_claim: String,
    /// Put before each name; `-` for nothing. Unless the claim is email, the default is the issuer and `#`
    #[arg(long, allow_hyphen_values = true)]
    oidc_username_prefix: Option<String>,
    /// Claim that lists the user's groups
    #[arg(long)]
    oidc_groups_claim: Option<String>,
    /// Put before each group
    #[arg(long)]
    oidc_groups_prefix: Option<String>,
    /// A claim that tokens must have, as NAME=VALUE; may be repeated
    #[arg(long, value_parser = required_claim)]
    oidc_required_claim: Vec<(String, String)>,
    /// Algorithms with which tokens may be signed
    #[arg(long, value_delimiter = ',', default_value = "RS256", value_parser = algorithm)]
    oidc_signing_algs: Vec<Algorithm>,
}

fn required_claim(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.trim().into())).ok_or("expected NAME=VALUE")
}

fn algorithm(text: &str) -> Result<Algorithm, String> {
    text.parse()
        .ok()
        .filter(|found| ALGORITHMS.contains(found))
        .ok_or_else(|| format!("expected one of {ALGORITHMS:?}"))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Settings {
    pub(super) issuer: Issuer,
    pub(super) claim_validation_rules: Vec<Rule>,
    pub(super) claim_mappings: Mappings,
    pub(super) user_validation_rules: Vec<Rule>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Issuer {
    pub(super) url: String,
    #[serde(rename = "discoveryURL")]
    pub(super) discovery_url: Option<String>,
    pub(super) certificate_authority: String,
    pub(super) audiences: Vec<String>,
    audience_match_policy: String,
}

/// A claim with the value that it must have, or an expression that must be true.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Rule {
    pub(super) claim: Option<String>,
    pub(super) required_value: String,
    pub(super) expression: Option<Compiled>,
    pub(super) message: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Mappings {
    pub(super) username: Mapping,
    pub(super) groups: Mapping,
    pub(super) uid: Mapping,
    pub(super) extra: Vec<Extra>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Mapping {
    pub(super) claim: Option<String>,
    pub(super) prefix: Option<String>,
    pub(super) expression: Option<Compiled>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Extra {
    pub(super) key: String,
    pub(super) value_expression: Compiled,
}

pub(super) struct Compiled(pub(super) Expression);

impl<'de> Deserialize<'de> for Compiled {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let text = String::deserialize(source)?;
        let expression = Expression::compile(&text, &["claims", "user"])
            .map_err(|why| D::Error::custom(format!("cannot compile {text:?}: {why}")))?;
        Ok(Self(expression))
    }
}

impl Options {
    /// The providers, and the algorithms that they may sign with.
    pub(super) fn settings(&self) -> anyhow::Result<(Vec<Settings>, Vec<Algorithm>)> {
        if let Some(path) = &self.authentication_config {
            let all = read_document(path).and_then(|document| parse(&document));
            return Ok((all.with_context(|| format!("cannot use {}", path.display()))?, ALGORITHMS.into()));
        }
        let flagged = self.oidc_issuer_url.as_deref().map(|url| self.flagged(url)).transpose();
        Ok((flagged.context("cannot use the --oidc-* flags")?.into_iter().collect(), self.oidc_signing_algs.clone()))
    }

    fn flagged(&self, url: &str) -> anyhow::Result<Settings> {
        let read = |path: &Path| {
            keelson_conventions::read_text(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let prefix = match self.oidc_username_prefix.as_deref().unwrap_or_default() {
            "" if self.oidc_username_claim != "email" => format!("{url}#"),
            "-" => String::new(),
            prefix => prefix.to_owned(),
        };
        let required = |(claim, required_value)| Rule { claim: Some(claim), required_value, ..Rule::default() };
        let mapping = |claim, prefix| Mapping { claim, prefix, expression: None };
        let settings = Settings {
            issuer: Issuer {
                url: url.to_owned(),
                certificate_authority: self.oidc_ca_file.as_deref().map(read).transpose()?.unwrap_or_default(),
                audiences: self.oidc_client_id.iter().cloned().collect(),
                ..Issuer::default()
            },
            claim_validation_rules: self.oidc_required_claim.iter().cloned().map(required).collect(),
            claim_mappings: Mappings {
                username: mapping(Some(self.oidc_username_claim.clone()), Some(prefix)),
                groups: mapping(
                    self.oidc_groups_claim.clone(),
                    Some(self.oidc_groups_prefix.clone().unwrap_or_default()),
                ),
                ..Mappings::default()
            },
            user_validation_rules: Vec::new(),
        };
        settings.check().map(|()| settings)
    }
}

pub(super) fn parse(document: &Value) -> anyhow::Result<Vec<Settings>> {
    let is_configuration = document["apiVersion"].text().starts_with("apiserver.config.k8s.io/");
    ensure!(
        is_configuration && document["kind"] == "AuthenticationConfiguration",
        "it is not an AuthenticationConfiguration"
    );
    for (field, value) in document.as_object().into_iter().flatten() {
        let is_off = field == "anonymous" && value["enabled"] != true;
        ensure!(is_off || matches!(field.as_str(), "apiVersion" | "kind" | "jwt"), "{field} is not supported");
    }
    let mut all: Vec<Settings> = Vec::new();
    for (index, entry) in
        Option::<Vec<Value>>::deserialize(&document["jwt"]).context("jwt")?.into_iter().flatten().enumerate()
    {
        let settings = Settings::deserialize(entry).with_context(|| format!("jwt[{index}]"))?;
        settings.check().with_context(|| format!("jwt[{index}]"))?;
        ensure!(all.iter().all(|other| other.issuer.url != settings.issuer.url), "jwt[{index}] repeats an issuer");
        all.push(settings);
    }
    Ok(all)
}

impl Settings {
    fn check(&self) -> anyhow::Result<()> {
        let (claim_rules, mappings) = (&self.claim_validation_rules, &self.claim_mappings);
        self.issuer.check()?;
        mappings.check()?;
        let is_clear = |rule: &Rule| rule.claim.is_some() != rule.expression.is_some();
        ensure!(claim_rules.iter().all(is_clear), "a claim rule takes a claim or an expression");
        let is_expression = |rule: &Rule| is_clear(rule) && rule.claim.is_none();
        ensure!(self.user_validation_rules.iter().all(is_expression), "a user rule takes an expression");

        // With many providers anyone can claim any address.
        let named_by = mappings.username.expression.as_ref();
        let rules = claim_rules.iter().flat_map(|rule| &rule.expression);
        let mut expressions = rules.chain(named_by).chain(mappings.extra.iter().map(|extra| &extra.value_expression));
        let by_address = named_by.is_some_and(|name| name.0.text().contains("claims.email"));
        let is_verified = expressions.any(|expression| expression.0.text().contains("email_verified"));
        ensure!(is_verified || !by_address, "a username from claims.email needs a rule on claims.email_verified");
        Ok(())
    }
}

impl Issuer {
    fn check(&self) -> anyhow::Result<()> {
        for url in [&self.url].into_iter().chain(&self.discovery_url) {
            let is_plain = url.starts_with("https://") && !url.contains(['?', '#', '@']);
            ensure!(is_plain && url.parse::<http::Uri>().is_ok(), "the issuer must be of the form https://host[/path]");
        }
        ensure!(!self.audiences.is_empty() && !self.audiences.contains(&String::new()), "an audience is required");
        let needs_none = self.audience_match_policy.is_empty() && self.audiences.len() == 1;
        ensure!(needs_none || self.audience_match_policy == "MatchAny", "audienceMatchPolicy must be MatchAny");
        Ok(())
    }
}

impl Mappings {
    fn check(&self) -> anyhow::Result<()> {
        let Self { username, groups, uid, extra } = self;
        ensure!(username.claim.is_some() || username.expression.is_some(), "claimMappings.username is required");
        for (name, Mapping { claim, prefix, expression }) in [("username", username), ("groups", groups), ("uid", uid)]
        {
            let is_clear = expression.is_none() || (claim.is_none() && prefix.is_none());
            ensure!(is_clear, "claimMappings.{name} has an expression, and so takes no claim or prefix");
            let has_prefix = name == "uid" || claim.is_none() || prefix.is_some();
            ensure!(has_prefix, "claimMappings.{name}.prefix is required, and may be empty");
        }
        for Extra { key, .. } in extra {
            let domain = key.split_once('/').map_or("", |(domain, _)| domain);
            let reserved = [".k8s.io", ".kubernetes.io"].iter().any(|ending| format!(".{domain}").ends_with(ending));
            ensure!(!domain.is_empty() && !reserved, "the extra key {key:?} must begin with a domain of your own");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_configuration_that_is_unclear_or_unsafe_is_refused_by_name() {
        for (path, value, cause) in [
            (&["issuer", "url"][..], json!("http://127.0.0.1"), "https://host"),
            (&["issuer", "audiences"], json!(["a", "b"]), "MatchAny"),
            (&["issuer", "egressSelectorType"], json!("cluster"), "unknown field `egressSelectorType`"),
            (&["claimMappings", "groups"], json!({"claim": "groups"}), "groups.prefix is required"),
            (&["claimMappings", "uid"], json!({"expression": "claims."}), "cannot compile"),
            (
                &["claimMappings", "extra"],
                json!([{"key": "authentication.kubernetes.io/a", "valueExpression": "''"}]),
                "your own",
            ),
            (&["claimValidationRules"], json!([{"requiredValue": "a"}]), "a claim or an expression"),
        ] {
            let mut entry = json!({"issuer": {"url": "https://127.0.0.1", "audiences": ["a"]}, "claimMappings": {"username": {"expression": "claims.sub"}}});
            entry.set(path, value);
            let document = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthenticationConfiguration", "jwt": [entry]});
            let error = format!("{:#}", parse(&document).err().unwrap());
            assert!(error.starts_with("jwt[0]: ") && error.contains(cause), "{error}");
        }
    }
}
