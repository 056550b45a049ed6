mod functions;

use serde_json::json;

use super::*;
use crate::{Schema, Writer};

const RULES: &str = "x-kubernetes-validations";

fn definition(spec: Value) -> Value {
    let version =
        json!({"name": "v1", "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}});
    json!({"spec": {"group": "example.com", "names": {"kind": "Widget"}, "versions": [version]}})
}

fn compiled(spec: Value) -> Result<Schema, Vec<Violation>> {
    Schema::custom(&definition(spec), "v1")
}

fn widget(spec: Value) -> Value {
    json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}, "spec": spec})
}

fn complaints(schema: Value, spec: Value, old: Option<Value>) -> String {
    let found = compiled(schema).unwrap().validate(&widget(spec), old.map(widget).as_ref());
    found.iter().map(Violation::to_string).collect::<Vec<_>>().join("\n")
}

fn keyed_list() -> Value {
    let properties = json!({"k": {"type": "string"}, "v": {"type": "integer", RULES: [{"rule": "self >= oldSelf", "message": "only up"}]}});
    let items = json!({"type": "object", "required": ["k"], "properties": properties});
    json!({"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["k"], "items": items})
}

#[test]
fn unknown_fields_and_nulls_go_and_defaults_come() {
    let properties = json!({
        "nested": {"type": "object", "default": {}, "properties": {"colour": {"type": "string", "default": "red"}}},
        "nulled": {"type": "integer", "default": 1},
        "nullable": {"type": "integer", "default": 1, "nullable": true},
        "plain": {"type": "string"},
        "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"closed": {"type": "object"}}},
    });
    let mut object = widget(
        json!({"nulled": null, "nullable": null, "plain": null, "odd": 1, "free": {"any": null, "closed": {"x": 1}}}),
    );
    object["metadata"]["odd"] = 1.into();
    let dropped =
        compiled(json!({"type": "object", "properties": properties})).unwrap().normalize(&mut object).unwrap();
    assert_eq!(
        object,
        widget(
            json!({"nested": {"colour": "red"}, "nulled": 1, "nullable": null, "free": {"any": null, "closed": {}}})
        )
    );
    assert_eq!(dropped, ["metadata.odd", "spec.free.closed.x", "spec.odd"].map(|path| Dropped::Unknown(path.into())));
}

#[test]
fn each_constraint_gives_upstreams_message() {
    let either = json!({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]});
    let cases = [
        (
            json!({"type": "integer", "maximum": 9}),
            json!(10),
            "spec: Invalid value: 10: spec in body should be less than or equal to 9",
        ),
        (json!({"type": "number", "minimum": 0.5, "exclusiveMinimum": true}), json!(0.5), "should be greater than 0.5"),
        (
            json!({"type": "integer"}),
            json!(1.5),
            r#"spec: Invalid value: "number": spec in body must be of type integer: "number""#,
        ),
        (json!({"x-kubernetes-int-or-string": true}), json!(true), r#"must be of type integer,string: "boolean""#),
        (
            json!({"type": "string", "maxLength": 1, "pattern": "^b"}),
            json!("aa"),
            "spec: Too long: may not be more than 1 bytes",
        ),
        (json!({"type": "string", "pattern": "^\\d"}), json!("a"), r"should match '^\d'"),
        (
            json!({"type": "string", "enum": ["a", "b"]}),
            json!("c"),
            r#"Unsupported value: "c": supported values: "a", "b""#,
        ),
        (
            json!({"type": "array", "items": {"type": "string"}, "maxItems": 1}),
            json!(["a", "b"]),
            "Too many: 2: must have at most 1 items",
        ),
        (keyed_list(), json!([{"k": "a"}, {"k": "a"}]), r#"spec[1]: Duplicate value: {"k":"a"}"#),
        (either.clone(), json!({}), "Found none valid\nspec.a: Required value"),
        (either, json!({"a": 1, "b": 1}), "Found 2 valid alternatives"),
        (
            json!({"type": "integer", RULES: [{"rule": "self != 4"}]}),
            json!(4),
            r#"spec: Invalid value: "integer": failed rule: self != 4"#,
        ),
        (
            json!({"type": "integer", RULES: [{"rule": "false", "reason": "FieldValueForbidden", "messageExpression": "'not ' + string(self)"}]}),
            json!(4),
            "spec: Forbidden: not 4",
        ),
    ];
    for (schema, spec, wanted) in cases {
        let found = complaints(schema, spec, None);
        assert!(found.ends_with(wanted), "{found}");
    }
}

#[test]
fn an_update_answers_only_for_what_it_changes() {
    let schema = json!({"type": "object", "additionalProperties": {"type": "integer", "maximum": 1, RULES: [{"rule": "self < 2"}]}});
    assert_eq!(complaints(schema.clone(), json!({"old": 5, "new": 1}), Some(json!({"old": 5}))), "");
    assert_eq!(complaints(schema, json!({"old": 4}), Some(json!({"old": 5}))).lines().count(), 2);
}

#[test]
fn a_transition_rule_pairs_items_by_key() {
    let new = json!([{"k": "new", "v": 0}, {"k": "b", "v": 3}, {"k": "a", "v": 4}]);
    assert_eq!(complaints(keyed_list(), new.clone(), None), "");
    let found = complaints(keyed_list(), new, Some(json!([{"k": "a", "v": 5}, {"k": "b", "v": 2}])));
    assert_eq!(found, r#"spec[2].v: Invalid value: "integer": only up"#);
    let first =
        json!({"type": "integer", RULES: [{"rule": "oldSelf.hasValue() || self == 0", "optionalOldSelf": true}]});
    assert!(complaints(first.clone(), json!(1), None).contains("failed rule"));
    assert_eq!(complaints(first, json!(1), Some(json!(0))), "");
}

#[test]
fn rules_have_the_functions_and_spellings_of_kubernetes() {
    let properties = json!({
        "a-b": {"type": "number"}, "namespace": {"type": "string"}, "unset": {"type": "string"},
        "list": {"type": "array", "items": {"type": "integer"}}, "wait": {"type": "string", "format": "duration"},
    });
    for rule in [
        "self.a__dash__b * 0.5 == 1.0 && self.__namespace__ == self.namespace && !has(self.unset) && self.?unset.orValue('x') == 'x'",
        "self.list.all(n, self.list.exists_one(m, m == n)) && 2 in self.list && self.list.map(n, n * 2) == [2, 4]",
        "self.list.isSorted() && self.list.sum() == 3 && self.list.max() == 2 && self.list.indexOf(2) == 1 && 'ab'.indexOf('b') == 1",
        "sets.contains(self.list, [1]) && !sets.intersects(self.list, [3]) && 'a,B'.lowerAscii().split(',') == ['a', 'b']",
        "self.wait > duration('89s') && timestamp('2024-01-01T00:00:00Z') + self.wait == timestamp('2024-01-01T00:01:30Z')",
        "quantity('1Gi').isGreaterThan(quantity('1G')) && quantity('500m').add(1).asApproximateFloat() == 1.5 && !isQuantity('x')",
        "isIP('::1') && ip('10.0.0.1').family() == 4 && cidr('10.0.0.0/8').containsIP('10.1.1.1') && !isCIDR('10.0.0.1')",
        "url('https://a.example:8/b').getHostname() == 'a.example' && 'a12'.find('[0-9]+') == '12' && 'a'.matches('^a$')",
        r"'a-b'.matches(r'^[\w-]{1,253}$') && !matches('é', r'\w') && ''.matches('^$')",
        "type(self.namespace) == string && size(self.list) == 2",
        "!format.dns1123Label().validate(self.namespace).hasValue() && format.qualifiedName().validate('a b').value().size() > 0",
        "!format.named('dns1035LabelPrefix').value().validate('a-').hasValue() && !format.named('other').hasValue()",
        "url('https://a.example/?b=1&b=%32').getQuery() == {'b': ['1', '2']} && url('file:///a').getQuery() == {}",
        "ip('2001:db8::1').isGlobalUnicast() && ip('169.254.0.1').isLinkLocalUnicast() && ip('ff02::1').isLinkLocalMulticast()",
        "string(cidr('10.1.0.0/8').masked()) == '10.0.0.0/8' && string(ip('::1')) == '::1' && string('a') + string(1) == 'a1'",
        "duration(self.wait) == self.wait && timestamp(timestamp('2024-01-01T00:00:00Z')) < timestamp('2025-01-01T00:00:00Z')",
        "self.wait.getSeconds() == 90 && duration('2h1s').getHours() == 2 && self.list.last().value() == 2",
        "self.list.map(n, [n]).all(l, l[0] in self.list) && self.?namespace.optMap(n, n.size()).value() < 1.5",
    ] {
        let schema = json!({"type": "object", "properties": properties, RULES: [{"rule": rule}]});
        assert_eq!(Schema::faults(&definition(schema.clone())), []);
        assert_eq!(complaints(schema, json!({"a-b": 2, "namespace": "n", "list": [1, 2], "wait": "1m30s"}), None), "");
    }
}

#[test]
fn sets_and_keyed_lists_are_equal_in_any_order() {
    let list = |sort| json!({"type": "array", "items": {"type": "integer"}, "x-kubernetes-list-type": sort});
    let properties = json!({"set": list("set"), "atomic": list("atomic"), "keyed": keyed_list()});
    let schema = json!({"type": "object", "properties": properties, RULES: [{"rule": "self == oldSelf"}]});
    let old = json!({"set": [1, 2], "atomic": [1, 2], "keyed": [{"k": "a"}, {"k": "b"}]});
    for (field, value, is_equal) in [
        ("set", json!([2, 1]), true),
        ("keyed", json!([{"k": "b"}, {"k": "a"}]), true),
        ("set", json!([2, 3]), false),
        ("atomic", json!([2, 1]), false),
    ] {
        let mut new = old.clone();
        new[field] = value;
        assert_eq!(complaints(schema.clone(), new.clone(), Some(old.clone())).is_empty(), is_equal, "{new}");
    }
}

#[test]
fn a_rule_that_cannot_mean_what_it_says_refuses_a_new_definition_only() {
    let item = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    let properties = json!({"n": {"type": "integer"}, "list": {"type": "array", "items": item}});
    let with = |rule: Value| json!({"type": "object", "properties": properties, RULES: [rule]});
    let paired = json!({"type": "array", "items": {"type": "string", RULES: [{"rule": "self == oldSelf"}]}});
    for (schema, wanted) in [
        (with(json!({"rule": "self.n == true"})), "no matching overload for '_==_' applied to '(int, bool)'"),
        (with(json!({"rule": "self.list.all(i, i.n > 'a')"})), "applied to '(int, string)'"),
        (with(json!({"rule": "self.list.exists(i, i.m > 0)"})), "undefined field 'm'"),
        (with(json!({"rule": "self.list[0].n.m > 0"})), "type 'int' does not support field selection"),
        (with(json!({"rule": "n > 0"})), "undeclared reference to 'n'"),
        (with(json!({"rule": "self.n + 1"})), "must evaluate to a bool"),
        (with(json!({"rule": "'a'.matches('(')"})), "invalid matches argument"),
        (with(json!({"rule": "true", "messageExpression": "self.n"})), "must evaluate to a string"),
        (with(json!({"rule": "true", "fieldPath": ".m"})), "must be a valid path"),
        (with(json!({"rule": "true", "reason": "Bad"})), "reason: Unsupported value"),
        (with(json!({"rule": "true", "optionalOldSelf": true})), "may not be set if oldSelf is not used"),
        (paired, "oldSelf cannot be used on the uncorrelatable portion"),
    ] {
        let faults = Schema::faults(&definition(schema.clone()));
        assert!(faults.iter().any(|fault| fault.to_string().contains(wanted)), "{wanted}: {faults:?}");
        assert!(compiled(schema).is_ok());
    }
}

#[test]
fn a_field_path_tells_keys_from_properties() {
    let properties = json!({"a.b": {"type": "object", "additionalProperties": {"type": "string"}}});
    let rule = json!({"rule": "false", "fieldPath": "['a.b'].key", "reason": "FieldValueRequired", "message": "no"});
    let schema = json!({"type": "object", "properties": properties, RULES: [rule]});
    assert_eq!(complaints(schema, json!({}), None), "spec.a.b[key]: Required value: no");
}

#[test]
fn the_deepest_rule_that_compiles_runs_on_an_ordinary_stack() {
    let schema = |terms| json!({"type": "integer", RULES: [{"rule": format!("self{} > 0", "+1".repeat(terms))}]});
    let deepest = (1..60).rev().find(|&terms| compiled(schema(terms)).is_ok()).unwrap();
    assert!(deepest > 40 && Schema::faults(&definition(schema(deepest))).is_empty());
    assert_eq!(complaints(schema(deepest), json!(1), None), "");
}

#[test]
fn a_costly_rule_is_cut_short() {
    let schema = json!({"type": "array", "items": {"type": "integer"}, RULES: [{"rule": "self.all(a, self.all(b, 0 in self))"}]});
    assert!(complaints(schema, (0..5000).collect(), None).contains("running out of cost budget"));
}

#[test]
fn a_schema_that_cannot_be_kept_is_refused_with_its_place() {
    let rule =
        |rule: String| json!({"type": "object", "properties": {"a": {"type": "integer"}}, RULES: [{"rule": rule}]});
    let cases = [
        (json!({}), "spec.validation.openAPIV3Schema.properties[spec].type: Required value"),
        (json!({"type": "array"}), "properties[spec].items: Required value"),
        (json!({"type": "integer", "default": "x"}), "properties[spec].default: Invalid value"),
        (json!({"type": "object", "default": {"x": 1}}), "must not have unknown fields"),
        (json!({"type": "string", "pattern": "("}), "must be a valid regular expression"),
        (json!({"type": "string", "$ref": "#/x"}), "$ref is not supported"),
        (json!({"type": "string", "anyOf": [{"default": "x"}]}), "anyOf[0].default: Forbidden"),
        (rule("self.b == 1".into()), "undefined field 'b'"),
        (rule("nope(self)".into()), "undeclared reference to 'nope'"),
        (rule("self.a.nope()".into()), "undeclared reference to 'nope'"),
        (rule("self.a ==".into()), "compilation failed"),
        (rule(format!("{}1{}", "(".repeat(4000), ")".repeat(4000))), "compilation failed"),
        (rule(format!("1{}", "+1".repeat(4000))), "compilation failed"),
        (rule(format!("self{}", ".a".repeat(4000))), "compilation failed"),
        (rule(format!("{}true", "!-".repeat(4000))), "compilation failed"),
    ];
    for (schema, wanted) in cases {
        let refusal = compiled(schema).unwrap_err()[0].to_string();
        assert!(refusal.contains(wanted), "{refusal}");
    }
}

#[test]
fn appliers_share_a_keyed_list() {
    let schema = compiled(keyed_list()).unwrap();
    let writer = |manager| Writer { manager, subresource: "", separate_status: false, time: "2025-01-01T00:00:00Z" };
    let live = schema.apply(None, widget(json!([{"k": "a", "v": 1}])), writer("first"), false).unwrap();
    let live = schema.apply(Some(&live), widget(json!([{"k": "b"}])), writer("second"), false).unwrap();
    assert_eq!(live["spec"], json!([{"k": "a", "v": 1}, {"k": "b"}]));
    let conflict = schema.apply(Some(&live), widget(json!([{"k": "a", "v": 2}])), writer("second"), false).unwrap_err();
    assert!(conflict.to_string().ends_with(r#".spec[k="a"].v"#), "{conflict}");
}
