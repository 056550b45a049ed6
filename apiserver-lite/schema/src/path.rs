//! Where a walk is. A path lives on the stack and becomes text only when something is reported.

use std::fmt;

/// The deepest nesting of a stored object. JSON parsers stop at 128, and lists and managed fields add a few levels.
pub(crate) const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Path<'a> {
    last: Option<(&'a Path<'a>, Step<'a>)>,
    depth: usize,
}

#[derive(Clone, Copy, Debug)]
enum Step<'a> {
    Field(&'a str),
    Index(usize),
}

impl<'a> Path<'a> {
    pub(crate) const ROOT: Self = Self { last: None, depth: 0 };

    pub(crate) fn field(&'a self, name: &'a str) -> Self {
        self.step(Step::Field(name))
    }

    pub(crate) fn index(&'a self, index: usize) -> Self {
        self.step(Step::Index(index))
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth
    }

    fn step(&'a self, step: Step<'a>) -> Self {
        Self { last: Some((self, step)), depth: self.depth + 1 }
    }
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.last {
            None => Ok(()),
            Some((parent, Step::Field(name))) if parent.depth == 0 => formatter.write_str(name),
            Some((parent, Step::Field(name))) => write!(formatter, "{parent}.{name}"),
            Some((parent, Step::Index(index))) => write!(formatter, "{parent}[{index}]"),
        }
    }
}

/// About the size of a value as JSON, or `None` if it has more than `levels` levels.
pub(crate) fn weigh(value: &serde_json::Value, levels: usize) -> Option<usize> {
    use serde_json::Value;
    match value {
        Value::String(text) => Some(text.len() + 2),
        Value::Array(items) => {
            let levels = levels.checked_sub(1)?;
            items.iter().try_fold(2, |sum, item| Some(sum + weigh(item, levels)?))
        }
        Value::Object(entries) => {
            let levels = levels.checked_sub(1)?;
            entries.iter().try_fold(2, |sum, (key, value)| Some(sum + key.len() + 3 + weigh(value, levels)?))
        }
        _ => Some(2),
    }
}
