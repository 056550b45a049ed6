//! Admission of exec, attach, port-forward and proxying, whose options webhooks see as an object.

use keelson_resources::Subresource;
use serde_json::{Value, json};

use super::{Call, extensions::Operation};
use crate::{http::query::Query, json::Json, status::Result};

const SWITCHES: [&str; 4] = ["stdin", "stdout", "stderr", "tty"];

impl Call {
    /// `path` is what follows the subresource in the URL. It and the query become what the webhooks make of them.
    pub(crate) async fn admit_connection(&mut self, path: &mut String) -> Result<()> {
        let Some(subresource) = self.subresource.filter(|subresource| *subresource != Subresource::Log) else {
            return Ok(());
        };
        let asked = options(subresource.kind(self.resource()).2, &self.query, path);
        let mut admitted = asked.clone();
        self.consult_extensions(Operation::Connect, &mut admitted).await?;
        if admitted != asked {
            self.query = query(&admitted);
            admitted["path"].text().trim_start_matches('/').clone_into(path);
        }
        Ok(())
    }
}

fn options(kind: &str, query: &Query, path: &str) -> Value {
    let ports = query.all("ports").flat_map(|ports| ports.split(',')).filter_map(|port| port.parse::<u16>().ok());
    let mut options = json!({
        "apiVersion": "v1", "kind": kind,
        "container": query.get("container"), "command": query.all("command").collect::<Value>(),
        "ports": ports.collect::<Value>(), "path": (!path.is_empty()).then(|| format!("/{path}")),
    });
    SWITCHES.into_iter().filter(|name| query.is_on(name)).for_each(|name| options.set(&[name], true));
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
    options.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| is_set(value)));
    options
}

fn query(options: &Value) -> Query {
    let mut query = form_urlencoded::Serializer::new(String::new());
    for name in ["container", "command", "ports"].into_iter().chain(SWITCHES) {
        let Some(value) = options.get(name).filter(|value| !value.is_null()) else { continue };
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            query.append_pair(name, &value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        }
    }
    Query::parse(&query.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_survive_the_way_to_an_object_and_back() {
        let asked = options("PodExecOptions", &Query::parse("command=sh&command=a%26b&tty=1&stdin=0&container=c"), "");
        let expected = json!({"apiVersion": "v1", "kind": "PodExecOptions", "container": "c", "command": ["sh", "a&b"], "tty": true});
        assert_eq!(asked, expected);
        assert_eq!(options("PodExecOptions", &query(&asked), ""), expected);
    }
}
