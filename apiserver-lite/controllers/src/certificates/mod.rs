//! The controllers that let machines join: they approve, sign and clear away certificate signing requests, and look
//! after bootstrap tokens.

mod approval;
mod authority;
mod cleaning;
mod request;
mod signing;
#[cfg(test)]
mod tests;
mod tokens;

pub(crate) use approval::APPROVAL;
pub(crate) use cleaning::CLEANING;
pub(crate) use signing::{SIGNING, Signers, SigningOptions};
pub(crate) use tokens::{CLUSTER_INFO, CLUSTER_INFO_SIGNER, TOKEN_CLEANER};
