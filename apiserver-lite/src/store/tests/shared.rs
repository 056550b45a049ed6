//! What only a store in etcd can meet: other servers, other programs, and outages.

use etcd_client::DeleteOptions;

use super::*;

#[tokio::test]
async fn a_fence_stops_a_claim_that_another_server_has_made_since() {
    let place = Place::etcd();
    let (one, two) = (place.open().await, place.open().await);
    let claim = async |store: &Store, name: &str, since, claims: Vec<u64>| {
        let mutation = Mutation::Create(body(""));
        store.write_behind(&Fence { since, claims }, "secrets", Key::new("ns", name), mutation).await.is_ok()
    };
    let start = one.revision();
    assert!(claim(&one, "first", start, vec![7, 8]).await);
    assert!(!claim(&two, "same", start, vec![8]).await);
    assert!(!claim(&two, "many", start, (0..500).collect()).await);
    assert!(claim(&two, "other", start, vec![9]).await);
    let before_many = two.revision();
    assert!(claim(&two, "many", before_many, (100..600).collect()).await);
    assert!(!claim(&one, "among", before_many, vec![300]).await);
}

#[tokio::test]
async fn writes_and_watchers_outlast_a_restart_of_etcd() {
    let mut place = Place::etcd();
    let (writer, reader) = (place.open().await, place.open().await);
    let mut cursor = reader.follow("secrets", reader.revision());
    let writing = async {
        for number in 0..40 {
            create(&writer, &number.to_string()).await.unwrap();
        }
    };
    let watching = async {
        let mut seen = Vec::new();
        while seen.len() < 40 {
            let before = seen.len();
            seen.extend(cursor.next().await.unwrap().iter().map(|change| change.object.key.name().to_owned()));
            if before < 10 && seen.len() >= 10 {
                place.etcd.as_mut().unwrap().kill();
                place.etcd.as_mut().unwrap().resume();
            }
        }
        seen
    };
    let ((), seen) = tokio::join!(writing, watching);
    assert_eq!(seen, (0..40).map(|number| number.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn deletions_made_with_etcdctl_are_followed() {
    let place = Place::etcd();
    let store = place.open().await;
    for name in ["a", "b1", "b2", "c"] {
        create(&store, name).await.unwrap();
    }
    let (mut cursor, mut etcd) = (store.follow("secrets", store.revision()), place.etcd_client().await);
    etcd.delete("/registry/secrets/ns/a", None).await.unwrap();
    assert!(cursor.next().await.unwrap()[0].deleted);
    etcd.delete("/registry/secrets/ns/b", Some(DeleteOptions::new().with_prefix())).await.unwrap();
    assert!(cursor.next().await.is_err());
    assert_eq!(names(&store), ["c"]);
}

#[tokio::test]
async fn a_later_format_and_foreign_keys_are_refused_and_left_untouched() {
    let place = Place::etcd();
    let (store, mut etcd) = (place.open().await, place.etcd_client().await);
    let backup = crate::backup::write(&store.contents(), &store.encryption()).unwrap();
    etcd.put("/registry/@format", r#"{"format": 7}"#, None).await.unwrap();
    let before = place.raw().await;
    assert!(place.open_with(&[]).await.err().unwrap().contains("is in store format 7"));
    assert_eq!(place.raw().await, before);

    etcd.delete("/", Some(DeleteOptions::new().with_prefix())).await.unwrap();
    etcd.put("/registry/pods/default/upstream", "k8s", None).await.unwrap();
    let before = place.raw().await;
    assert!(place.open_with(&[]).await.err().unwrap().contains("holds keys but no Keelson store"));
    let restored = crate::backup::restore(backup.as_slice(), &place.options(&[]), true).await;
    assert!(restored.unwrap_err().to_string().contains("another program's keys"));
    assert!(store.catch_up().await.is_err());
    assert!(create(&store, "late").await.unwrap_err().to_string().contains("restart this API server"));
    assert_eq!(place.raw().await, before);
}
