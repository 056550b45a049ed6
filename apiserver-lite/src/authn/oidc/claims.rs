//! From the claims of a token whose signature is good to a user.

use anyhow::{Context, bail, ensure};
use keelson_resources::User;
use serde_json::Value;

use super::settings::{Compiled, Mapping, Rule, Settings};
use crate::{
    authn::{Identity, user_info},
    json::Json,
};

/// How far the provider's clock may be ahead.
const SKEW_SECONDS: f64 = 300.0;

pub(super) fn user(settings: &Settings, claims: &Value, now: i64) -> anyhow::Result<User> {
    let (mappings, now) = (&settings.claim_mappings, now as f64);
    ensure!(claims["exp"].as_f64().is_some_and(|end| now < end), "the token has expired");
    ensure!(claims["nbf"].as_f64().is_none_or(|start| start <= now + SKEW_SECONDS), "the token is not valid yet");
    let audiences = texts(claims["aud"].clone()).context("aud")?;
    ensure!(
        audiences.iter().any(|audience| settings.issuer.audiences.contains(audience)),
        "the token is for {audiences:?}"
    );
    let is_verified = claims.get("email_verified").is_none_or(|verified| verified == true);
    ensure!(is_verified || mappings.username.claim.as_deref() != Some("email"), "email not verified");
    settings.claim_validation_rules.iter().try_for_each(|rule| rule.check("claims", claims))?;

    let name = mappings.username.value(claims).context("username")?;
    let name = name.as_str().filter(|name| !name.is_empty()).context("the token names no user")?;
    let groups = mappings.groups.value(claims).and_then(texts).context("groups")?;
    let groups: Vec<_> = groups.iter().map(|group| mappings.groups.prefixed(group)).collect();
    let mut user = User::authenticated(&mappings.username.prefixed(name), groups.iter().map(String::as_str));
    user.uid = mappings.uid.value(claims).context("uid")?.text().to_owned();
    for extra in &mappings.extra {
        let values = extra.value_expression.of("claims", claims).and_then(texts).with_context(|| extra.key.clone())?;
        user.extra.extend((!values.is_empty()).then(|| (extra.key.clone(), values)));
    }
    let credential = claims["jti"].as_str().map(|id| vec![format!("JTI={id}")]);
    user.extra.extend(credential.map(|id| ("authentication.kubernetes.io/credential-id".to_owned(), id)));
    settings.user_validation_rules.iter().try_for_each(|rule| rule.check("user", &described(&user)))?;
    Ok(user)
}

/// The user as rules see it: with every field, and without the group that this server adds.
fn described(user: &User) -> Value {
    let mut info = user_info(user);
    info.set(&["groups"], user.groups.split_last().map_or(&[][..], |(_, own)| own));
    info.set(&["uid"], user.uid.as_str());
    info.set(&["extra"], serde_json::json!(user.extra));
    info
}

/// Nothing, one text or a list of them. Empty ones are left out.
fn texts(value: Value) -> anyhow::Result<Vec<String>> {
    let mut texts: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text],
        list => serde_json::from_value(list).context("it is neither a string nor a list of strings")?,
    };
    texts.retain(|text| !text.is_empty());
    Ok(texts)
}

impl Compiled {
    fn of(&self, variable: &str, value: &Value) -> anyhow::Result<Value> {
        self.0.evaluate(&[(variable, value)]).map_err(anyhow::Error::msg)
    }
}

impl Mapping {
    fn value(&self, claims: &Value) -> anyhow::Result<Value> {
        match (&self.expression, &self.claim) {
            (Some(expression), _) => expression.of("claims", claims),
            (None, Some(claim)) => Ok(claims[claim].clone()),
            (None, None) => Ok(Value::Null),
        }
    }

    fn prefixed(&self, text: &str) -> String {
        format!("{}{text}", self.prefix.as_deref().unwrap_or_default())
    }
}

impl Rule {
    fn check(&self, variable: &str, value: &Value) -> anyhow::Result<()> {
        match (&self.expression, &self.claim) {
            (Some(rule), _) if rule.of(variable, value)? != true => bail!("a validation rule failed: {}", self.message),
            (None, Some(claim)) if value[claim] != self.required_value => {
                bail!("required claim {claim} does not match")
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn user_of(change: Value) -> Result<User, String> {
        let settings = json!({
            "issuer": {"audiences": ["api"]},
            "claimValidationRules": [{"claim": "tenant", "requiredValue": "ours"}],
            "claimMappings": {"username": {"claim": "email"}, "groups": {"claim": "teams", "prefix": "idp:"}},
        });
        let mut claims =
            json!({"aud": ["other", "api"], "exp": 1001, "nbf": 1200, "tenant": "ours", "email": "a@example.com"});
        change.as_object().unwrap().iter().for_each(|(name, value)| claims.set(&[name], value.clone()));
        user(&serde_json::from_value(settings).unwrap(), &claims, 1000).map_err(|why| format!("{why:#}"))
    }

    #[test]
    fn groups_may_be_absent_one_or_many() {
        for (teams, expected) in [(Value::Null, 1), (json!("a"), 2), (json!(["a", "b"]), 3)] {
            let groups = user_of(json!({"teams": teams})).unwrap().groups;
            assert_eq!(
                (groups.len(), groups.iter().filter(|group| group.starts_with("idp:")).count()),
                (expected, expected - 1)
            );
        }
    }

    #[test]
    fn each_claim_can_void_the_token() {
        for (change, cause) in [
            (json!({"exp": 1000}), "expired"),
            (json!({"exp": null}), "expired"),
            (json!({"nbf": 1301}), "not valid yet"),
            (json!({"aud": "other"}), "is for"),
            (json!({"tenant": "theirs"}), "required claim tenant"),
            (json!({"email_verified": false}), "not verified"),
            (json!({"email": ""}), "no user"),
            (json!({"teams": [1]}), "groups"),
        ] {
            assert!(user_of(change.clone()).is_err_and(|why| why.contains(cause)), "{change}");
        }
    }
}
