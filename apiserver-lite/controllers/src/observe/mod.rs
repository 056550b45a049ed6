//! What the controllers know: one watch and one indexed cache for each resource.

mod cache;
mod discovery;
mod index;
mod object;
mod watches;
mod world;

pub(crate) use cache::{Change, Progress};
pub(crate) use index::Term;
pub(crate) use object::{Key, Kind, Object, Typed};
#[cfg(test)]
pub(crate) use watches::decode;
pub(crate) use watches::{Observation, Watches};
pub(crate) use world::World;
