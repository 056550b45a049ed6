//! Times, comprehensions with two variables, and versions.

use super::*;

fn schema(rule: &str) -> Value {
    let (time, wait) =
        (json!({"type": "string", "format": "date-time"}), json!({"type": "string", "format": "duration"}));
    let properties = json!({
        "at": time, "wait": wait, "unset": wait, "day": {"type": "string", "format": "date"},
        "slots": {"type": "array", "items": {"type": "object", "properties": {"at": time, "wait": wait}}},
        "waits": {"type": "object", "additionalProperties": wait},
        "list": {"type": "array", "items": {"type": "integer"}},
        "map": {"type": "object", "additionalProperties": {"type": "integer"}},
        "version": {"type": "string"}, "free": {"x-kubernetes-preserve-unknown-fields": true},
    });
    json!({"type": "object", "properties": properties, RULES: [{"rule": rule}]})
}

fn spec() -> Value {
    // The last day of a leap year, and a Tuesday.
    let at = "2024-12-31T23:30:45.678Z";
    json!({
        "at": at, "wait": "25h1.5s", "day": "2024-03-01", "slots": [{"at": at, "wait": "25h"}], "waits": {"a": "25h"},
        "list": [5, 6, 7], "map": {"c": 3, "a": 1, "b": 2}, "version": "v1.34", "free": 1,
    })
}

/// Why the definition is refused, or else why the object is.
fn verdict(rule: &str) -> String {
    match Schema::faults(&definition(schema(rule))).first() {
        Some(fault) => format!("definition: {fault}"),
        None => complaints(schema(rule), spec(), None),
    }
}

fn all_hold(rules: &[&str]) {
    rules.iter().for_each(|rule| assert_eq!(verdict(rule), "", "{rule}"));
}

#[test]
fn a_timestamp_is_read_in_utc_or_in_the_zone_that_is_given() {
    for (accessor, utc, east, west) in [
        ("getFullYear", 2024, 2025, 2024),
        ("getMonth", 11, 0, 11),
        ("getDate", 31, 1, 31),
        ("getDayOfMonth", 30, 0, 30),
        ("getDayOfWeek", 2, 3, 2),
        ("getDayOfYear", 365, 0, 365),
        ("getHours", 23, 5, 22),
        ("getMinutes", 30, 15, 50),
        ("getSeconds", 45, 45, 45),
        ("getMilliseconds", 678, 678, 678),
    ] {
        let read = ["", "'UTC'", "'+05:45'", "'-00:40'"].map(|zone| format!("self.at.{accessor}({zone})")).join(", ");
        all_hold(&[&format!("[{read}] == [{utc}, {utc}, {east}, {west}]")]);
    }
}

#[test]
fn a_named_zone_has_its_summer_time_where_the_machine_knows_it() {
    let found =
        verdict("self.at.getHours('Europe/Paris') == 0 && (self.at + duration('4400h')).getHours('Europe/Paris') == 9");
    let is_known = jiff::tz::TimeZone::get("Europe/Paris").is_ok();
    assert!(if is_known { found.is_empty() } else { found.contains("unknown time zone Europe/Paris") }, "{found}");
}

#[test]
fn a_duration_is_told_from_a_timestamp_wherever_it_comes_from() {
    all_hold(&[
        "self.wait.getHours() == 25 && self.wait.getMinutes() == 1500 && self.wait.getMilliseconds() == 90001500",
        "self.slots.all(slot, slot.wait.getHours() == 25 && slot.at.getHours() == 23)",
        "self.waits.all(name, wait, wait.getHours() == 25) && self.waits['a'].getHours() == 25",
        "(self.at - self.day).getHours() == 7343 && (self.wait + self.day).getHours() == 1 && (-self.wait).getHours() == -25",
        "self.?unset.orValue(self.wait).getHours() == 25 && self.?slots[?0].at.value().getHours() == 23",
        "self.?wait.optMap(wait, wait.getHours()).value() == 25 && self.slots.first().value().wait.getHours() == 25",
        "(has(self.unset) ? self.unset : self.wait).getSeconds() == 90001",
        "duration(self.slots.map(slot, slot.wait)[0]).getHours() == 25 && [self.at][0].getFullYear() == 2024",
        "timestamp(86400).getDate() == 2 && timestamp('1969-12-31T23:59:59.250Z').getMilliseconds() == 250",
    ]);
}

#[test]
fn a_comprehension_may_name_the_index_or_the_key() {
    all_hold(&[
        "self.list.all(i, n, n == i + 5) && !self.list.all(i, n, i < 2) && [].all(i, n, false)",
        "self.map.exists(k, n, k == 'b' && n == 2) && !self.map.exists(k, n, k == 'b' && n == 1)",
        "self.list.existsOne(i, n, i == 1) && !self.map.exists_one(k, n, n > 1) && !{}.existsOne(k, n, true)",
        "self.list.all(i, a, self.list.all(j, b, i >= j || a < b)) && self.list.all(i, n, [n].all(n, i, i > n))",
        "self.list.exists(i, n, 1 / i == 1) && !self.list.all(i, n, 1 / i == 0)",
        "self.list.transformList(i, n, i * n) == [0, 6, 14] && self.list.transformList(i, n, i != 0, n / i) == [6, 3]",
        "self.map.transformList(k, n, k) == ['a', 'b', 'c']",
        "self.map.transformMap(k, n, n > 1, k + string(n)) == {'b': 'b2', 'c': 'c3'}",
        "self.list.transformMap(i, n, n) == {0: 5, 1: 6, 2: 7}",
        "self.map.transformMapEntry(k, n, {n: k}) == {1: 'a', 2: 'b', 3: 'c'}",
        "self.list.transformMapEntry(i, n, i < 2, i == 0 ? {} : {i: n, n: i}) == {1: 6, 6: 1}",
    ]);
}

#[test]
fn two_variables_see_the_old_value_and_draw_on_the_allowance() {
    let list = |rule| json!({"type": "array", "items": {"type": "integer"}, RULES: [{"rule": rule}]});
    let rising = list("self.all(i, n, n >= oldSelf[i])");
    assert_eq!(complaints(rising.clone(), json!([1]), None), "");
    assert!(complaints(rising, json!([1]), Some(json!([2]))).contains("failed rule"));
    let costly = list("self.all(i, a, self.exists(j, b, true))");
    assert!(complaints(costly, (0..1001).collect(), None).contains("running out of cost budget"));
}

#[test]
fn versions_are_ordered_by_precedence() {
    all_hold(&[
        "isSemver('1.0.0') && !isSemver(self.version) && !isSemver(self.version, false) && isSemver(self.version, true)",
        "semver(self.version, true) == semver('1.34.0') && semver('1.0.0+a') == semver('1.0.0+b') && semver('1.0.0') != semver('1.0.1')",
        "semver('1.2.3').major() == 1 && semver('1.2.3').minor() == 2 && semver('1.2.3').patch() == 3",
        "semver('1.10.0').isGreaterThan(semver('1.9.0')) && semver('1.0.0-rc.1').isLessThan(semver('1.0.0'))",
        "semver('1.0.0-rc.10').compareTo(semver('1.0.0-rc.9')) == 1 && semver('1.0.0-1').compareTo(semver('1.0.0-a')) == -1",
    ]);
}

#[test]
fn a_mistake_is_named_as_early_as_it_shows() {
    for (rule, refuses_definition, wanted) in [
        ("self.wait.getFullYear() == 1", true, "'getFullYear' applied to '(google.protobuf.Duration)'"),
        ("self.wait.getHours('UTC') == 1", true, "'getHours' applied to '(google.protobuf.Duration, string)'"),
        ("self.list[0].getHours() == 1", true, "'getHours' applied to '(int)'"),
        ("self.at + self.at > self.at", true, "'_+_' applied to"),
        ("self.at > self.wait", true, "'_>_' applied to"),
        ("self.free.getHours() == 1", true, "cannot tell what 'getHours' is called on"),
        ("self.at.getHours('Mars/Olympus') == 1", false, "unknown time zone Mars/Olympus"),
        ("self.at.getHours('99:00') == 1", false, "unknown time zone 99:00"),
        ("timestamp(9000000000000).getFullYear() == 1", false, "timestamp overflow"),
        ("self.list.all(i, n, i == 'a')", true, "applied to '(int, string)'"),
        ("self.map.all(k, n, k == n)", true, "applied to '(string, int)'"),
        ("self.slots.exists(i, slot, has(slot.nope))", true, "undefined field 'nope'"),
        ("self.list.all(i, n, n)", true, "applied to '(bool, int)'"),
        ("self.list.all(i, n, true) && n > 0", true, "undeclared reference to 'n'"),
        ("self.list.all(n, n, true)", true, "duplicate variable name: n"),
        ("self.list.all(i, 1, true)", true, "argument must be a simple name"),
        ("self.version.all(i, n, true)", true, "applied to '(string)'"),
        ("self.free.all(i, n, true)", false, "neither a list nor a map"),
        ("self.list.transformMapEntry(i, n, n) == {}", false, "must give a map"),
        ("self.list.transformMapEntry(i, n, {'same': n}) == {}", false, "same\""),
        ("isSemver(1)", true, "'isSemver' applied to '(int)'"),
        ("self.version.major() == 1", true, "'major' applied to '(string)'"),
        ("semver('1.0.0').isLessThan('2.0.0')", true, "applied to '(kubernetes.Semver, string)'"),
        ("semver(self.version).major() == 1", false, "wrong type or form"),
    ] {
        let found = verdict(rule);
        assert!(found.contains(wanted) && found.starts_with("definition") == refuses_definition, "{rule}: {found}");
    }
}

#[test]
fn a_stored_rule_with_a_mistake_in_it_still_reads_its_durations() {
    assert_eq!(complaints(schema("self.wait > 0 && self.wait.getHours() == 25"), spec(), None), "");
}
