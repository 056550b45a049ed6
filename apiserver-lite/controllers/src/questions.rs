//! What a controller needs that no watch can give, such as metrics.
//!
//! A plan stays pure: it names the paths that it wants read, and is made again once their answers are in its pass.

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use keelson_client::describe;
use kube::Client;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::observe::Key;
use crate::plan::{Pass, Plan};

const PATIENCE: Duration = Duration::from_secs(10);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// By path, what was read or why it could not be.
pub(crate) type Answers = HashMap<String, Result<Value, String>>;

/// The plan has a question. Nothing else in it will be carried out.
pub(crate) struct Unanswered;

impl<'a> Pass<'a> {
    pub(crate) fn ask(&self, plan: &mut Plan, path: String) -> Result<Result<&'a Value, String>, Unanswered> {
        let Some(answer) = self.answers.get(&path) else {
            plan.questions.insert(path);
            return Err(Unanswered);
        };
        Ok(answer.as_ref().map_err(String::clone))
    }
}

pub(crate) async fn answer(client: &Client, plan: Plan) -> Answers {
    let answers = plan.questions.into_iter().map(async |path| {
        let answer = tokio::time::timeout(PATIENCE, read(client, &path)).await;
        (path, answer.unwrap_or_else(|_| Err(format!("no answer in {} s", PATIENCE.as_secs()))))
    });
    join_all(answers).await.into_iter().collect()
}

async fn read(client: &Client, path: &str) -> Result<Value, String> {
    let request = http::Request::get(path).header(http::header::ACCEPT, "application/json").body(Vec::new());
    client.request(request.map_err(|error| error.to_string())?).await.map_err(|error| describe(&error))
}

pub(crate) fn decode<T: DeserializeOwned>(answer: &Value) -> Result<T, String> {
    T::deserialize(answer).map_err(|error| error.to_string())
}

/// Text as one segment of a path, or one value of a query.
pub(crate) fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Where the objects of a key's kind and namespace are served.
pub(crate) fn collection(Key { kind, namespace, .. }: &Key) -> String {
    let root = if kind.group.is_empty() { "api" } else { "apis" };
    let scope = if kind.namespaced { format!("/namespaces/{}", escape(namespace)) } else { String::new() };
    format!("/{root}/{}{scope}/{}", kind.api_version(), kind.plural)
}

pub(crate) fn path(key: &Key) -> String {
    format!("{}/{}", collection(key), escape(&key.name))
}
