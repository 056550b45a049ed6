//! The engine, over dataplanes that only remember.

use keelson_dataplane::{Dataplane, Error, Frontends, KernelEntry, Presence, Result};
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::*;
use crate::config::Flags;

#[derive(Default)]
struct Held {
    presence: Option<Presence>,
    table: Frontends,
    capacity: Option<usize>,
    failing: bool,
    flows: usize,
    forgotten: Vec<Change>,
    avoidances: usize,
    looks_at_sockets: usize,
}

struct Fake(Mode, Arc<Mutex<Held>>);

impl Dataplane for Fake {
    fn mode(&self) -> Mode {
        self.0
    }

    fn probe(&mut self) -> Result<()> {
        Ok(())
    }

    fn presence(&mut self) -> Result<Presence> {
        Ok(self.1.lock().presence.unwrap_or(Presence::Absent))
    }

    fn sync(&mut self, _: &Settings, frontends: &Frontends) -> Result<Vec<Rejected>> {
        self.1.lock().presence = Some(Presence::Active);
        let changes = diff(&self.read()?, frontends);
        self.apply(&changes)
    }

    fn apply(&mut self, changes: &[Change]) -> Result<Vec<Rejected>> {
        let (mut held, mut rejected) = (self.1.lock(), Vec::new());
        for Change { key, frontend } in changes.iter().cloned() {
            match frontend {
                _ if held.failing => return Err(Error::failed("write", "broken")),
                None => _ = held.table.remove(&key),
                Some(_) if held.capacity == Some(held.table.len()) => {
                    rejected.push(Rejected { key, reason: "full".into() })
                }
                Some(frontend) => _ = held.table.insert(key, frontend),
            }
        }
        Ok(rejected)
    }

    fn forget_stale_flows(&mut self, changes: &[Change]) -> Result<()> {
        self.1.lock().forgotten.extend_from_slice(changes);
        Ok(())
    }

    fn is_intact(&mut self) -> Result<bool> {
        Ok(self.presence()? == Presence::Active)
    }

    fn read(&mut self) -> Result<Frontends> {
        Ok(self.1.lock().table.clone())
    }

    fn entries(&mut self, _: &FrontendKey) -> Result<Vec<KernelEntry>> {
        Ok(Vec::new())
    }

    fn drain(&mut self) -> Result<()> {
        let mut held = self.1.lock();
        (held.presence, held.table) = (Some(Presence::Draining), Frontends::new());
        Ok(())
    }

    fn open_flows(&mut self) -> Result<usize> {
        Ok(self.1.lock().flows)
    }

    fn avoid_foreign_flows(&mut self) -> Result<()> {
        self.1.lock().avoidances += 1;
        Ok(())
    }

    fn avoid_open_sockets(&mut self, _: &Frontends) -> Result<()> {
        self.1.lock().looks_at_sockets += 1;
        Ok(())
    }

    fn cleanup(&mut self) -> Result<()> {
        self.1.lock().presence = None;
        Ok(())
    }
}

/// A proxy in eBPF mode, on a node that lacks IPVS.
struct Rig {
    kernel: BTreeMap<Mode, Arc<Mutex<Held>>>,
    engine: Engine,
    outputs: UnboundedReceiver<Output>,
}

fn services(count: u8) -> Input {
    let service = |n| {
        let spec = json!({"clusterIP": format!("10.96.0.{n}"), "ports": [{"port": 53, "protocol": "UDP"}]});
        let service = serde_json::from_value(json!({"metadata": {"name": format!("s{n}")}, "spec": spec})).unwrap();
        let parsed = Service::parse(&service).unwrap().unwrap();
        (Name::of(&service.metadata), parsed)
    };
    Input::Services(Update::All((1..=count).map(service).collect()))
}

fn wanting(mode: Option<&str>) -> Input {
    Input::Node { facts: NodeFacts::default(), wanted_mode: mode.map(Into::into) }
}

impl Rig {
    fn over(kernel: BTreeMap<Mode, Arc<Mutex<Held>>>) -> Self {
        let mut config = Config::resolve(Flags::default()).unwrap();
        config.conntrack = crate::tuning::Conntrack::default();
        let fakes = kernel.iter().map(|(mode, held)| Box::new(Fake(*mode, held.clone())) as _).collect();
        let (sender, outputs) = unbounded_channel();
        let engine = Engine::new(config, Dataplanes::new(fakes, Mode::Ebpf), Arc::new(Health::new(TICK)), sender);
        Self { kernel, engine, outputs }
    }

    fn serving(count: u8) -> Self {
        let mut rig =
            Self::over([Mode::Ebpf, Mode::Iptables, Mode::Nftables].map(|mode| (mode, Arc::default())).into());
        rig.list(count, None);
        rig
    }

    fn list(&mut self, count: u8, wanted: Option<&str>) {
        let (slices, pods) = (Update::All(BTreeMap::new()), Update::All(BTreeMap::new()));
        [services(count), wanting(wanted), Input::Pods(pods), Input::Slices(slices)]
            .into_iter()
            .for_each(|one| self.give(one));
    }

    fn give(&mut self, input: Input) {
        self.engine.take(input);
        self.engine.act().unwrap();
    }

    fn held(&self, mode: Mode) -> MutexGuard<'_, Held> {
        self.kernel[&mode].lock()
    }

    /// The events and statuses since the last call.
    fn told(&mut self) -> Vec<String> {
        let word = |output| match output {
            Output::Event { reason, .. } => Some(reason.to_owned()),
            Output::Report(Report::Status { mode, draining }) => Some(format!("{mode} {draining:?}")),
            _ => None,
        };
        std::iter::from_fn(|| self.outputs.try_recv().ok()).filter_map(word).collect()
    }
}

#[test]
fn a_restart_removes_nothing_until_all_is_listed() {
    let mut rig = Rig::over(Rig::serving(3).kernel);
    rig.held(Mode::Ebpf).forgotten.clear();
    [services(2), wanting(None), Input::Pods(Update::All(BTreeMap::new()))].into_iter().for_each(|one| rig.give(one));
    rig.engine.tick(true).unwrap();
    assert_eq!((rig.told().len(), rig.held(Mode::Ebpf).table.len()), (0, 3));
    rig.give(Input::Slices(Update::All(BTreeMap::new())));
    assert_eq!(rig.told(), ["ebpf []"]);
    let held = rig.held(Mode::Ebpf);
    assert_eq!((held.table.len(), held.forgotten.iter().filter(|change| change.frontend.is_none()).count()), (2, 1));
}

#[test]
fn a_rejected_frontend_is_reported_once_and_installed_when_there_is_room() {
    let mut rig = Rig::serving(1);
    rig.held(Mode::Ebpf).capacity = Some(2);
    rig.give(services(3));
    rig.engine.tick(true).unwrap();
    assert_eq!(rig.told(), ["ebpf []", "NotProxied"]);
    assert_eq!(rig.engine.verify().unwrap().difference_count, 1);
    rig.held(Mode::Ebpf).capacity = None;
    rig.engine.tick(false).unwrap();
    assert!(rig.engine.verify().unwrap().agrees());
}

#[test]
fn a_failed_batch_keeps_the_last_good_state_and_is_retried() {
    let mut rig = Rig::serving(1);
    rig.held(Mode::Ebpf).failing = true;
    rig.give(services(2));
    rig.give(services(3));
    assert_eq!(rig.told(), ["ebpf []", "SyncFailed"]);
    assert_eq!(rig.held(Mode::Ebpf).table.len(), 1);
    rig.held(Mode::Ebpf).failing = false;
    rig.engine.tick(false).unwrap();
    assert_eq!(rig.held(Mode::Ebpf).table.len(), 3);
}

#[test]
fn a_flush_is_repaired_at_the_next_tick_and_a_lost_entry_at_the_next_audit() {
    let mut rig = Rig::serving(2);
    *rig.held(Mode::Ebpf) = Held::default();
    rig.engine.tick(false).unwrap();
    assert!(rig.engine.verify().unwrap().agrees());
    rig.held(Mode::Ebpf).table.pop_first();
    assert!(!rig.engine.verify().unwrap().agrees());
    rig.engine.tick(true).unwrap();
    assert!(rig.engine.verify().unwrap().agrees());
}

#[test]
fn the_old_mode_drains_through_a_restart_and_goes_with_its_last_flow() {
    let mut rig = Rig::serving(2);
    rig.held(Mode::Ebpf).flows = 1;
    rig.give(wanting(Some("nftables")));
    assert_eq!(rig.told(), ["ebpf []", "SwitchedMode", "nftables [Ebpf]"]);

    let mut rig = Rig::over(rig.kernel);
    rig.held(Mode::Ebpf).forgotten.clear();
    rig.list(1, Some("nftables"));
    assert_eq!(rig.told(), ["nftables [Ebpf]"]);
    assert!(
        rig.held(Mode::Ebpf).forgotten.iter().any(|change| change.frontend.is_none()),
        "its UDP flows follow changes"
    );
    rig.held(Mode::Ebpf).flows = 0;
    rig.engine.tick(false).unwrap();
    assert_eq!(rig.told(), ["nftables []"]);
    assert_eq!(rig.held(Mode::Ebpf).presence, None);
}

#[test]
fn the_modes_avoid_each_others_flows_for_as_long_as_one_drains() {
    let mut rig = Rig::serving(1);
    let avoidances = |rig: &Rig| [Mode::Ebpf, Mode::Nftables, Mode::Iptables].map(|mode| rig.held(mode).avoidances);
    rig.held(Mode::Ebpf).flows = 1;
    rig.give(wanting(Some("nftables")));
    assert_eq!(avoidances(&rig), [1, 1, 0]);
    for flows in [1, 0, 0] {
        rig.held(Mode::Ebpf).flows = flows;
        rig.engine.tick(false).unwrap();
        assert_eq!(avoidances(&rig), [2, 2, 0]);
    }
}

#[test]
fn open_sockets_are_looked_for_only_when_ebpf_mode_is_left() {
    let mut rig = Rig::serving(1);
    let looks = |rig: &Rig| [Mode::Ebpf, Mode::Nftables, Mode::Iptables].map(|mode| rig.held(mode).looks_at_sockets);
    ["nftables", "iptables", "ebpf"].into_iter().for_each(|mode| rig.give(wanting(Some(mode))));
    assert_eq!(looks(&rig), [0, 1, 0]);

    let mut rig = Rig::over(rig.kernel);
    rig.list(1, Some("iptables"));
    assert_eq!(looks(&rig), [0, 1, 1], "by a restart in another mode");
}

#[test]
fn a_failed_switch_leaves_the_old_mode_in_charge() {
    for (wanted, cause) in
        [("ipvs", "ipvs mode is not available"), ("iptables", "full"), ("userspace", "not a proxy mode")]
    {
        let mut rig = Rig::serving(2);
        rig.held(Mode::Iptables).capacity = Some(1);
        rig.give(wanting(Some(wanted)));
        assert_eq!(rig.told(), ["ebpf []", "SwitchFailed"]);
        let found = rig.engine.verify().unwrap();
        assert!(found.agrees() && found.switch_failure.unwrap().contains(cause), "{wanted}");
        assert_eq!(rig.held(Mode::Iptables).presence, None);
    }
}

#[test]
fn a_recorded_mode_that_the_node_lacks_gives_way_to_the_flag() {
    let mut rig = Rig::over(Rig::serving(1).kernel);
    rig.list(1, Some("ipvs"));
    assert_eq!(rig.told(), ["SwitchFailed", "ebpf []"]);
}
