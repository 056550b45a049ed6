//! What a kind may add to the behaviour that all resources share.

use jiff::Timestamp;
use keelson_conventions::names::{self, Check};
use serde_json::Value;

use crate::check::Field;
use crate::table::{AGE, Printer};
use crate::{Subresource, User};

pub(crate) struct Rules {
    pub(crate) name: Check,
    pub(crate) generation: Generation,
    pub(crate) default: fn(&mut Value),
    /// Fills in the fields that a status always has, on every write.
    pub(crate) complete_status: fn(&mut Value),
    /// Whether the creator, rather than a controller, gives the first status.
    pub(crate) created_with_status: bool,
    pub(crate) create: fn(&mut Value, &User, Timestamp),
    pub(crate) update: fn(&mut Value, &Update),
    /// Runs when deletion begins.
    pub(crate) delete: fn(&mut Value, Timestamp),
    /// The seconds that an object gets to stop, given those requested.
    pub(crate) grace_period: fn(&Value, Option<i64>) -> Option<i64>,
    /// For a creation or an update of the object itself.
    pub(crate) validate: fn(&Field),
    /// For an update through a subresource.
    pub(crate) validate_part: fn(&Field, Subresource),
    pub(crate) warnings: fn(&Value) -> Vec<String>,
    pub(crate) selectable: &'static [Selectable],
    pub(crate) columns: &'static [Printer],
}

/// The change that an update makes.
pub(crate) struct Update<'a> {
    pub(crate) old: &'a Value,
    pub(crate) part: Option<Subresource>,
    pub(crate) now: Timestamp,
}

/// What `metadata.generation` counts changes to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Generation {
    Absent,
    /// Everything but metadata and status.
    Content,
    /// That, and one part of the metadata.
    ContentAnd(&'static str),
}

/// A field that a field selector may name.
pub(crate) struct Selectable {
    pub(crate) name: &'static str,
    /// The first of these that has a value gives it.
    pub(crate) paths: [&'static str; 2],
    pub(crate) absent: &'static str,
}

impl Selectable {
    pub(crate) const fn path(path: &'static str) -> Self {
        Self::alias(path, path)
    }

    pub(crate) const fn alias(name: &'static str, path: &'static str) -> Self {
        Self { name, paths: [path, path], absent: "" }
    }

    pub(crate) const fn or(self, absent: &'static str) -> Self {
        Self { absent, ..self }
    }
}

impl Rules {
    /// A kind with nothing of its own.
    pub(crate) const PLAIN: Self = Self {
        name: names::dns_subdomain,
        generation: Generation::Absent,
        default: |_| {},
        complete_status: |_| {},
        created_with_status: false,
        create: |_, _, _| {},
        update: |_, _| {},
        delete: |_, _| {},
        grace_period: |_, _| None,
        validate: |_| {},
        validate_part: |_, _| {},
        warnings: |_| Vec::new(),
        selectable: &[],
        columns: &[AGE],
    };

    /// A kind whose controller reports which generation it has seen.
    pub(crate) const GENERATIONAL: Self = Self { generation: Generation::Content, ..Self::PLAIN };
}
