//! The columns that `kubectl get` shows, and the pieces that kinds build theirs from.

use std::ops::Deref;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::json::Json;

pub(crate) const NONE: &str = "<none>";
pub(crate) const UNSET: &str = "<unset>";
pub(crate) const UNKNOWN: &str = "<unknown>";
pub(crate) const NAME: Printer = text("Name", "metadata.name");
pub(crate) const AGE: Printer = computed("Age", |row| row.age("metadata.creationTimestamp"));
pub(crate) const CREATED_AT: Printer = text("Created At", "metadata.creationTimestamp").typed("date");

/// A `TableColumnDefinition`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Column {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub format: String,
    pub description: String,
    /// Above zero, a column is shown only with `-o wide`.
    pub priority: i64,
}

/// A kind's columns, with the name first unless the kind gives it another place.
pub(crate) fn with_name(own: &'static [Printer]) -> Vec<&'static Printer> {
    let named = own.iter().any(Printer::is_name);
    [&NAME].into_iter().filter(|_| !named).chain(own).collect()
}

impl From<&Printer> for Column {
    fn from(printer: &Printer) -> Self {
        Self {
            name: printer.name.into(),
            kind: printer.kind.into(),
            format: if printer.is_name() { "name" } else { "" }.into(),
            description: String::new(),
            priority: printer.wide.into(),
        }
    }
}

/// An object at the moment that it is shown.
pub(crate) struct Row<'a> {
    pub(crate) object: &'a Value,
    pub(crate) now: Timestamp,
}

impl Row<'_> {
    pub(crate) fn since(&self, time: Timestamp) -> String {
        duration(self.now.duration_since(time).as_secs())
    }

    pub(crate) fn age(&self, path: &str) -> String {
        self.time(path).map_or(UNKNOWN.into(), |time| self.since(time))
    }

    /// One field of each item of a list.
    pub(crate) fn joined(&self, list: &str, field: &str) -> String {
        self.items(list).iter().map(|item| item.shown(field)).join(",")
    }
}

impl Deref for Row<'_> {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.object
    }
}

/// A column of a built-in kind, with the way to fill it.
pub(crate) struct Printer {
    name: &'static str,
    kind: &'static str,
    wide: bool,
    source: Source,
    empty: &'static str,
}

enum Source {
    Text(&'static str),
    Computed(fn(&Row) -> String),
    Value(fn(&Row) -> Value),
    Number(&'static str),
    Flag(&'static str),
}

const fn printer(name: &'static str, kind: &'static str, source: Source) -> Printer {
    Printer { name, kind, wide: false, source, empty: "" }
}

pub(crate) const fn text(name: &'static str, path: &'static str) -> Printer {
    printer(name, "string", Source::Text(path))
}

pub(crate) const fn number(name: &'static str, path: &'static str) -> Printer {
    printer(name, "integer", Source::Number(path))
}

pub(crate) const fn flag(name: &'static str, path: &'static str) -> Printer {
    printer(name, "boolean", Source::Flag(path))
}

pub(crate) const fn computed(name: &'static str, cell: fn(&Row) -> String) -> Printer {
    printer(name, "string", Source::Computed(cell))
}

pub(crate) const fn counted(name: &'static str, cell: fn(&Row) -> Value) -> Printer {
    printer(name, "integer", Source::Value(cell))
}

impl Printer {
    pub(crate) const fn wide(self) -> Self {
        Self { wide: true, ..self }
    }

    /// What to show in place of an empty text.
    pub(crate) const fn or(self, empty: &'static str) -> Self {
        Self { empty, ..self }
    }

    /// Declares another type than the cells have, as some of upstream's columns do.
    pub(crate) const fn typed(self, kind: &'static str) -> Self {
        Self { kind, ..self }
    }

    pub(crate) const fn showing(self, cell: fn(&Row) -> String) -> Self {
        Self { source: Source::Computed(cell), ..self }
    }

    fn is_name(&self) -> bool {
        self.name == NAME.name
    }

    pub(crate) fn cell(&self, row: &Row) -> Value {
        let text = match self.source {
            Source::Text(path) => row.shown(path),
            Source::Computed(cell) => cell(row),
            Source::Value(cell) => return cell(row),
            Source::Number(path) => return row.int(path).into(),
            Source::Flag(path) => return row.flag(path).into(),
        };
        if text.is_empty() { self.empty.into() } else { text.into() }
    }
}

/// A span of time in two or three significant figures.
pub(crate) fn duration(seconds: i64) -> String {
    const MINUTE: i64 = 60;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    const YEAR: i64 = 365 * DAY;
    const UNITS: [(i64, char); 5] = [(1, 's'), (MINUTE, 'm'), (HOUR, 'h'), (DAY, 'd'), (YEAR, 'y')];
    /// For each unit after the first: from when it is used, and until when with the unit below it.
    const RANGES: [(i64, i64); 4] =
        [(2 * MINUTE, 10 * MINUTE), (3 * HOUR, 8 * HOUR), (2 * DAY, 8 * DAY), (2 * YEAR, 8 * YEAR)];
    // A second of skew between clocks is no cause for alarm.
    if seconds < -1 {
        return "<invalid>".into();
    }
    let mut scales = UNITS.into_iter().tuple_windows().zip(RANGES);
    let scale = scales.by_ref().filter(|(_, (from, _))| seconds >= *from).last();
    let Some((((minor, minor_unit), (major, unit)), (_, detailed_until))) = scale else {
        return format!("{}s", seconds.max(0));
    };
    match seconds % major / minor {
        rest if rest > 0 && seconds < detailed_until => format!("{}{unit}{rest}{minor_unit}", seconds / major),
        _ => format!("{}{unit}", seconds / major),
    }
}

/// As in `a=b,c=d`.
pub(crate) fn label_list(labels: &Value) -> String {
    labels.entries("").into_iter().map(|(key, value)| format!("{key}={}", value.text(""))).join(",")
}

pub(crate) fn selector_text(object: &Value, path: &str) -> String {
    object.selector(path).unwrap_or_default().to_string()
}

/// The first `most` items, and how many more there are.
pub(crate) fn abridged(items: &[String], most: usize) -> String {
    abridged_from(items, items.len(), most)
}

/// The same, given only the `first` of `count` items.
pub(crate) fn abridged_from(first: &[String], count: usize, most: usize) -> String {
    let shown = first.iter().take(most).join(",");
    if count > most { format!("{shown} + {} more...", count - most) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_loses_detail_as_it_grows() {
        let day = 86_400;
        let cases = [
            (-2, "<invalid>"),
            (-1, "0s"),
            (119, "119s"),
            (120, "2m"),
            (599, "9m59s"),
            (10_799, "179m"),
            (10_860, "3h1m"),
            (47 * 3600 + 60, "47h"),
            (2 * day + 3600, "2d1h"),
            (729 * day, "729d"),
            (731 * day, "2y1d"),
            (3000 * day, "8y"),
        ];
        for (seconds, shown) in cases {
            assert_eq!(duration(seconds), shown);
        }
    }
}
