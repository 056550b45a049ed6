//! The input of one `iptables-restore --noflush`.

use super::rules::{Chains, TableRules};
use super::saved::Saved;

/// Changes to one table, which take effect together.
#[derive(Default)]
pub(crate) struct Script {
    /// Declaring a chain creates or empties it.
    declarations: String,
    rules: String,
    deletions: String,
}

fn line(text: &mut String, words: &[&str]) {
    text.extend(words.iter().copied().chain(["\n"]));
}

impl Script {
    /// Turns what the kernel has of ours into what we want, and leaves alone what is already right.
    pub(super) fn between(saved: &Saved, wanted: &TableRules) -> Self {
        let mut script = Self::default();
        script.replace(&saved.chains, &wanted.chains);
        let is_present =
            |(chain, rule): &(&str, String)| saved.hooks.iter().any(|old| old.0 == *chain && old.1 == *rule);
        // Our hooks depend on their order, so they are put back all together.
        if saved.hooks.len() != wanted.hooks.len() || !wanted.hooks.iter().all(is_present) {
            saved.hooks.iter().for_each(|(chain, rule)| script.delete_rule(chain, rule));
            wanted.hooks.iter().for_each(|(chain, rule)| line(&mut script.rules, &["-I ", chain, " ", rule]));
        }
        script
    }

    pub(super) fn replace(&mut self, old: &Chains, new: &Chains) {
        old.keys().filter(|chain| !new.contains_key(*chain)).for_each(|chain| self.delete(chain));
        let changed = new.iter().filter(|(chain, rules)| old.get(*chain) != Some(rules));
        changed.for_each(|(chain, rules)| self.write(chain, rules));
    }

    pub(super) fn write(&mut self, chain: &str, rules: &[String]) {
        line(&mut self.declarations, &[":", chain, " - [0:0]"]);
        rules.iter().for_each(|rule| line(&mut self.rules, &["-A ", chain, " ", rule]));
    }

    pub(crate) fn delete_rule(&mut self, chain: &str, rule: &str) {
        line(&mut self.rules, &["-D ", chain, " ", rule]);
    }

    pub(crate) fn delete(&mut self, chain: &str) {
        self.write(chain, &[]);
        line(&mut self.deletions, &["-X ", chain]);
    }

    /// `None` if there is nothing to do.
    pub(crate) fn text(&self, table: &str) -> Option<String> {
        let Self { declarations, rules, deletions } = self;
        (declarations.len() + rules.len() > 0).then(|| format!("*{table}\n{declarations}{rules}{deletions}COMMIT\n"))
    }
}
