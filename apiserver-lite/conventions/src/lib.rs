//! API conventions that every component shares.
