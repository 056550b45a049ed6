//! A test's requests to its cluster's API, as the administrator.

use std::path::Path;

use serde_json::Value;

use crate::fixture::Cluster;

impl Cluster {
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.request(http::Request::get(path).body(Vec::new()).unwrap())
    }

    #[track_caller]
    pub(crate) fn create(&self, path: &str, object: &Value) -> Value {
        self.request(with_body(http::Request::post(path), "application/json", object))
    }

    /// A JSON merge patch.
    #[track_caller]
    pub(crate) fn patch(&self, path: &str, patch: &Value) -> Value {
        self.request(with_body(http::Request::patch(path), "application/merge-patch+json", patch))
    }

    #[track_caller]
    pub(crate) fn delete(&self, path: &str) -> Value {
        self.request(http::Request::delete(path).body(Vec::new()).unwrap())
    }

    /// Applies an object of any kind on the server. One that needs a namespace and names none goes to `default`.
    #[track_caller]
    pub(crate) fn apply(&self, object: &Value) -> Value {
        let path = format!("{}?fieldManager=test&force=true", self.path_of(object));
        self.request(with_body(http::Request::patch(path), "application/apply-patch+yaml", object))
    }

    /// Applies each document of a file in `examples/`.
    #[track_caller]
    pub(crate) fn apply_example(&self, file: &str) -> Vec<Value> {
        example(file).iter().map(|object| self.apply(object)).collect()
    }

    fn path_of(&self, object: &Value) -> String {
        let version = object["apiVersion"].as_str().unwrap();
        let group = format!("/{}/{version}", if version == "v1" { "api" } else { "apis" });
        let discovery = self.get(&group);
        let mut resources = discovery["resources"].as_array().unwrap().iter();
        let resource = resources.find(|it| it["kind"] == object["kind"] && !it["name"].as_str().unwrap().contains('/'));
        let resource = resource.unwrap_or_else(|| panic!("{group} has no {}", object["kind"]));
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        let scope = if resource["namespaced"] == true { format!("/namespaces/{namespace}") } else { String::new() };
        format!(
            "{group}{scope}/{}/{}",
            resource["name"].as_str().unwrap(),
            object["metadata"]["name"].as_str().unwrap()
        )
    }

    #[track_caller]
    pub(crate) fn request(&self, request: http::Request<Vec<u8>>) -> Value {
        self.try_request(request).unwrap()
    }

    /// An answer that is not JSON, such as a log, comes as a string.
    pub(crate) fn try_request(&self, request: http::Request<Vec<u8>>) -> Result<Value, kube::Error> {
        let text = send(&self.folder().join("kubeconfig"), request)?;
        Ok(serde_json::from_str(&text).unwrap_or(Value::String(text)))
    }
}

/// The documents of a file in `examples/`.
pub(crate) fn example(file: &str) -> Vec<Value> {
    let bytes = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(file)).unwrap();
    keelson_conventions::decode_documents(&bytes).unwrap()
}

pub(crate) fn with_body(request: http::request::Builder, media_type: &str, body: &Value) -> http::Request<Vec<u8>> {
    request.header("content-type", media_type).body(body.to_string().into_bytes()).unwrap()
}

/// Sends one request as the user of `kubeconfig`, and returns the answer's text.
pub(crate) fn send(kubeconfig: &Path, request: http::Request<Vec<u8>>) -> Result<String, kube::Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        keelson_client::connect(Some(kubeconfig), "test").await.unwrap().request_text(request).await
    })
}
