//! What each resource means: defaults, validation, tables, admission and RBAC rules.
