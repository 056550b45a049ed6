//! What the engine tells those who ask. The kernel's side of every answer is read afresh.

use std::net::IpAddr;

use anyhow::Result;
use keelson_dataplane::{Change, FrontendKey, diff};
use serde_json::{Value, to_value};

use super::Engine;
use crate::query::{Difference, Draining, Explanation, LONGEST_ANSWER, LONGEST_LIST, Query, Verification};

impl Engine {
    pub(super) fn answer(&mut self, query: &Query) -> Result<Value> {
        Ok(match query {
            Query::Probe(mode) => self.dataplanes.get(*mode)?.probe().map(|()| Value::Null)?,
            Query::Verify => to_value(self.verify()?)?,
            Query::Explain { frontend, source, behind } => {
                let arriving = behind.filter(|_| self.config.model.masquerade_egress).or(*source);
                to_value(self.explain(*frontend, arriving)?)?
            }
        })
    }

    pub(super) fn verify(&mut self) -> Result<Verification> {
        let active = self.dataplanes.active()?;
        let (intact, mut kernel) = (self.settings.is_some() && active.is_intact()?, active.read()?);
        let changes = diff(&kernel, self.model.table());
        let difference_count = changes.len();
        let difference = |Change { key, frontend }| Difference {
            frontend: key,
            owner: self.model.owner(&key).map(ToString::to_string),
            api: frontend,
            kernel: kernel.remove(&key),
        };
        let mut room = LONGEST_ANSWER / 2;
        let fits = |difference: &Difference| {
            room = room.saturating_sub(serde_json::to_vec(difference).map_or(0, |bytes| bytes.len()));
            room > 0
        };
        Ok(Verification {
            node: self.config.node_name.clone(),
            mode: self.dataplanes.mode(),
            draining: self.dataplanes.draining().iter().map(|(&mode, &flows)| Draining { mode, flows }).collect(),
            switch_failure: self.switch_failure.clone(),
            intact,
            frontends: self.model.table().len(),
            difference_count,
            differences: changes.into_iter().map(difference).take_while(fits).collect(),
        })
    }

    fn explain(&mut self, key: FrontendKey, source: Option<IpAddr>) -> Result<Explanation> {
        fn shorten<T>(list: &mut Vec<T>) -> bool {
            list.drain(list.len().min(LONGEST_LIST)..).len() > 0
        }
        let active = self.dataplanes.active()?;
        let (mut decision, mut kernel, mut counters) =
            (self.model.explain(&key, source), active.entries(&key)?, active.counters()?);
        counters.retain(|counters| counters.frontend == key);
        let truncated = shorten(&mut kernel)
            | shorten(&mut counters)
            | decision.as_mut().is_some_and(|decision| shorten(&mut decision.backends));
        Ok(Explanation {
            node: self.config.node_name.clone(),
            mode: active.mode(),
            frontend: key,
            source,
            decision,
            kernel_agrees: active.read()?.get(&key) == self.model.table().get(&key),
            kernel,
            counters,
            truncated,
        })
    }

    pub(super) fn scrape(&mut self) -> String {
        let active = self.dataplanes.active().ok().filter(|_| self.settings.is_some());
        let (memory, counters) = active.map_or((None, Vec::new()), |active| {
            (active.kernel_memory().ok().flatten(), active.counters().unwrap_or_default())
        });
        self.metrics.render(self.dataplanes.mode(), self.dataplanes.draining(), memory, &counters)
    }
}
