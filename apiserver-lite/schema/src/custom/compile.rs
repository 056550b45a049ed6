//! Reads a definition's schema, and refuses one that is not structural.

use serde_json::Value;

use super::formats::pattern;
use super::rules::Rule;
use super::{Check, Node, Type, prune, validate};
use crate::Violation;
use crate::path::Path;
use crate::shape::Identity;

const LIST_TYPE: &str = "x-kubernetes-list-type";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const MAP_TYPE: &str = "x-kubernetes-map-type";
const RULES: &str = "x-kubernetes-validations";
const UNSUPPORTED: [&str; 7] =
    ["$ref", "$schema", "additionalItems", "definitions", "dependencies", "id", "patternProperties"];
/// What says how a value is built, and so has no place under `allOf`, `anyOf`, `oneOf` or `not`.
const STRUCTURE: [&str; 8] = [
    "additionalProperties",
    "default",
    "nullable",
    "x-kubernetes-embedded-resource",
    LIST_TYPE,
    LIST_KEYS,
    MAP_TYPE,
    RULES,
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Root,
    Field,
    Item,
    /// Under `allOf`, `anyOf`, `oneOf` or `not`.
    Constraint,
}

pub(super) fn root(source: &Value, path: &str) -> Result<Node, Vec<Violation>> {
    let mut compiler = Compiler(Vec::new());
    let root = compiler.node(source, path, Place::Root);
    compiler.0.sort_by(|left, right| left.field.cmp(&right.field));
    if compiler.0.is_empty() { Ok(root) } else { Err(compiler.0) }
}

struct Compiler(Vec<Violation>);

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn strings(value: &Value) -> impl Iterator<Item = String> {
    list(value).iter().filter_map(Value::as_str).map(str::to_owned)
}

impl Compiler {
    fn node(&mut self, source: &Value, path: &str, place: Place) -> Node {
        let before = self.0.len();
        self.refuse_keywords(source, path, place);
        let within = |own| if place == Place::Constraint { place } else { own };
        let mut node = Node {
            ty: self.ty(source, path, place),
            format: source["format"].as_str().map(str::to_owned),
            nullable: source["nullable"] == true || place == Place::Constraint,
            preserves_unknown: source["x-kubernetes-preserve-unknown-fields"] == true,
            is_resource: source["x-kubernetes-embedded-resource"] == true || place == Place::Root,
            atomic: self.choice(source, path, MAP_TYPE, &["atomic", "granular"]) == Some("atomic"),
            default: source.get("default").cloned(),
            checks: self.checks(source, path),
            ..Node::default()
        };
        for (name, property) in source["properties"].as_object().into_iter().flatten() {
            node.properties
                .insert(name.clone(), self.node(property, &format!("{path}.properties[{name}]"), within(Place::Field)));
        }
        node.elements = match (&source["items"], &source["additionalProperties"]) {
            (items @ Value::Object(_), _) => {
                Some(Box::new(self.node(items, &format!("{path}.items"), within(Place::Item))))
            }
            (_, values @ Value::Object(_)) => {
                Some(Box::new(self.node(values, &format!("{path}.additionalProperties"), within(Place::Field))))
            }
            (_, Value::Bool(true)) => Some(Box::new(Node { nullable: true, ..Node::default() })),
            _ => None,
        };
        if node.ty == Type::Array && node.elements.is_none() && place != Place::Constraint {
            self.0.push(Violation::required(format!("{path}.items"), "must be specified"));
        }
        node.identity = self.identity(source, path, &node);
        // Rules and defaults are held against the schema, which must be sound first.
        if self.0.len() == before {
            self.add_rules(source, path, &mut node);
            self.check_default(path, &node);
        }
        node
    }

    fn refuse_keywords(&mut self, source: &Value, path: &str, place: Place) {
        let mut forbid = |keyword: &str, applies: bool, why: &str| {
            if applies && source.get(keyword).is_some() {
                self.0.push(Violation::forbidden(format!("{path}.{keyword}"), why));
            }
        };
        UNSUPPORTED.into_iter().for_each(|keyword| forbid(keyword, true, &format!("{keyword} is not supported")));
        STRUCTURE
            .into_iter()
            .for_each(|keyword| forbid(keyword, place == Place::Constraint, "must be undefined to be structural"));
        forbid(
            "uniqueItems",
            source["uniqueItems"] == true,
            "uniqueItems cannot be set to true since the runtime complexity becomes quadratic",
        );
        forbid("items", source["items"].is_array(), "items must be a schema object and not an array");
        let both = source.get("properties").is_some() && source["additionalProperties"] != true;
        forbid("additionalProperties", both, "additionalProperties and properties are mutual exclusive");
        forbid("additionalProperties", place == Place::Root, "must not be used at the root");
        forbid("nullable", place == Place::Root, "nullable cannot be true at the root");

        let mut metadata = source["properties"]["metadata"]["properties"].as_object().into_iter().flatten();
        if place == Place::Root && metadata.any(|(name, _)| name != "name" && name != "generateName") {
            let why =
                "must not specify anything other than name and generateName, but metadata is implicitly specified";
            self.0.push(Violation::forbidden(format!("{path}.properties[metadata]"), why));
        }
    }

    fn choice<'a>(&mut self, source: &'a Value, path: &str, keyword: &str, choices: &[&str]) -> Option<&'a str> {
        let chosen = source[keyword].as_str()?;
        if !choices.contains(&chosen) {
            let choices: Vec<_> = choices.iter().map(|&choice| choice.into()).collect();
            self.0.push(Violation::unsupported(format!("{path}.{keyword}"), &source[keyword], &choices));
        }
        Some(chosen)
    }

    fn ty(&mut self, source: &Value, path: &str, place: Place) -> Type {
        const TYPES: [Type; 6] = [Type::Array, Type::Boolean, Type::Integer, Type::Number, Type::Object, Type::String];
        if source["x-kubernetes-int-or-string"] == true {
            return Type::IntOrString;
        }
        let name = self.choice(source, path, "type", &TYPES.map(Type::name));
        let path = format!("{path}.type");
        let required = |place| Violation::required(&path, format_args!("must not be empty {place}"));
        self.0.extend(match (name, place) {
            (None, _) if source["x-kubernetes-preserve-unknown-fields"] == true => None,
            (None, Place::Root) => Some(required("at the root")),
            (None, Place::Field) => Some(required("for specified object fields")),
            (None, Place::Item) => Some(required("for specified array items")),
            (Some(name), Place::Root) if name != "object" => {
                Some(Violation::invalid(&path, &name.into(), "must be object at the root"))
            }
            _ => None,
        });
        let untyped = if place == Place::Root { Type::Object } else { Type::Any };
        TYPES.into_iter().find(|ty| Some(ty.name()) == name).unwrap_or(untyped)
    }

    fn checks(&mut self, source: &Value, path: &str) -> Vec<Check> {
        let mut checks: Vec<_> = strings(&source["required"]).map(Check::Required).collect();
        let size = |keyword: &str| source[keyword].as_u64().and_then(|size| usize::try_from(size).ok());
        checks.extend(source["multipleOf"].as_f64().map(Check::MultipleOf));
        checks.extend(
            source["minimum"]
                .as_f64()
                .map(|limit| Check::Minimum { limit, exclusive: source["exclusiveMinimum"] == true }),
        );
        checks.extend(
            source["maximum"]
                .as_f64()
                .map(|limit| Check::Maximum { limit, exclusive: source["exclusiveMaximum"] == true }),
        );
        for (ty, measure) in [(Type::String, "Length"), (Type::Array, "Items"), (Type::Object, "Properties")] {
            checks.extend(size(&format!("max{measure}")).map(|size| Check::Longest(ty, size)));
            checks.extend(size(&format!("min{measure}")).map(|size| Check::Shortest(ty, size)));
        }
        match source["pattern"].as_str().map(pattern) {
            Some(Ok(compiled)) => {
                checks.push(Check::Pattern(compiled, source["pattern"].as_str().unwrap_or_default().into()))
            }
            Some(Err(error)) => {
                let why = format!("must be a valid regular expression, but isn't: {error}");
                self.0.push(Violation::invalid(format!("{path}.pattern"), &source["pattern"], why));
            }
            None => {}
        }
        checks.extend(source["enum"].as_array().cloned().map(Check::Enum));
        for (keyword, check) in
            [("allOf", Check::AllOf as fn(_) -> _), ("anyOf", Check::AnyOf), ("oneOf", Check::OneOf)]
        {
            let compile = |(index, part)| self.node(part, &format!("{path}.{keyword}[{index}]"), Place::Constraint);
            checks
                .extend(source[keyword].as_array().map(|parts| check(parts.iter().enumerate().map(compile).collect())));
        }
        checks.extend(
            source.get("not").map(|not| Check::NoneOf(vec![self.node(not, &format!("{path}.not"), Place::Constraint)])),
        );
        checks.shrink_to_fit();
        checks
    }

    fn identity(&mut self, source: &Value, path: &str, node: &Node) -> Identity {
        let keys: Vec<_> = strings(&source[LIST_KEYS]).collect();
        match self.choice(source, path, LIST_TYPE, &["atomic", "set", "map"]) {
            Some("set") => Identity::Set,
            Some("map") => {
                if keys.is_empty() {
                    self.0.push(Violation::required(
                        format!("{path}.{LIST_KEYS}"),
                        format_args!("must not be empty if {LIST_TYPE} is map"),
                    ));
                }
                let required: Vec<_> = strings(&source["items"]["required"]).collect();
                for key in &keys {
                    let property = node.elements.as_ref().and_then(|items| items.properties.get(key));
                    match property.filter(|property| !matches!(property.ty, Type::Object | Type::Array)) {
                        None => {
                            let why = "entries must all be names of item properties with a scalar type";
                            self.0.push(Violation::invalid(format!("{path}.{LIST_KEYS}"), &source[LIST_KEYS], why));
                        }
                        Some(Node { default: None, .. }) if !required.contains(key) => {
                            let why = format!(
                                "this property is in {LIST_KEYS}, so it must have a default or be a required property"
                            );
                            self.0.push(Violation::required(format!("{path}.items.properties[{key}].default"), why));
                        }
                        Some(_) => {}
                    }
                }
                Identity::Keys(keys)
            }
            _ => Identity::Atomic,
        }
    }

    fn add_rules(&mut self, source: &Value, path: &str, node: &mut Node) {
        for (index, rule) in list(&source[RULES]).iter().enumerate() {
            match Rule::compile(rule, node, &format!("{path}.{RULES}[{index}]")) {
                Ok(rule) => node.rules.push(rule),
                Err(violation) => self.0.push(violation),
            }
        }
        node.has_rules = !node.rules.is_empty()
            || node.properties.values().chain(node.elements.as_deref()).any(|child| child.has_rules);
    }

    fn check_default(&mut self, path: &str, node: &Node) {
        let Some(mut default) = node.default.clone() else { return };
        let (path, mut unknown) = (format!("{path}.default"), Vec::new());
        match prune::prune_and_default(node, &mut default, &Path::ROOT, &mut unknown) {
            Err(error) => self.0.push(Violation::invalid(path, &default, error)),
            Ok(()) if !unknown.is_empty() => {
                self.0.push(Violation::invalid(path, &default, "must not have unknown fields"))
            }
            Ok(()) => self.0.extend(validate::validate(node, &default, None).into_iter().take(1).map(|violation| {
                let field =
                    if violation.field == "<nil>" { path.clone() } else { format!("{path}.{}", violation.field) };
                Violation { field, ..violation }
            })),
        }
    }
}
