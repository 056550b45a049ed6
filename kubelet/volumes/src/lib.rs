//! Pod volumes and the shared watches that feed them.
