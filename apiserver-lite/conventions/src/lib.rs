//! API conventions that every component shares.
//!
//! Text from the API comes in (quantities, selectors, manifests) and leaves as values that compare and add exactly.
//! On those rest the few questions that the API server, scheduler, controllers and kubelet must answer alike: what a
//! pod requests, which class of service it gets, and where it may run.

mod documents;
pub mod names;
mod placement;
mod pod;
mod quantity;
mod resources;
mod selector;
mod text;

pub use documents::{DecodeError, decode_documents};
pub use placement::{node_selector_matches, node_selector_term_matches, pod_fits_node, tolerates};
pub use pod::{QosClass, is_ready, is_sidecar, is_terminal, pod_limits, pod_requests};
pub use quantity::{Quantity, QuantityError};
pub use resources::Resources;
pub use selector::{Selector, SelectorError};
pub use text::{EncodingError, decode_text, read_text};
