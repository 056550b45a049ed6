//! Replacing the program under running pods and traffic disturbs neither.

use std::process::Command;

use super::faults::{Process, insist};
use super::load::Load;
use crate::fixture::{Cluster, KEELSON, success};

/// `KEELSON_UPGRADE_FROM` names an earlier release to start from. Without it, the program is replaced by a copy.
#[test]
fn replacing_the_program_disturbs_neither_pods_nor_traffic() {
    let (cluster, earlier) = (Cluster::reserve(), std::env::var("KEELSON_UPGRADE_FROM").unwrap_or(KEELSON.into()));
    success(Command::new(earlier).args(["--name", &cluster.name, "up", "--offline"]));
    cluster.load_busybox();
    let processes = Process::all(&cluster);
    let load = Load::prepare(&cluster);
    load.during(|| {
        // As a package manager does it: a new file takes the name, and running processes keep the old one.
        let install = r#"cp "$0" new && ln new alias && mv new keelson && mv alias loopback"#;
        success(Command::new("sh").args(["-c", install, KEELSON]).current_dir(cluster.folder().join("bin")));
        for process in processes.iter().filter(|process| process.component != "containerd") {
            process.kill(&cluster);
            process.start(&cluster);
            load.await_service();
        }
        insist(&cluster, &["proxy", "verify"]);
    });
    cluster.succeeds(&["status"]);
}
