//! Whether another program has changed anything in nf_tables, at the price of one small message.
//!
//! The kernel counts the transactions of a network namespace. What is left after taking ours away are the others'.

use std::cell::Cell;

use crate::netlink::Socket;

thread_local! {
    /// Of every mode and family. Those of another thread look foreign, which only costs a needless second look.
    static OWN_TRANSACTIONS: Cell<u32> = const { Cell::new(0) };
}

pub(crate) fn count_own_transaction() {
    OWN_TRANSACTIONS.set(OWN_TRANSACTIONS.get().wrapping_add(1));
}

/// Remembers how many transactions others had made.
#[derive(Default)]
pub(crate) struct Seal(Option<u32>);

impl Seal {
    /// Whether others have made none since the last call. Either way, the seal is renewed.
    pub(crate) fn holds(&mut self, socket: &mut Socket) -> bool {
        let foreign = crate::nftables::generation(socket).ok().map(|all| all.wrapping_sub(OWN_TRANSACTIONS.get()));
        std::mem::replace(&mut self.0, foreign) == foreign && foreign.is_some()
    }
}
