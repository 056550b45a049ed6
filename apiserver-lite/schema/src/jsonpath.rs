//! The JSONPath of kubectl's templates, as far as a definition's columns may use it.

use std::cmp::Ordering;
use std::str::FromStr;

use serde_json::Value;

use crate::DecodeError;

/// Each step is a level of recursion.
const MAX_STEPS: usize = 64;

/// The `jsonPath` of a printer column, a selectable field or a scale subresource.
#[derive(Clone, Debug)]
pub struct JsonPath(Vec<Step>);

#[derive(Clone, Debug)]
enum Step {
    Field(String),
    /// Negative from the end.
    Index(isize),
    Slice(Option<isize>, Option<isize>),
    All,
    /// The items in which a path exists, and compares as asked if there is a comparison.
    Filter(JsonPath, Option<(&'static [Ordering], Value)>),
}

impl FromStr for JsonPath {
    type Err = DecodeError;

    fn from_str(text: &str) -> Result<Self, DecodeError> {
        parse(text.trim().trim_start_matches('$'))
            .ok_or_else(|| DecodeError(format!("{text:?} is not a supported JSONPath")))
    }
}

fn parse(mut text: &str) -> Option<JsonPath> {
    let mut steps = Vec::new();
    while !text.is_empty() && steps.len() < MAX_STEPS {
        let (step, rest) = if let Some(rest) = text.strip_prefix("[?(@") {
            let (filter, rest) = rest.split_once(")]")?;
            (parse_filter(filter)?, rest)
        } else if let Some(rest) = text.strip_prefix('[') {
            let (subscript, rest) = rest.split_once(']')?;
            (parse_subscript(subscript.trim())?, rest)
        } else {
            parse_field(text.strip_prefix('.')?)?
        };
        steps.push(step);
        text = rest;
    }
    text.is_empty().then_some(JsonPath(steps))
}

/// A backslash lets a name hold a dot.
fn parse_field(text: &str) -> Option<(Step, &str)> {
    let (mut name, mut characters) = (String::new(), text.chars());
    while !characters.as_str().starts_with(['.', '[']) {
        match characters.next() {
            Some('\\') => name.push(characters.next()?),
            Some(character) => name.push(character),
            None => break,
        }
    }
    let step = match name.as_str() {
        "" => return None,
        "*" => Step::All,
        _ => Step::Field(name),
    };
    Some((step, characters.as_str()))
}

fn parse_subscript(text: &str) -> Option<Step> {
    let bound = |text: &str| if text.is_empty() { Some(None) } else { text.parse().ok().map(Some) };
    Some(match (unquote(text), text.split_once(':')) {
        (Some(name), _) => Step::Field(name.replace("\\.", ".")),
        (None, Some((from, to))) => Step::Slice(bound(from)?, bound(to)?),
        (None, None) if text == "*" => Step::All,
        (None, None) => Step::Index(text.parse().ok()?),
    })
}

fn parse_filter(text: &str) -> Option<Step> {
    use Ordering::{Equal, Greater, Less};
    const OPERATORS: [(&str, &[Ordering]); 6] = [
        ("==", &[Equal]),
        ("!=", &[Less, Greater]),
        ("<=", &[Less, Equal]),
        (">=", &[Greater, Equal]),
        ("<", &[Less]),
        (">", &[Greater]),
    ];
    let (path, comparison) = text.split_at(text.find(['=', '!', '<', '>']).unwrap_or(text.len()));
    let path = parse(path.trim())?;
    if comparison.is_empty() {
        return Some(Step::Filter(path, None));
    }
    let (accepted, operand) =
        OPERATORS.iter().find_map(|(sign, accepted)| Some((*accepted, comparison.strip_prefix(sign)?.trim())))?;
    let operand = unquote(operand).map(Value::from).or_else(|| operand.parse().ok())?;
    Some(Step::Filter(path, Some((accepted, operand))))
}

fn unquote(text: &str) -> Option<&str> {
    ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

impl JsonPath {
    /// The first value that the path selects.
    pub fn first<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        first(&self.0, object)
    }
}

fn first<'a>(steps: &[Step], value: &'a Value) -> Option<&'a Value> {
    let Some((step, rest)) = steps.split_first() else { return Some(value) };
    let then = |value| first(rest, value);
    let place = |index: isize, items: &[Value]| {
        if index < 0 { items.len().checked_add_signed(index) } else { Some(index.unsigned_abs()) }
    };
    match (step, value) {
        (Step::Field(name), _) => then(value.get(name)?),
        (Step::Index(index), Value::Array(items)) => then(items.get(place(*index, items)?)?),
        (Step::Slice(from, to), Value::Array(items)) => {
            let to = to.map_or(Some(items.len()), |to| place(to, items))?;
            items.get(place(from.unwrap_or(0), items)?..to)?.iter().find_map(then)
        }
        (Step::All, Value::Array(items)) => items.iter().find_map(then),
        (Step::All, Value::Object(entries)) => entries.values().find_map(then),
        (Step::Filter(path, comparison), Value::Array(items)) => {
            let holds = |found| {
                comparison.as_ref().is_none_or(|(accepted, operand)| {
                    compare(found, operand).is_some_and(|order| accepted.contains(&order))
                })
            };
            items.iter().filter(|item| path.first(item).is_some_and(holds)).find_map(then)
        }
        _ => None,
    }
}

fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::String(left), Value::String(right)) => Some(left.cmp(right)),
        (Value::Bool(left), Value::Bool(right)) => Some(left.cmp(right)),
        _ => left.as_f64()?.partial_cmp(&right.as_f64()?),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_path_selects_its_first_match() {
        let object =
            json!({"labels": {"a.b/c": "x"}, "list": [{"type": "A", "n": 1}, {"type": "Ready", "n": 2, "on": true}]});
        let cases = [
            (r".labels.a\.b/c", json!("x")),
            (".labels['a.b/c']", json!("x")),
            (".labels.*", json!("x")),
            (".list[0].n", json!(1)),
            (".list[-1:].n", json!(2)),
            (".list[*].on", json!(true)),
            (r#".list[?(@.type=="Ready")].n"#, json!(2)),
            (".list[?(@.type != 'A')].n", json!(2)),
            (".list[?(@.n>1)].type", json!("Ready")),
            (".list[?(@.on)].n", json!(2)),
            (".list[9].n", json!(null)),
            (".list[-9].n", json!(null)),
        ];
        for (path, wanted) in cases {
            assert_eq!(path.parse::<JsonPath>().unwrap().first(&object).unwrap_or(&Value::Null), &wanted, "{path}");
        }
    }

    #[test]
    fn what_cannot_be_followed_is_refused() {
        for path in ["spec", "..name", ".a[", ".a[x]", ".a[?(@.b=1)]", ".a\\", &".a".repeat(1000)] {
            assert!(path.parse::<JsonPath>().is_err(), "{path}");
        }
    }

    #[test]
    fn fuzz_json_paths() {
        let object = serde_json::json!({"a": [{"b": 1, "c.d": "x"}, {"b": [2, 3]}]});
        let samples = [".a[-1].b[0:1]", r".a[*].c\.d", ".a[?(@.b>=1)]['c.d']"].map(String::from);
        keelson_fuzz::fuzz(&samples, |text| text.parse::<JsonPath>().is_ok_and(|path| path.first(&object).is_some()));
    }
}
