//! The cursor that validation walks an object with.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::ops::Deref;

use ipnet::IpNet;
use itertools::Itertools;
use keelson_conventions::Quantity;
use keelson_conventions::names::{self, Check};
use serde_json::Value;

use crate::json::{Json, NULL};
use crate::{ErrorKind, FieldError};

/// More would cost memory and tell the user nothing new.
const MAX_ERRORS: usize = 1000;

/// A place in an object: its value, its value before an update, and the way there. The path is spelled out only when
/// there is an error to report, so a valid object costs no text.
#[derive(Clone, Copy)]
pub(crate) struct Field<'v, 'p> {
    pub(crate) value: &'v Value,
    /// `None` while an object is created.
    pub(crate) old: Option<&'v Value>,
    parent: Option<&'p Field<'v, 'p>>,
    name: &'p str,
    subscript: Subscript<'p>,
    errors: &'p RefCell<Vec<FieldError>>,
}

#[derive(Clone, Copy)]
enum Subscript<'p> {
    None,
    Index(usize),
    Key(&'p str),
}

/// The errors that `rule` finds in an object.
pub(crate) fn check(value: &Value, old: Option<&Value>, rule: impl FnOnce(&Field)) -> Vec<FieldError> {
    let errors = RefCell::default();
    rule(&Field { value, old, parent: None, name: "", subscript: Subscript::None, errors: &errors });
    errors.into_inner()
}

/// Moving about.
impl<'v> Field<'v, '_> {
    pub(crate) fn field<'p>(&'p self, path: &'p str) -> Field<'v, 'p> {
        let (value, old) = (self.value.at(path), self.old.map(|old| old.at(path)));
        Field { value, old, parent: Some(self), name: path, subscript: Subscript::None, errors: self.errors }
    }

    /// The field at `path`, if it is there.
    pub(crate) fn present<'p>(&'p self, path: &'p str) -> Option<Field<'v, 'p>> {
        Some(self.field(path)).filter(|field| field.is_set())
    }

    /// The field at `path`, if it is there and not empty.
    pub(crate) fn filled<'p>(&'p self, path: &'p str) -> Option<Field<'v, 'p>> {
        Some(self.field(path)).filter(|field| !field.is_empty())
    }

    /// The items of the list at `path`.
    pub(crate) fn each<'p>(&'p self, path: &'p str) -> impl Iterator<Item = Field<'v, 'p>> {
        let list = self.field(path);
        list.value.items("").iter().enumerate().map(move |(index, value)| Field {
            value,
            old: list.old.map(|old| &old[index]),
            subscript: Subscript::Index(index),
            ..list
        })
    }

    /// The items of a list whose errors upstream reports without an index.
    pub(crate) fn each_unnumbered<'p>(&'p self, path: &'p str) -> impl Iterator<Item = Field<'v, 'p>> {
        self.each(path).map(|item| Field { subscript: Subscript::None, ..item })
    }

    /// The field at `path`, under the other name that upstream reports it by.
    pub(crate) fn aliased<'p>(&'p self, path: &'p str, name: &'p str) -> Field<'v, 'p> {
        Field { name, ..self.field(path) }
    }

    /// The value under one key of this map.
    pub(crate) fn key<'p>(&'p self, key: &'p str) -> Field<'v, 'p> {
        let (value, old) = (&self.value[key], self.old.map(|old| &old[key]));
        Field { value, old, parent: Some(self), name: "", subscript: Subscript::Key(key), errors: self.errors }
    }

    /// The same place, reporting another value.
    pub(crate) fn showing<'w>(&'w self, value: &'w Value) -> Field<'w, 'w> {
        Field { value, ..*self }
    }

    pub(crate) fn str(&self) -> &'v str {
        self.value.text("")
    }

    pub(crate) fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.value.lacks("")
    }

    pub(crate) fn is_update(&self) -> bool {
        self.old.is_some()
    }

    /// The value before the update; null while an object is created.
    pub(crate) fn before(&self) -> &'v Value {
        self.old.unwrap_or(&NULL)
    }

    pub(crate) fn is_changed(&self) -> bool {
        self.old.is_some_and(|old| old != self.value)
    }
}

/// Reporting.
impl Field<'_, '_> {
    fn report(&self, kind: ErrorKind, value: Option<Value>, detail: &dyn Display) {
        let mut errors = self.errors.borrow_mut();
        if errors.len() < MAX_ERRORS {
            errors.push(FieldError { kind, field: self.path(), value, detail: detail.to_string() });
        }
    }

    /// The value to quote. Nearly every optional field that an error quotes is a text.
    fn quoted(&self) -> Option<Value> {
        Some(if self.is_set() { self.value.clone() } else { "".into() })
    }

    pub(crate) fn path(&self) -> String {
        let mut path = self.parent.map(Field::path).unwrap_or_default();
        if !path.is_empty() && !self.name.is_empty() {
            path.push('.');
        }
        format!("{path}{}{}", self.name, self.subscript)
    }

    pub(crate) fn invalid(&self, detail: impl Display) {
        self.report(ErrorKind::Invalid, self.quoted(), &detail);
    }

    pub(crate) fn invalid_as(&self, value: impl Into<Value>, detail: impl Display) {
        self.report(ErrorKind::Invalid, Some(value.into()), &detail);
    }

    pub(crate) fn required(&self, detail: impl Display) {
        self.report(ErrorKind::Required, None, &detail);
    }

    pub(crate) fn forbidden(&self, detail: impl Display) {
        self.report(ErrorKind::Forbidden, None, &detail);
    }

    pub(crate) fn duplicate(&self) {
        self.report(ErrorKind::Duplicate, self.quoted(), &"");
    }

    pub(crate) fn not_found(&self) {
        self.report(ErrorKind::NotFound, self.quoted(), &"");
    }

    pub(crate) fn too_long(&self, limit: usize) {
        self.report(ErrorKind::TooLong, None, &format_args!("may not be more than {limit} bytes"));
    }

    pub(crate) fn unsupported(&self, supported: &[&str]) {
        let supported = supported.iter().map(|value| format!("{value:?}")).join(", ");
        self.report(ErrorKind::NotSupported, self.quoted(), &format_args!("supported values: {supported}"));
    }
}

/// Common rules. All but the `require*` ones and `shaped` pass a field that is absent.
impl<'v> Field<'v, '_> {
    /// Whether the field has content; reports it if not.
    pub(crate) fn require(&self) -> bool {
        if self.is_empty() {
            self.required("");
        }
        !self.is_empty()
    }

    pub(crate) fn require_all(&self, paths: &[&str]) {
        for path in paths {
            self.field(path).require();
        }
    }

    pub(crate) fn require_shaped(&self, shape: Check) {
        if self.require() {
            self.shaped(shape);
        }
    }

    pub(crate) fn require_one_of(&self, supported: &[&str]) {
        if self.require() {
            self.one_of(supported);
        }
    }

    pub(crate) fn shaped(&self, shape: Check) {
        self.text_shaped(self.str(), shape);
    }

    pub(crate) fn shaped_if_set(&self, shape: Check) {
        if !self.is_empty() {
            self.shaped(shape);
        }
    }

    /// Checks a text that belongs to this field without being its value, such as a map's key.
    pub(crate) fn text_shaped(&self, text: &str, shape: Check) {
        for reason in shape(text) {
            self.invalid_as(text, reason);
        }
    }

    pub(crate) fn one_of(&self, supported: &[&str]) {
        if self.is_set() && !supported.contains(&self.str()) {
            self.unsupported(supported);
        }
    }

    pub(crate) fn forbid(&self, detail: impl Display) {
        if !self.is_empty() {
            self.forbidden(detail);
        }
    }

    pub(crate) fn immutable(&self) {
        if self.is_changed() {
            let shown = if self.before().is_string() { self.quoted() } else { Some(self.value.clone()) };
            self.report(ErrorKind::Invalid, shown, &"field is immutable");
        }
    }

    pub(crate) fn at_least(&self, least: i64) {
        if self.as_i64().is_some_and(|number| number < least) {
            self.invalid(format_args!("must be greater than or equal to {least}"));
        }
    }

    pub(crate) fn positive(&self) {
        if self.quantity("").is_some_and(|amount| amount <= Quantity::ZERO) {
            self.invalid("must be greater than 0");
        }
    }

    pub(crate) fn non_negative(&self, paths: &[&str]) {
        for path in paths {
            self.field(path).at_least(0);
        }
    }

    pub(crate) fn between(&self, least: i64, most: i64) {
        if self.as_i64().is_some_and(|number| !(least..=most).contains(&number)) {
            self.invalid(format_args!("must be between {least} and {most}, inclusive"));
        }
    }

    pub(crate) fn at_most_items(&self, limit: usize) {
        let count = self.items("").len();
        if count > limit {
            self.report(ErrorKind::TooMany, Some(count.into()), &format_args!("must have at most {limit} items"));
        }
    }

    pub(crate) fn at_most_bytes(&self, limit: usize) {
        if self.str().len() > limit {
            self.too_long(limit);
        }
    }

    /// Reports a text that has been seen before.
    pub(crate) fn unique(&self, seen: &mut HashSet<&'v str>) {
        if !seen.insert(self.str()) {
            self.duplicate();
        }
    }

    /// Reports each item of this list whose text at `path` an earlier item has too.
    pub(crate) fn unique_by(&self, path: &str) {
        let mut seen = HashSet::new();
        self.each("").for_each(|item| item.field(path).unique(&mut seen));
    }

    /// A port's number, which may not be absent.
    pub(crate) fn port(&self) {
        self.showing(&self.int("").into()).between(1, 65535);
    }

    pub(crate) fn port_or_name(&self) {
        if self.is_string() { self.shaped(names::port_name) } else { self.port() }
    }

    pub(crate) fn protocol(&self) {
        self.require_one_of(&["SCTP", "TCP", "UDP"]);
    }

    pub(crate) fn ip(&self) -> Option<IpAddr> {
        let ip = self.str().parse().ok();
        if ip.is_none() {
            self.invalid("must be a valid IP address, (e.g. 10.9.8.7 or 2001:db8::ffff)");
        }
        ip
    }

    pub(crate) fn cidr(&self) -> Option<IpNet> {
        let cidr = self.str().trim().parse().ok();
        if cidr.is_none() {
            self.invalid("must be a valid CIDR value, (e.g. 10.9.8.0/24 or 2001:db8::/64)");
        }
        cidr
    }

    pub(crate) fn one_range_for_each_family(&self) {
        let families: Vec<_> =
            self.each("").filter_map(|range| range.cidr()).map(|range| range.addr().is_ipv4()).collect();
        if !families.iter().all_unique() {
            self.invalid("may specify no more than one CIDR for each IP family");
        }
    }

    /// A count or a percentage, and the number in it.
    pub(crate) fn count_or_percent(&self) -> i64 {
        self.at_least(0);
        let Some(text) = self.as_str() else { return self.int("") };
        let digits = text.strip_suffix('%').filter(|digits| digits.bytes().all(|byte| byte.is_ascii_digit()));
        digits.and_then(|digits| digits.parse().ok()).unwrap_or_else(|| {
            self.invalid(
                "a valid percent string must be a numeric string followed by an ending '%' \
                 (e.g. '1%',  or '93%', regex used for validation is '[0-9]+%')",
            );
            -1
        })
    }

    /// A count, or a percentage that is no more than the whole.
    pub(crate) fn count_or_share(&self) -> i64 {
        let number = self.count_or_percent();
        if self.is_string() && number > 100 {
            self.invalid("must not be greater than 100%");
        }
        number
    }

    /// The first of several alternatives that is set. Each further one is reported.
    pub(crate) fn choice<'a>(&self, alternatives: &[&'a str], noun: &str) -> Option<&'a str> {
        let mut chosen = alternatives.iter().copied().filter(|alternative| self.has(alternative));
        let first = chosen.next();
        for further in chosen {
            self.field(further).forbidden(format_args!("may not specify more than 1 {noun}"));
        }
        first
    }
}

impl Deref for Field<'_, '_> {
    type Target = Value;

    fn deref(&self) -> &Value {
        self.value
    }
}

impl Display for Subscript<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::Index(index) => write!(f, "[{index}]"),
            Self::Key(key) => write!(f, "[{key}]"),
        }
    }
}
