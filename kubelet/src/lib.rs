//! The kubelet: turns pod specs into containers, and reports on them.
//!
//! Pods come from the API and from a folder of manifests (`sources`). `dispatch` puts each through `admission` and
//! gives it a task of its own, to which it routes spec changes and the runtime's events. That task, in `pod`, asks
//! a pure planner what should be happening, carries it out through `runtime_config`, `images` and `probe`, and
//! reports the pod's status. `node` keeps the Node object and its lease, `config` follows the configuration's files,
//! and `shutdown` stops the pods before the machine. Volumes, plugins, cgroups and the HTTPS server are crates of their own,
//! wired together in `kubelet`.

mod admission;
mod backoff;
mod certificates;
mod config;
mod dispatch;
mod document;
mod duration;
mod file_watch;
mod format;
mod hollow;
mod images;
mod kubelet;
mod node;
mod orphans;
mod plugins;
mod pod;
mod probe;
mod registry;
mod resize;
mod runtime_config;
mod shutdown;
mod sources;
mod trace;

pub use config::Options;
pub use hollow::{HollowOptions, SIMULATED_LABEL, hollow};
pub use kubelet::run;
pub use trace::{TraceOptions, trace};
