//! ConfigMaps, Secrets and ServiceAccounts.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_conventions::names;
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::rules::{Rules, Selectable};
use crate::table::{AGE, counted, text};

const MAX_DATA_BYTES: usize = 1 << 20;
const REDACTED: &str = "<secret contents redacted>";

pub(crate) static CONFIG_MAP: Rules = Rules {
    validate: validate_config_map,
    columns: &[
        counted("Data", |row| (row.entries("data").len() + row.entries("binaryData").len()).into()).typed("string"),
        AGE,
    ],
    ..Rules::PLAIN
};

pub(crate) static SECRET: Rules = Rules {
    default: |secret| secret.fill("type", "Opaque"),
    create: |secret, _, _| encode_string_data(secret),
    update: |secret, _| encode_string_data(secret),
    validate: validate_secret,
    selectable: &[Selectable::path("type")],
    columns: &[text("Type", "type"), counted("Data", |row| row.entries("data").len().into()).typed("string"), AGE],
    ..Rules::PLAIN
};

pub(crate) static SERVICE_ACCOUNT: Rules = Rules {
    columns: &[counted("Secrets", |row| row.items("secrets").len().into()).typed("string"), AGE],
    ..Rules::PLAIN
};

fn encode_string_data(secret: &mut Value) {
    for (key, text) in secret.remove("stringData").entries("") {
        secret.map("data").insert(key.into(), BASE64_STANDARD.encode(text.text("")).into());
    }
}

fn decoded_length(base64: &str) -> usize {
    base64.trim_end_matches('=').len() * 3 / 4
}

/// Checks the keys of a data map, and returns the size of its values.
fn data_size(data: &Field, length: fn(&str) -> usize) -> usize {
    let entries = data.entries("");
    entries.iter().for_each(|(key, _)| data.key(key).text_shaped(key, names::data_key));
    entries.iter().map(|(_, value)| length(value.text(""))).sum()
}

fn frozen_if_immutable(object: &Field) {
    for field in ["immutable", "data", "binaryData"].map(|path| object.field(path)) {
        if object.before().flag("immutable") && field.is_changed() {
            field.forbidden("field is immutable when `immutable` is set");
        }
    }
}

fn validate_config_map(map: &Field) {
    frozen_if_immutable(map);
    let (data, binary) = (map.field("data"), map.field("binaryData"));
    for (key, _) in data.entries("").into_iter().filter(|(key, _)| binary.key(key).is_set()) {
        data.key(key).invalid_as(key, "duplicate of key present in binaryData");
    }
    if data_size(&data, str::len) + data_size(&binary, decoded_length) > MAX_DATA_BYTES {
        map.key("").too_long(MAX_DATA_BYTES);
    }
}

fn validate_secret(secret: &Field) {
    secret.field("type").immutable();
    frozen_if_immutable(secret);
    let data = secret.field("data");
    if data_size(&data, decoded_length) > MAX_DATA_BYTES {
        data.too_long(MAX_DATA_BYTES);
    }
    let require =
        |keys: &[&str]| keys.iter().map(|key| data.key(key)).filter(|it| !it.is_set()).for_each(|it| it.required(""));
    match secret.text("type").strip_prefix("kubernetes.io/").unwrap_or_default() {
        "service-account-token" => {
            _ = secret.field("metadata.annotations").key("kubernetes.io/service-account.name").require()
        }
        "dockercfg" => registry_credentials(&data.key(".dockercfg")),
        "dockerconfigjson" => registry_credentials(&data.key(".dockerconfigjson")),
        "basic-auth" if !data.has("username") && !data.has("password") => require(&["username", "password"]),
        "ssh-auth" => _ = data.key("ssh-privatekey").require(),
        "tls" => require(&["tls.crt", "tls.key"]),
        _ => {}
    }
}

fn registry_credentials(file: &Field) {
    if !file.is_set() {
        return file.required("");
    }
    let parsed = serde_json::from_slice::<Value>(&BASE64_STANDARD.decode(file.str()).unwrap_or_default());
    if !parsed.is_ok_and(|json| json.is_object()) {
        file.invalid_as(REDACTED, "must be a JSON object");
    }
}
