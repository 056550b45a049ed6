//! What every store must do.

use futures::future::{join_all, try_join_all};

use super::*;
use crate::backup;

macro_rules! on_both_stores {
    ($($test:ident,)*) => {
        mod on_redb {
            $(#[tokio::test] async fn $test() { super::$test(super::Place::file()).await })*
        }
        mod on_etcd {
            $(#[tokio::test] async fn $test() { super::$test(super::Place::etcd()).await })*
        }
    };
}

on_both_stores! {
    revisions_never_go_back_across_a_restart,
    of_racing_writers_exactly_one_wins,
    a_watcher_sees_each_change_once_and_in_order,
    a_key_is_rotated_by_restarting_and_a_wrong_one_changes_nothing,
    a_key_is_rotated_while_the_store_is_open,
    a_backup_restores_to_either_store,
}

async fn revisions_never_go_back_across_a_restart(place: Place) {
    let store = place.open().await;
    let kept = create(&store, "kept").await.unwrap();
    let last = delete(&store, &create(&store, "gone").await.unwrap()).await.unwrap();
    drop(store);

    let store = place.open().await;
    assert_eq!(store.get("secrets", "ns", "kept").unwrap().json, kept.json);
    assert_eq!(names(&store), ["kept"]);
    assert_eq!(store.follow("secrets", kept.revision).poll().unwrap_err(), Compacted { oldest: last.revision });
    assert_eq!(create(&store, "new").await.unwrap().revision, last.revision + 1);
}

async fn of_racing_writers_exactly_one_wins(place: Place) {
    let store = place.open().await;
    let created: Vec<_> = join_all((0..20).map(|_| create(&store, "a"))).await.into_iter().flatten().collect();
    let [first] = created.as_slice() else { panic!("{created:?}") };
    assert_eq!(join_all((0..20).map(|_| update(&store, first, "b"))).await.iter().flatten().count(), 1);
    assert_eq!(delete(&store, first).await.unwrap_err(), WriteError::Conflict);
}

async fn a_watcher_sees_each_change_once_and_in_order(place: Place) {
    let store = place.open().await;
    let mut cursor = store.follow("secrets", store.revision());
    let created = create(&store, "a").await.unwrap();
    let updated = update(&store, &created, "second").await.unwrap();
    let deleted = delete(&store, &updated).await.unwrap();
    let seen = cursor.poll().unwrap();
    let seen: Vec<_> =
        seen.iter().map(|change| (&change.object.json, change.previous.is_some(), change.deleted)).collect();
    assert_eq!(seen, [(&created.json, false, false), (&updated.json, true, false), (&deleted.json, true, true)]);
    assert_eq!(store.snapshot_at("secrets", created.revision).unwrap().get(&created.key).unwrap().json, created.json);
}

async fn a_key_is_rotated_by_restarting_and_a_wrong_one_changes_nothing(place: Place) {
    create(&place.open().await, "old").await.unwrap();
    assert!(place.raw().await.contains("sesame"));
    assert!(place.open_with(&[("one", 1)]).await.err().unwrap().contains("add `identity: {}`"));
    create(&place.open_with(&[("one", 1), ("identity", 0)]).await.unwrap(), "new").await.unwrap();
    let before = place.raw().await;
    assert!(before.contains("k8s:enc:aesgcm:v1:one:") && !before.contains("sesame"));

    for (providers, expected) in [
        (&[("one", 9)][..], r#"secrets "ns/new" cannot be decrypted: the key "one""#),
        (&[("two", 2)], r#"is encrypted with the key "one""#),
        (&[], r#"is encrypted with the key "one""#),
    ] {
        let error = place.open_with(providers).await.err().unwrap();
        assert!(error.contains(expected), "{error}");
        assert!(place.raw().await == before);
    }

    place.open_with(&[("two", 2), ("one", 1)]).await.unwrap();
    assert_eq!(names(&place.open_with(&[("two", 2)]).await.unwrap()), ["new", "old"]);
    place.open_with(&[("identity", 0), ("two", 2)]).await.unwrap();
    assert_eq!(place.open().await.get("secrets", "ns", "old").unwrap().value()["text"], "sesame");
}

async fn a_key_is_rotated_while_the_store_is_open(place: Place) {
    let store = place.open().await;
    let change = async |providers: &[(&str, u8)]| {
        let changed = crate::reload::change_keys(&store, configuration(providers).into()).await;
        changed.map_err(|error| error.to_string())
    };
    create(&store, "old").await.unwrap();
    assert!(change(&[("one", 1)]).await.unwrap_err().contains("add `identity: {}`"));
    change(&[("one", 1), ("identity", 0)]).await.unwrap();
    let before = place.raw().await;
    assert!(before.contains("k8s:enc:aesgcm:v1:one:") && !before.contains("sesame"));

    for providers in [&[("one", 9)], &[("two", 2)], &[("identity", 0)]] {
        assert!(change(providers).await.unwrap_err().contains(r#"secrets are encrypted with the key "one""#));
        assert!(place.raw().await == before);
    }

    let (changed, created) = tokio::join!(change(&[("two", 2), ("one", 1)]), create(&store, "during"));
    assert!(changed.is_ok() && created.is_ok());
    change(&[("two", 2)]).await.unwrap();
    create(&store, "new").await.unwrap();
    drop(store);
    assert_eq!(names(&place.open_with(&[("two", 2)]).await.unwrap()), ["during", "new", "old"]);
}

async fn a_backup_restores_to_either_store(place: Place) {
    let keys = [("one", 1)];
    let source = place.open_with(&keys).await.unwrap();
    // More than etcd takes in one transaction, or gives in one page.
    let many: Vec<_> = (0..600).map(|number| number.to_string()).collect();
    let objects = try_join_all(many.iter().map(|name| create(&source, name))).await.unwrap();
    let file = backup::write(&source.contents(), &source.encryption()).unwrap();
    let later = create(&source, "later").await.unwrap();

    for target in [Place::file(), Place::etcd()] {
        let restore = async |keys, replace| {
            let restored = backup::restore(file.as_slice(), &target.options(keys), replace).await;
            restored.map(|header| header.objects).map_err(|error| format!("{error:#}"))
        };
        create(&target.open().await, "former").await.unwrap();
        assert!(restore(&keys, false).await.unwrap_err().contains("--replace"));
        assert!(restore(&[], true).await.unwrap_err().contains(r#"encrypted with the key "one""#));
        assert_eq!(names(&target.open().await), ["former"]);
        assert_eq!(restore(&keys, true).await, Ok(many.len()));

        let store = target.open_with(&keys).await.unwrap();
        assert_eq!(names(&store).len(), many.len());
        for object in &objects {
            assert_eq!(store.get("secrets", "ns", object.key.name()).unwrap().json, object.json);
        }
        assert!(store.follow("secrets", later.revision).poll().is_err(), "a watcher from before must list again");
        assert!(update(&store, &objects[0], "new").await.unwrap().revision > later.revision);
        assert_eq!(update(&store, &objects[0], "stale").await.unwrap_err(), WriteError::Conflict);
        delete(&store, &objects[1]).await.unwrap();
    }
}
