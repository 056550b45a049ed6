//! The iptables mode.
//!
//! In the nat table, a first packet descends a tree of chains to its frontend's chain, which picks a backend. A change
//! rewrites that one chain; a new or deleted frontend also rewrites the tree's chain above it.

mod rules;
mod saved;
mod script;
mod tree;

use std::io::{self, Write};
use std::process::{Command, Stdio};

use keelson_dataplane::{Change, Error, Family, FrontendKey, Frontends, KernelEntry, Mode, Presence, Result, Settings};

use self::rules::{Chains, Layout, TableRules};
use self::saved::Saved;
pub(crate) use self::script::Script;
use self::tree::Tree;
use crate::dataplane::Ruleset;
use crate::generation::{Seal, count_own_transaction};
use crate::netlink::Socket;

const NAT: &str = "nat";
const FILTER: &str = "filter";

/// Our rules in the nat and filter tables of one family.
pub struct Tables {
    family: Family,
    installed: Frontends,
    tree: Tree,
    /// The table, chain and text of rules that are gone if somebody flushed.
    witnesses: Vec<(&'static str, &'static str, String)>,
    /// While it holds, no process need be started to look for the witnesses.
    seal: Seal,
    on_nf_tables: bool,
    socket: Socket,
}

impl Tables {
    fn program(&self, suffix: &str) -> String {
        format!("{}{suffix}", if self.family == Family::V4 { "iptables" } else { "ip6tables" })
    }

    fn run(&self, suffix: &str, arguments: &[&str], input: &str) -> Result<String> {
        let program = self.program(suffix);
        output(&program, arguments, input).map_err(|error| Error::failed(format!("run {program}"), error))
    }

    fn save(&self, table: &str) -> Result<Saved> {
        Ok(Saved::parse(&self.run("-save", &["-t", table], "")?))
    }

    fn restore(&mut self, table: &str, script: &Script) -> Result<()> {
        let Some(text) = script.text(table) else { return Ok(()) };
        self.run("-restore", &["--noflush", "--wait=5"], &text)?;
        if self.on_nf_tables {
            count_own_transaction();
        }
        Ok(())
    }

    fn converge(&mut self, table: &str, wanted: &TableRules) -> Result<()> {
        self.restore(table, &Script::between(&self.save(table)?, wanted))
    }

    fn command(&self) -> ::iptables::IPTables {
        let cmd = if self.family == Family::V4 { "iptables" } else { "ip6tables" };
        ::iptables::IPTables { cmd, has_check: true, has_wait: true, is_numeric: true }
    }

    fn replant(&mut self, script: &mut Script) {
        let tree = tree::build(self.installed.keys().copied());
        self.tree.keys().filter(|branch| !tree.contains_key(branch)).for_each(|branch| script.delete(&branch.chain()));
        for (branch, children) in tree.iter().filter(|(branch, children)| self.tree.get(branch) != Some(children)) {
            script.write(&branch.chain(), &branch.rules(children));
        }
        self.tree = tree;
    }
}

pub(crate) fn output(program: &str, arguments: &[&str], input: &str) -> io::Result<String> {
    let mut command = Command::new(program);
    let mut child =
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let stdin = child.stdin.take();
    // From a thread, since the child may fill its own pipes before it has read everything. If it stops reading, its
    // exit status tells why.
    let output = std::thread::scope(|scope| {
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    })?;
    if !output.status.success() {
        let message = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(message.lines().take(3).collect::<Vec<_>>().join(" ")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Ruleset for Tables {
    const MODE: Mode = Mode::Iptables;
    type Options = ();

    fn new(family: Family, (): ()) -> Self {
        Self {
            family,
            installed: Frontends::new(),
            tree: Tree::new(),
            witnesses: Vec::new(),
            seal: Seal::default(),
            on_nf_tables: false,
            socket: Socket::netfilter(),
        }
    }

    fn probe(&mut self) -> Result<()> {
        self.run("", &["--wait", "-t", NAT, "-S", "OUTPUT"], "").map(drop)
    }

    fn presence(&mut self) -> Result<Presence> {
        let exists = |chain| self.command().chain_exists(NAT, chain).unwrap_or(false);
        let markers = [(rules::SERVICES, Presence::Active), (rules::DRAINING, Presence::Draining)];
        Ok(markers.into_iter().find(|(chain, _)| exists(chain)).map_or(Presence::Absent, |(_, presence)| presence))
    }

    fn sync(&mut self, settings: &Settings, frontends: Frontends) -> Result<()> {
        self.on_nf_tables = self.run("", &["--version"], "")?.contains("nf_tables");
        self.seal.holds(&mut self.socket);
        let saved = self.save(NAT)?;
        crate::check_format(saved.chains.keys(), rules::FORMAT_PREFIX)?;

        let layout = Layout::new(self.family, settings);
        let (mut nat, filter) = (layout.nat(), layout.filter());
        self.tree = tree::build(frontends.keys().copied());
        nat.chains.extend(self.tree.iter().map(|(branch, children)| (branch.chain(), branch.rules(children))));
        nat.chains.extend(frontends.iter().flat_map(|(key, frontend)| layout.frontend(key, frontend)));
        self.installed = frontends;
        let [first_of_root, _] = rules::pass_open_connections();
        self.witnesses = vec![(NAT, rules::SERVICES, first_of_root)];
        for (table, wanted) in [(NAT, &nat), (FILTER, &filter)] {
            self.witnesses.extend(wanted.hooks.iter().map(|(chain, rule)| (table, *chain, rule.clone())));
        }

        // The filter table first, so that nothing marked for it gets past.
        self.converge(FILTER, &filter)?;
        self.restore(NAT, &Script::between(&saved, &nat))
    }

    fn apply(&mut self, settings: &Settings, changes: &[&Change]) -> Result<()> {
        let layout = Layout::new(self.family, settings);
        let (mut script, mut keys_changed) = (Script::default(), false);
        for Change { key, frontend } in changes {
            let old = match frontend {
                Some(frontend) => self.installed.insert(*key, frontend.clone()),
                None => self.installed.remove(key),
            };
            keys_changed |= old.is_some() != frontend.is_some();
            let [old, new] =
                [&old, frontend].map(|at| at.as_ref().map_or_else(Chains::new, |f| layout.frontend(key, f)));
            script.replace(&old, &new);
        }
        if keys_changed {
            self.replant(&mut script);
        }
        self.restore(NAT, &script)
    }

    fn is_intact(&mut self) -> Result<bool> {
        if self.on_nf_tables && self.seal.holds(&mut self.socket) {
            return Ok(true);
        }
        let renewed = std::mem::take(&mut self.seal);
        for (table, chain, rule) in &self.witnesses {
            let exists = self.command().exists(table, chain, rule);
            if !exists.map_err(|error| Error::failed(format!("run {}", self.program("")), error.to_string()))? {
                return Ok(false);
            }
        }
        self.seal = renewed;
        Ok(true)
    }

    fn is_all_in_nf_tables(&self) -> bool {
        self.on_nf_tables
    }

    fn read(&mut self) -> Result<Frontends> {
        Ok(self.save(NAT)?.frontends())
    }

    fn entries(&mut self, key: &FrontendKey) -> Result<Vec<KernelEntry>> {
        Ok(self.save(NAT)?.entries(key))
    }

    fn drain(&mut self) -> Result<()> {
        self.converge(NAT, &rules::draining())?;
        self.converge(FILTER, &TableRules::default())
    }

    fn cleanup(&mut self) -> Result<()> {
        if self.probe().is_err() {
            return Ok(());
        }
        [NAT, FILTER].into_iter().try_for_each(|table| self.converge(table, &TableRules::default()))
    }
}
