//! Which objects a list, a watch or a collection's deletion is about.

use std::{str::FromStr, sync::Arc};

use keelson_conventions::Selector;
use keelson_resources::{Resource, Storage};
use serde_json::Value;

use super::{Call, view::View};
use crate::{
    catalog::Kind,
    http::{query::Query, target::Verb},
    json::Json,
    status::{Result, Status},
    store::{Key, Object, PODS, Selectable, Snapshot, Topic},
};

const NAME: &str = "metadata.name";
const NAMESPACE: &str = "metadata.namespace";
const NODE: &str = "spec.nodeName";

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct FieldSelector(Vec<Term>);

#[derive(Debug, PartialEq, Eq)]
struct Term {
    field: String,
    equal: bool,
    value: String,
}

impl FieldSelector {
    /// The selector of a request, which is empty for a verb that takes none.
    pub(crate) fn of(verb: Verb, query: &Query) -> Result<Self> {
        let selects = matches!(verb, Verb::List | Verb::Watch | Verb::DeleteCollection);
        query.get("fieldSelector").filter(|_| selects).unwrap_or_default().parse()
    }

    /// The value that a field must have, if the selector demands one.
    pub(crate) fn exactly(&self, field: &str) -> Option<&str> {
        self.0.iter().find(|term| term.equal && term.field == field).map(|term| term.value.as_str())
    }
}

impl FromStr for FieldSelector {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        let mut escaped = false;
        let terms = text.split(|character| {
            let ends = character == ',' && !escaped;
            escaped = character == '\\' && !escaped;
            ends
        });
        let unclear = |term| Status::bad_request(format!("invalid selector: '{text}'; can't understand '{term}'"));
        let parse = |term| Term::parse(term).ok_or_else(|| unclear(term));
        terms.filter(|term| !term.is_empty()).map(parse).collect::<Result<_>>().map(Self)
    }
}

impl Term {
    fn parse(term: &str) -> Option<Self> {
        let (left, right) = term.split_once('=')?;
        let (field, equal, escaped) = match left.strip_suffix('!') {
            Some(field) => (field, false, right),
            None => (left, true, right.strip_prefix('=').unwrap_or(right)),
        };
        let (mut value, mut characters) = (String::new(), escaped.chars());
        while let Some(character) = characters.next() {
            value.push(match character {
                '\\' => characters.next().filter(|next| matches!(next, '\\' | ',' | '='))?,
                '=' => return None,
                other => other,
            });
        }
        Some(Self { field: field.trim().to_owned(), equal, value })
    }
}

pub(super) struct Selection {
    kind: Arc<Kind>,
    namespace: String,
    labels: Selector,
    fields: FieldSelector,
    /// The terms that can be judged only once a webhook has converted the object.
    converted_fields: Vec<Term>,
}

impl Selection {
    pub(super) fn of(call: &Call) -> Result<Self> {
        let labels = call.query.get("labelSelector").unwrap_or_default().parse().map_err(Status::bad_request)?;
        let mut fields: FieldSelector = call.query.get("fieldSelector").unwrap_or_default().parse()?;
        let supported = |field: &str| matches!(field, NAME | NAMESPACE) || call.resource().selects_on(field);
        if let Some(term) = fields.0.iter().find(|term| !supported(&term.field)) {
            return Err(Status::bad_request(format!("field label not supported: {}", term.field)));
        }
        if !call.name.is_empty() {
            fields.0.push(Term { field: NAME.into(), equal: true, value: call.name.clone() });
        }
        let is_converted =
            |term: &mut Term| call.kind.converter().is_some() && !matches!(&*term.field, NAME | NAMESPACE);
        let converted_fields = fields.0.extract_if(.., is_converted).collect();
        Ok(Self { kind: Arc::clone(&call.kind), namespace: call.namespace.clone(), labels, fields, converted_fields })
    }

    /// For the server's own reads.
    pub(super) fn new(kind: Arc<Kind>, namespace: &str, name: Option<&str>, labels: Selector) -> Self {
        let named = name.map(|name| Term { field: NAME.into(), equal: true, value: name.into() });
        let fields = FieldSelector(Vec::from_iter(named));
        Self { kind, namespace: namespace.into(), labels, fields, converted_fields: Vec::new() }
    }

    pub(super) fn takes_all(&self) -> bool {
        self.labels.is_empty() && self.fields.0.is_empty() && self.converted_fields.is_empty()
    }

    /// Whether objects must pass a conversion webhook. Metadata is served without, so that garbage is still collected
    /// while one is down.
    pub(super) fn needs_conversion(&self, view: &View) -> bool {
        self.kind.converter().is_some() && (view.shows_content() || !self.converted_fields.is_empty())
    }

    pub(super) fn matches_converted(&self, object: &Object) -> bool {
        self.converted_fields.iter().all(|term| self.field_is(object, &term.field, &term.value) == term.equal)
    }

    /// The matching objects in key order, beginning after a key.
    pub(super) fn select<'a>(
        &'a self,
        snapshot: &'a Snapshot,
        after: Option<Key>,
    ) -> impl Iterator<Item = &'a Arc<Object>> {
        let placed = after.is_none() && self.kind.resource.namespaced != self.namespace.is_empty();
        // Kubelets and `kubectl wait` ask for one object by name, or for one node's pods, which takes no scan.
        let candidates: Box<dyn Iterator<Item = _> + Send> = match (self.fields.exactly(NAME), self.node()) {
            (Some(name), _) if placed => Box::new(snapshot.get(&Key::new(&self.namespace, name)).into_iter()),
            (_, Some(node)) => Box::new(snapshot.on_node(node, after)),
            _ => Box::new(snapshot.after(&self.namespace, after)),
        };
        candidates.filter(|object| self.matches(object))
    }

    /// A part of the collection outside which nothing matches.
    pub(super) fn topic(&self) -> Option<Topic> {
        let named = self.fields.exactly(NAME).map(|name| Topic::Name(name.into()));
        named.or_else(|| self.node().map(|node| Topic::Node(node.into())))
    }

    fn node(&self) -> Option<&str> {
        self.fields.exactly(NODE).filter(|_| self.kind.collection() == PODS)
    }

    pub(super) fn matches(&self, object: &Object) -> bool {
        (self.namespace.is_empty() || object.key.namespace() == self.namespace)
            && self.fields.0.iter().all(|term| self.field_is(object, &term.field, &term.value) == term.equal)
            && (self.labels.is_empty()
                || self.labels.matches_with(|key| selectable(object, self.owner()).labels.get(key)))
    }

    fn field_is(&self, object: &Object, field: &str, value: &str) -> bool {
        let resource = &*self.kind.resource;
        match field {
            NAME => object.key.name() == value,
            NAMESPACE => object.key.namespace() == value,
            NODE if self.kind.collection() == PODS => **object.node() == *value,
            _ if !resource.custom && matches!(resource.storage, Storage::Own) => {
                selectable(object, Some(resource)).fields.get(field) == Some(value)
            }
            _ => resource.field(&self.kind.value(object), field) == value,
        }
    }

    /// The row whose fields are remembered on the objects. A custom resource's differ by version, so it has none.
    fn owner(&self) -> Option<&Resource> {
        let resource = &*self.kind.resource;
        match resource.storage {
            _ if resource.custom => None,
            Storage::View => keelson_resources::builtin().iter().find(|owner| {
                matches!(owner.storage, Storage::Own) && owner.qualified_name() == resource.storage_name()
            }),
            _ => Some(resource),
        }
    }
}

fn selectable<'a>(object: &'a Object, owner: Option<&Resource>) -> &'a Selectable {
    object.selectable(|value: &Value| {
        let labels = value["metadata"]["labels"].as_object().into_iter().flatten();
        let fields = owner
            .into_iter()
            .flat_map(|owner| owner.selectable_fields().map(|field| (field, owner.field(value, field))));
        Selectable {
            labels: labels.map(|(key, value)| (key.as_str(), value.text())).collect(),
            fields: fields.collect(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terms_are_split_and_unescaped() {
        let term = |field: &str, equal, value: &str| Term { field: field.into(), equal, value: value.into() };
        let parsed: FieldSelector = r"a=1,b==,c!=x\,y\=\\,".parse().unwrap();
        assert_eq!(parsed.0, [term("a", true, "1"), term("b", true, ""), term("c", false, r"x,y=\")]);
        assert_eq!((parsed.exactly("a"), parsed.exactly("c")), (Some("1"), None));
    }

    #[test]
    fn a_term_without_an_operator_or_with_a_stray_escape_is_refused() {
        for text in ["a", "a=b,c", r"a=\b", "a=b=c", "a=\\"] {
            assert_eq!(text.parse::<FieldSelector>().unwrap_err().code(), 400, "{text}");
        }
    }

    #[test]
    fn fuzz_field_selectors() {
        keelson_fuzz::fuzz(&[r"a=1,b==,c!=x\,y\=\\,".to_owned(), "spec.nodeName=n".to_owned()], |text| {
            text.parse::<FieldSelector>().inspect_err(|refusal| assert_eq!(refusal.code(), 400)).is_ok()
        });
    }
}
