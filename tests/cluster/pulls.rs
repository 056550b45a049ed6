//! Nodes pull from a real registry, with a password, although they have no route out.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::{Cluster, KEELSON, assert_mentions, eventually, free_port, success};

const REGISTRY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/docker-registry/usr/bin/docker-registry");
const USER: &str = "puller";
const PASSWORD: &str = "open-sesame";
const PASSWORD_BCRYPT: &str = "$2b$04$fqsOAyd.VmrVJuVqFmSWjuMgV4zRJ7tPyjVQEG2kBmHTD3kxErLzK";
/// It means the machine's loopback, through a hosts file that only this test's cluster sees.
const REMOTE_NAME: &str = "registry.test";

struct Registry {
    process: Child,
    port: u16,
}

impl Registry {
    fn start(folder: &Path, tls: Value) -> Self {
        let port = free_port();
        let settings = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": folder.join("images")}},
            "auth": {"htpasswd": {"realm": "test", "path": folder.join("users")}},
            "http": {"addr": format!("127.0.0.1:{port}"), "tls": tls},
        });
        let file = folder.join(format!("{port}.yml"));
        std::fs::write(&file, settings.to_string()).unwrap();
        let process = Command::new(REGISTRY).arg("serve").arg(file).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let registry = Self { process: process.expect("`cargo xtask setup` fetches the registry"), port };
        eventually(|| std::net::TcpStream::connect(("127.0.0.1", port)), Result::is_ok).unwrap();
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[test]
fn images_come_from_a_local_and_a_remote_registry_given_a_pull_secret_or_the_nodes_login() {
    let (cluster, scratch) = (Cluster::reserve(), tempfile::tempdir().unwrap());
    let (folder, identity) = (scratch.path(), rcgen::generate_simple_self_signed([REMOTE_NAME.into()]).unwrap());
    for (name, text) in [
        ("users", format!("{USER}:{PASSWORD_BCRYPT}\n")),
        ("hosts", format!("127.0.0.1 localhost {REMOTE_NAME}\n")),
        ("tls.crt", identity.cert.pem()),
        ("tls.key", identity.signing_key.serialize_pem()),
    ] {
        std::fs::write(folder.join(name), text).unwrap();
    }
    let local = Registry::start(folder, json!({}));
    let remote = Registry::start(folder, json!({"certificate": folder.join("tls.crt"), "key": folder.join("tls.key")}));
    let hosts = [format!("localhost:{}", local.port), format!("{REMOTE_NAME}:{}", remote.port)];

    let mut up = Command::new("unshare");
    up.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]).arg(folder.join("hosts"));
    up.args([KEELSON, "up", "--name", &cluster.name, "--nodes", "1", "--registry-port", &local.port.to_string()]);
    success(up.env("SSL_CERT_FILE", folder.join("tls.crt")));
    let push = ["exec", "node-1", "--", "ctr", "-n", "k8s.io", "images", "push", "--plain-http", "--user"];
    let (login, pushed) = (format!("{USER}:{PASSWORD}"), format!("{}/idle:1", hosts[0]));
    cluster.succeeds(&[&push[..], &[&login, &pushed, "localhost/keelson/sandbox:1"]].concat());

    let logins: Value = hosts.iter().map(|host| (host, json!({"username": USER, "password": PASSWORD}))).collect();
    let secret = json!({
        "metadata": {"name": "login"},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": json!({"auths": logins}).to_string()},
    });
    cluster.create("/api/v1/namespaces/default/secrets", &secret);
    for host in hosts {
        for (secrets, of_node, outcome) in [
            (json!([]), json!({}), "401 Unauthorized"),
            (json!([{"name": "login"}]), json!({}), "\"running\""),
            (json!([]), json!({"auths": logins}), "\"running\""),
        ] {
            std::fs::write(cluster.folder().join("node-1/var-lib/kubelet/config.json"), of_node.to_string()).unwrap();
            let container = json!({"name": "idle", "image": format!("{host}/idle:1"), "imagePullPolicy": "Always"});
            let pod = json!({"metadata": {"generateName": "pull-"}, "spec": {"containers": [container], "imagePullSecrets": secrets}});
            let name = cluster.create("/api/v1/namespaces/default/pods", &pod)["metadata"]["name"].clone();
            let state = || {
                let pod = cluster.get(&format!("/api/v1/namespaces/default/pods/{}", name.as_str().unwrap()));
                pod["status"]["containerStatuses"][0]["state"].to_string()
            };
            assert_mentions(
                &eventually(state, |state| state.contains("running") || state.contains("ImagePull")),
                &[outcome],
            );
        }
    }
}
