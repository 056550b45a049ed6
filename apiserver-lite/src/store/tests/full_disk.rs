//! A store on a real file system that has no room left.

use std::{fs::File, io};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

use super::*;

/// On a thread with mounts of its own, which end with it.
#[test]
fn a_full_disk_refuses_writes_keeps_reads_and_recovers_by_itself() {
    let place = Place::file();
    let on_a_small_disk = || {
        unshare(CloneFlags::CLONE_NEWNS).expect("this needs root; `cargo xtask test` runs it with sudo");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_PRIVATE | MsFlags::MS_REC, None::<&str>).unwrap();
        mount(Some("tmpfs"), place.folder.path(), Some("tmpfs"), MsFlags::empty(), Some("size=8m")).unwrap();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(fill_and_free(&place));
    };
    std::thread::scope(|scope| scope.spawn(on_a_small_disk).join().unwrap());
}

async fn fill_and_free(place: &Place) {
    let (ballast, mut acknowledged) = (place.folder.path().join("ballast"), Vec::new());
    let mut store = place.open().await;
    for round in 0..4 {
        io::copy(&mut io::repeat(1), &mut File::create(&ballast).unwrap()).unwrap_err();
        // Writes go on while they fit in the file's own free pages.
        let mut refusals = 0;
        while refusals < 3 {
            let name = format!("{:04}", acknowledged.len());
            let large = Mutation::Create(body(&"x".repeat(60_000)));
            match store.write("secrets", Key::new("ns", &name), large).await {
                Ok(_) => acknowledged.push(name),
                Err(error) => {
                    let message = error.to_string();
                    assert!(message.contains("store.redb") && message.contains("No space left"), "{message}");
                    refusals += 1;
                }
            }
        }
        if round % 2 == 1 {
            drop(store);
            store = place.open().await;
        }
        assert_eq!(names(&store), acknowledged);
        // Removing it would free nothing while a process that another test is starting still has its descriptor.
        File::create(&ballast).unwrap();
        acknowledged.push(create(&store, &format!("{:04}", acknowledged.len())).await.unwrap().key.name().into());
    }
    drop(store);
    assert_eq!(names(&place.open().await), acknowledged);
}
