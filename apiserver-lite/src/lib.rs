//! The API server: one REST pipeline over a durable store.
