//! Label selectors, from a query string or from an object's `selector` field.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Peekable;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::names;

/// Requirements that must all hold. The default has none, and so matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Requirement {
    key: String,
    operator: Operator,
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operator {
    Equals,
    NotEquals,
    In,
    NotIn,
    Exists,
    DoesNotExist,
    GreaterThan,
    LessThan,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectorError {
    #[error("unable to parse requirement: found '{found}', expected: {expected}")]
    Syntax { found: String, expected: &'static str },
    #[error("unable to parse requirement: {part}: Invalid value: {text:?}: {reason}")]
    Invalid { part: &'static str, text: String, reason: String },
    #[error("{0:?} is not a valid label selector operator")]
    Operator(String),
}

impl Operator {
    pub(crate) fn from_api(name: &str) -> Option<Self> {
        Some(match name {
            "In" => Self::In,
            "NotIn" => Self::NotIn,
            "Exists" => Self::Exists,
            "DoesNotExist" => Self::DoesNotExist,
            "Gt" => Self::GreaterThan,
            "Lt" => Self::LessThan,
            _ => return None,
        })
    }

    pub(crate) fn holds(self, actual: Option<&str>, values: &[String]) -> bool {
        let listed = || actual.is_some_and(|actual| values.iter().any(|value| value == actual));
        let numbers = || Some((actual?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
        match self {
            Self::Equals | Self::In => listed(),
            Self::NotEquals | Self::NotIn => !listed(),
            Self::Exists => actual.is_some(),
            Self::DoesNotExist => actual.is_none(),
            Self::GreaterThan => numbers().is_some_and(|(actual, bound)| actual > bound),
            Self::LessThan => numbers().is_some_and(|(actual, bound)| actual < bound),
        }
    }
}

impl Requirement {
    fn new(key: &str, operator: Operator, mut values: Vec<String>) -> Result<Self, SelectorError> {
        let invalid = |part, text: &str, reason| Err(SelectorError::Invalid { part, text: text.to_owned(), reason });
        if let Some(reason) = names::qualified_name(key).pop() {
            return invalid("key", key, reason);
        }
        if matches!(operator, Operator::Exists | Operator::DoesNotExist) != values.is_empty() {
            return invalid("values", &values.join(","), "In and NotIn need values, and no other takes any".into());
        }
        for value in &values {
            if let Some(reason) = names::label_value(value).pop() {
                return invalid("values", value, reason);
            }
            if matches!(operator, Operator::GreaterThan | Operator::LessThan) && value.parse::<i64>().is_err() {
                return invalid("values", value, "for 'Gt', 'Lt' operators, the value must be an integer".into());
            }
        }
        values.sort_unstable();
        values.dedup();
        Ok(Self { key: key.to_owned(), operator, values })
    }
}

impl Selector {
    fn sorted(mut requirements: Vec<Requirement>) -> Self {
        requirements.sort_by(|a, b| a.key.cmp(&b.key));
        Self(requirements)
    }

    /// Matches whatever carries all of these labels.
    pub fn from_labels(labels: &BTreeMap<String, String>) -> Self {
        let equality = |(key, value): (&String, &String)| Requirement {
            key: key.clone(),
            operator: Operator::Equals,
            values: vec![value.clone()],
        };
        Self(labels.iter().map(equality).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: Option<&BTreeMap<String, String>>) -> bool {
        self.matches_with(|key| labels?.get(key).map(String::as_str))
    }

    /// Matches against labels held in any form: `label` gives the value of a key.
    pub fn matches_with<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|requirement| requirement.operator.holds(label(&requirement.key), &requirement.values))
    }

    /// The labels that every match carries, by which an index can narrow a search.
    pub fn required_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|requirement| match (requirement.operator, requirement.values.as_slice()) {
            (Operator::Equals | Operator::In, [value]) => Some((requirement.key.as_str(), value.as_str())),
            _ => None,
        })
    }
}

impl TryFrom<&LabelSelector> for Selector {
    type Error = SelectorError;

    fn try_from(selector: &LabelSelector) -> Result<Self, SelectorError> {
        let mut requirements = selector.match_labels.as_ref().map(Self::from_labels).unwrap_or_default().0;
        for expression in selector.match_expressions.iter().flatten() {
            let operator = Operator::from_api(&expression.operator)
                .filter(|operator| !matches!(operator, Operator::GreaterThan | Operator::LessThan))
                .ok_or_else(|| SelectorError::Operator(expression.operator.clone()))?;
            let values = expression.values.clone().unwrap_or_default();
            requirements.push(Requirement::new(&expression.key, operator, values)?);
        }
        Ok(Self::sorted(requirements))
    }
}

fn is_symbol(c: char) -> bool {
    "!=(),<>".contains(c)
}

/// The words and symbols of a selector's text.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start();
        let length = if text.starts_with("!=") || text.starts_with("==") {
            2
        } else if text.starts_with(is_symbol) {
            1
        } else {
            text.find(|c: char| is_symbol(c) || c.is_whitespace()).unwrap_or(text.len())
        };
        let token;
        (token, self.0) = text.split_at(length);
        (!token.is_empty()).then_some(token)
    }
}

struct Parser<'a>(Peekable<Tokens<'a>>);

impl<'a> Parser<'a> {
    fn takes(&mut self, token: &str) -> bool {
        self.0.next_if(|next| *next == token).is_some()
    }

    fn word(&mut self) -> Option<&'a str> {
        self.0.next_if(|token| !token.starts_with(is_symbol))
    }

    /// A value may be empty.
    fn value(&mut self) -> String {
        self.word().unwrap_or_default().to_owned()
    }

    fn expected(&mut self, expected: &'static str) -> SelectorError {
        SelectorError::Syntax { found: self.0.next().unwrap_or_default().to_owned(), expected }
    }

    fn set(&mut self) -> Result<Vec<String>, SelectorError> {
        if !self.takes("(") {
            return Err(self.expected("'('"));
        }
        let mut values = vec![self.value()];
        while self.takes(",") {
            values.push(self.value());
        }
        if self.takes(")") { Ok(values) } else { Err(self.expected("',' or ')'")) }
    }

    fn requirement(&mut self) -> Result<Requirement, SelectorError> {
        let negated = self.takes("!");
        let key = self.word().ok_or_else(|| self.expected("!, identifier, or 'end of string'"))?;
        let operator = match self.0.peek().copied() {
            _ if negated => return Requirement::new(key, Operator::DoesNotExist, Vec::new()),
            None | Some(",") => return Requirement::new(key, Operator::Exists, Vec::new()),
            Some("=" | "==") => Operator::Equals,
            Some("!=") => Operator::NotEquals,
            Some(">") => Operator::GreaterThan,
            Some("<") => Operator::LessThan,
            Some("in") => Operator::In,
            Some("notin") => Operator::NotIn,
            Some(_) => return Err(self.expected("in, notin, =, ==, !=, gt, lt")),
        };
        self.0.next();
        let values = if matches!(operator, Operator::In | Operator::NotIn) { self.set()? } else { vec![self.value()] };
        Requirement::new(key, operator, values)
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut parser = Parser(Tokens(text).peekable());
        let mut requirements = Vec::new();
        while parser.0.peek().is_some() {
            if !requirements.is_empty() && !parser.takes(",") {
                return Err(parser.expected("',' or 'end of string'"));
            }
            requirements.push(parser.requirement()?);
        }
        Ok(Self::sorted(requirements))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Requirement { key, operator, values }) in self.0.iter().enumerate() {
            let values = values.join(",");
            f.write_str(if index == 0 { "" } else { "," })?;
            match operator {
                Operator::Equals => write!(f, "{key}={values}"),
                Operator::NotEquals => write!(f, "{key}!={values}"),
                Operator::In => write!(f, "{key} in ({values})"),
                Operator::NotIn => write!(f, "{key} notin ({values})"),
                Operator::Exists => write!(f, "{key}"),
                Operator::DoesNotExist => write!(f, "!{key}"),
                Operator::GreaterThan => write!(f, "{key}>{values}"),
                Operator::LessThan => write!(f, "{key}<{values}"),
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_selects_what_it_says() {
        let labels = [("app", "web"), ("size", "3"), ("in", "")].map(|(k, v)| (k.to_owned(), v.to_owned())).into();
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(Some(&labels));
        for text in ["", " app == web , size>2", "app in (db, web)", "zone!=a", "zone notin (a)", "!zone", "in=", "in"]
        {
            assert!(matches(text), "{text}");
        }
        for text in ["app=db", "app=web,zone", "!app", "size<3", "app>1", "zone=", "app in ()"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in ["a,", ",a", "a b", "a in b", "a in (b", "!a=b", "a=b=c", "a>b", "a=-", "=b", "a/b/c"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_label_selectors() {
        keelson_fuzz::fuzz(&["a=b,c.io/d!=1", "a in (b, 1), !c", "b notin (),a>1,a==b,c"].map(String::from), |text| {
            let Ok(selector) = text.parse::<Selector>() else { return false };
            assert_eq!(selector.to_string().parse(), Ok(selector));
            true
        });
    }

    #[test]
    fn cost_is_linear_in_the_text() {
        let text = |count| format!("{}a in ({})", "k=v,".repeat(count), "v,".repeat(count));
        keelson_fuzz::assert_linear("terms", 1000, text, |text| text.parse::<Selector>().unwrap());
    }
}
