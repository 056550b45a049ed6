//! Several servers on one etcd, and backups.

use std::{collections::HashSet, time::Duration};

use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    etcd::Etcd,
    harness::{CONFIG_MAPS, Client, Cluster, named, text, version},
};

const SERVICES: &str = "/api/v1/namespaces/default/services";

/// Three servers that start at the same moment.
fn servers(etcd: &Etcd, flags: &[&str]) -> (Vec<Cluster>, Vec<Client>) {
    let start = |number| {
        let own = [format!("--etcd-servers={}", etcd.url), format!("--advertise-address=192.0.2.{number}")];
        Cluster::start(&[flags, &own.each_ref().map(String::as_str)].concat())
    };
    (1..=3).map(start).unzip()
}

/// Sends the objects all at once, each to another server, and returns those that were accepted.
async fn race(admins: &[Client], path: &str, objects: impl Iterator<Item = Value>, refusal: &str) -> Vec<Value> {
    let answers = join_all(objects.zip(admins.iter().cycle()).map(|(object, admin)| admin.post(path, object))).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = answers.into_iter().partition(|answer| answer.code == 201);
    refused.iter().for_each(|answer| assert!(text(&answer.body["message"]).contains(refusal), "{}", answer.body));
    accepted.into_iter().map(|answer| answer.body).collect()
}

#[tokio::test]
async fn what_one_server_acknowledges_every_other_shows() {
    let etcd = Etcd::start();
    let (_servers, admins) = servers(&etcd, &[]);
    let created = admins[0].post(CONFIG_MAPS, named("c")).await.ok();
    let path = format!("{CONFIG_MAPS}/c");
    admins[2].get(&path).await.ok();
    let mut events = admins[2].watch(CONFIG_MAPS, &format!("resourceVersion={}", version(&created))).await;
    for round in 0..30 {
        let written = admins[round % 3].merge(&path, json!({"data": {"round": round.to_string()}})).await.ok();
        assert_eq!(admins[(round + 1) % 3].get(&path).await.ok(), written);
        assert_eq!(events.next().await.unwrap()["object"], written);
    }
    join_all((0..12).map(|key| admins[key % 3].merge(&path, json!({"data": {key.to_string(): ""}})))).await;
    assert_eq!(admins[0].get(&path).await.ok()["data"].as_object().unwrap().len(), 13, "no patch is lost");

    let endpoints = "/api/v1/namespaces/default/endpoints";
    let mut events = admins[1].watch(endpoints, "").await;
    let all = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2"}, {"ip": "192.0.2.3"}]);
    while events.next().await.unwrap()["object"]["subsets"][0]["addresses"] != all {}
}

#[tokio::test]
async fn racing_servers_hand_out_no_address_port_or_quota_twice() {
    let etcd = Etcd::start();
    let (_servers, admins) = servers(&etcd, &["--service-cluster-ip-range=10.0.0.0/28"]);
    join_all(admins.iter().map(|admin| admin.get("/readyz"))).await;
    let service = |name: String, spec: Value| json!({"metadata": {"name": name}, "spec": spec});
    let same_port = json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]});
    let rivals = (0..6).map(|number| service(format!("port-{number}"), same_port.clone()));
    assert_eq!(race(&admins, SERVICES, rivals, "already allocated").await.len(), 1);

    let crowd = (0..24).map(|number| service(format!("any-{number}"), json!({"ports": [{"port": 80}]})));
    let served = race(&admins, SERVICES, crowd, "range is full").await;
    let addresses: HashSet<_> = served.iter().map(|service| text(&service["spec"]["clusterIP"])).collect();
    assert_eq!((served.len(), addresses.len()), (12, 12));

    let quotas = "/api/v1/namespaces/default/resourcequotas";
    admins[0].post(quotas, json!({"metadata": {"name": "q"}, "spec": {"hard": {"configmaps": "5"}}})).await.ok();
    let counted = json!({"status": {"hard": {"configmaps": "5"}, "used": {"configmaps": "0"}}});
    admins[1].merge(&format!("{quotas}/q/status"), counted).await.ok();
    let maps = (0..12).map(|number| named(&format!("c{number}")));
    assert_eq!(race(&admins, CONFIG_MAPS, maps, "exceeded quota").await.len(), 5);
}

#[tokio::test]
async fn a_server_without_etcd_sends_its_clients_away_until_it_is_back() {
    let mut etcd = Etcd::start();
    let (_server, admin) = Cluster::start(&[&format!("--etcd-servers={}", etcd.url)]);
    let mut events = admin.watch(CONFIG_MAPS, "").await;
    etcd.kill();
    assert_eq!(events.next().await, None);
    let refusal = admin.get(CONFIG_MAPS).await;
    assert!(refusal.headers.contains_key("retry-after"));
    refusal.refused(503, "not in step with etcd");
    assert_eq!([admin.get("/readyz").await.code, admin.get("/livez").await.code], [503, 200]);
    etcd.resume();
    let ready = async {
        while admin.get("/readyz").await.code != 200 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), ready).await.unwrap();
    admin.post(CONFIG_MAPS, named("c")).await.ok();
}

#[tokio::test]
async fn the_right_to_every_path_is_not_the_right_to_a_backup() {
    let (cluster, admin) = Cluster::start(&[]);
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let role = json!({"metadata": {"name": "paths"}, "rules": [{"verbs": ["get"], "nonResourceURLs": ["*"]}]});
    admin.post(&format!("{rbac}/clusterroles"), role).await.ok();
    let binding = json!({
        "metadata": {"name": "paths"},
        "roleRef": {"kind": "ClusterRole", "name": "paths"},
        "subjects": [{"kind": "User", "name": "ann"}],
    });
    admin.post(&format!("{rbac}/clusterrolebindings"), binding).await.ok();
    cluster.bearer("ann").get(keelson_apiserver::backup::PATH).await.refused(403, r#"cannot list resource "*""#);
    assert_eq!(admin.get(keelson_apiserver::backup::PATH).await.headers["content-type"], "application/gzip");
}
