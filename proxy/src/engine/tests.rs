//! The engine, over dataplanes that only remember.
