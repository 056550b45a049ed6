//! The model, from objects as the API sends them.
