//! LoadBalancer Services without a cloud: `assignment` gives each its addresses from the `pool`, and `election` the node
//! that answers for them on the link. The Services themselves are the record of both.

mod assignment;
mod election;
mod pool;
#[cfg(test)]
mod tests;

pub(crate) use assignment::BALANCER_ADDRESSES;
pub(crate) use election::BALANCER_NODES;
pub(crate) use pool::AddressRange;
