//! A lasting connection to the API, for threads that send many requests and expect some to fail.

use std::time::Duration;

use futures::{AsyncBufReadExt, StreamExt};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::api::with_body;
use crate::fixture::Cluster;

/// A request that takes longer has an unknown outcome, like one whose connection broke.
const LONGEST_REQUEST: Duration = Duration::from_secs(10);
const QUIET: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Failure {
    /// `None` if there was no answer.
    pub(super) code: Option<u16>,
    pub(super) message: String,
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        Self { code: keelson_client::status_code(&error), message: keelson_client::describe(&error) }
    }
}

pub(super) struct Session {
    client: kube::Client,
    runtime: Runtime,
}

impl Session {
    pub(super) fn open(cluster: &Cluster) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let client = runtime.block_on(keelson_client::connect(Some(&cluster.folder().join("kubeconfig")), "chaos"));
        Self { client: client.unwrap(), runtime }
    }

    pub(super) fn get(&self, path: &str) -> Result<Value, Failure> {
        self.send(http::Request::get(path).body(Vec::new()).unwrap())
    }

    pub(super) fn post(&self, path: &str, object: &Value) -> Result<Value, Failure> {
        self.send(with_body(http::Request::post(path), "application/json", object))
    }

    pub(super) fn put(&self, path: &str, object: &Value) -> Result<Value, Failure> {
        self.send(with_body(http::Request::put(path), "application/json", object))
    }

    pub(super) fn delete(&self, path: &str) -> Result<Value, Failure> {
        self.send(http::Request::delete(path).body(Vec::new()).unwrap())
    }

    fn send(&self, request: http::Request<Vec<u8>>) -> Result<Value, Failure> {
        let answer = self.runtime.block_on(async { timeout(LONGEST_REQUEST, self.client.request(request)).await });
        Ok(answer.map_err(|_| Failure { code: None, message: "no answer in time".into() })??)
    }

    /// Hands each event to `take`, and `None` when there is a lull, until it returns false or the watch ends.
    pub(super) fn watch(&self, path: &str, mut take: impl FnMut(Option<Value>) -> bool) -> Result<(), Failure> {
        self.runtime.block_on(async {
            let stream = self.client.request_stream(http::Request::get(path).body(Vec::new()).unwrap()).await?;
            let mut lines = std::pin::pin!(stream.lines());
            loop {
                let event = match timeout(QUIET, lines.next()).await {
                    Ok(Some(Ok(line))) => Some(serde_json::from_str(&line).unwrap()),
                    Ok(_) => return Ok(()),
                    Err(_) => None,
                };
                if !take(event) {
                    return Ok(());
                }
            }
        })
    }
}

pub(super) fn items(list: &Value) -> &[Value] {
    list["items"].as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}
