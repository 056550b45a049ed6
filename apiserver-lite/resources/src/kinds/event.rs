//! Events, in the core group and in `events.k8s.io`. Both are stored in the core form.

use keelson_conventions::names;
use serde_json::Value;

use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::resource::View;
use crate::rules::{Rules, Selectable};
use crate::table::{Printer, Row, UNKNOWN, computed, counted, text};

const MAX_NOTE_BYTES: usize = 1024;
const MAX_WORD_BYTES: usize = 128;

/// Each field's name in the core group, and in `events.k8s.io`.
const RENAMED: [(&str, &str); 7] = [
    ("involvedObject", "regarding"),
    ("message", "note"),
    ("source", "deprecatedSource"),
    ("firstTimestamp", "deprecatedFirstTimestamp"),
    ("lastTimestamp", "deprecatedLastTimestamp"),
    ("count", "deprecatedCount"),
    ("reportingComponent", "reportingController"),
];

pub(crate) const VIEW: View = View {
    of: "events",
    api_version: "v1",
    to_stored: |event| {
        RENAMED.iter().for_each(|(core, new)| event.rename(new, core));
        ["reportingComponent", "reportingInstance"].iter().for_each(|always_there| event.fill(always_there, ""));
    },
    from_stored: |event| {
        RENAMED.iter().for_each(|(core, new)| event.rename(core, new));
        event.map("").retain(|_, value| *value != "");
    },
};

pub(crate) static CORE: Rules = Rules {
    name: names::path_segment,
    validate: validate_core,
    selectable: &[
        Selectable::path("involvedObject.kind"),
        Selectable::path("involvedObject.namespace"),
        Selectable::path("involvedObject.name"),
        Selectable::path("involvedObject.uid"),
        Selectable::path("involvedObject.apiVersion"),
        Selectable::path("involvedObject.resourceVersion"),
        Selectable::path("involvedObject.fieldPath"),
        Selectable::path("reason"),
        Selectable::path("reportingComponent"),
        Selectable { name: "source", paths: ["source.component", "reportingComponent"], absent: "" },
        Selectable::path("type"),
    ],
    columns: COLUMNS,
    ..Rules::PLAIN
};

pub(crate) static EVENTS: Rules = Rules {
    validate: validate_new,
    selectable: &[
        Selectable::path("regarding.kind"),
        Selectable::path("regarding.namespace"),
        Selectable::path("regarding.name"),
        Selectable::path("regarding.uid"),
        Selectable::path("regarding.apiVersion"),
        Selectable::path("regarding.resourceVersion"),
        Selectable::path("regarding.fieldPath"),
        Selectable::path("reason"),
        Selectable::path("reportingController"),
        Selectable::path("type"),
    ],
    columns: COLUMNS,
    ..Rules::PLAIN
};

const COLUMNS: &[Printer] = &[
    computed("Last Seen", |row| seen(row, &[row.at("series.lastObservedTime"), either(row, "lastTimestamp")])),
    text("Type", "type"),
    text("Reason", "reason"),
    computed("Object", |row| subject(either(row, "involvedObject"))),
    computed("Subobject", |row| either(row, "involvedObject").shown("fieldPath")).wide(),
    computed("Source", |row| source(row)).wide(),
    computed("Message", |row| either(row, "message").text("").trim().into()),
    computed("First Seen", |row| seen(row, &[])).wide(),
    counted("Count", |row| row.int("series.count").max(either(row, "count").int("")).max(1).into())
        .typed("string")
        .wide(),
    crate::table::NAME.wide(),
];

/// A field by its core name, from an event in either form.
fn either<'a>(event: &'a Value, core: &str) -> &'a Value {
    let renamed = RENAMED.iter().find(|(name, new)| *name == core && event.has(new));
    &event[renamed.map_or(core, |(_, new)| new)]
}

/// The age of the first of `times` that is set, or else of the event's first sighting.
fn seen(event: &Row, times: &[&Value]) -> String {
    let first = [either(event, "firstTimestamp"), event.at("eventTime")];
    times.iter().chain(&first).find_map(|time| time.time("")).map_or(UNKNOWN.into(), |time| event.since(time))
}

fn subject(reference: &Value) -> String {
    let kind = reference.text("kind").to_lowercase();
    if reference.lacks("name") { kind } else { format!("{kind}/{}", reference.text("name")) }
}

fn source(event: &Value) -> String {
    let part = |old: &str, new: &str| either(event, "source")[old].as_str().unwrap_or(either(event, new).text(""));
    match (part("component", "reportingComponent"), part("host", "reportingInstance")) {
        (component, "") => component.into(),
        (component, host) => format!("{component}, {host}"),
    }
}

fn validate_core(event: &Field) {
    let home = event.field("involvedObject.namespace");
    let agrees = match home.str() {
        "" => event.namespace() == "default" || event.has("eventTime") && event.namespace() == "kube-system",
        namespace => namespace == event.namespace() || event.has("eventTime"),
    };
    if !agrees {
        home.invalid("does not match event.namespace");
    }
    if event.has("eventTime") {
        reporter(event, "reportingComponent", "message");
    }
}

fn reporter(event: &Field, controller: &str, note: &str) {
    event.field(controller).require_shaped(names::qualified_name);
    for word in ["reportingInstance", "action", "reason"].map(|path| event.field(path)) {
        word.require();
        word.at_most_bytes(MAX_WORD_BYTES);
    }
    event.field(note).at_most_bytes(MAX_NOTE_BYTES);
}

fn validate_new(event: &Field) {
    if let Some(series) = event.present("series") {
        if series.int("count") < 2 {
            series.field("count").invalid("should be at least 2");
        }
        series.field("lastObservedTime").require();
    }
    if event.is_update() {
        let fixed = ["reason", "type", "eventTime", "action", "related", "reportingInstance"];
        return RENAMED.iter().map(|(_, new)| new).chain(&fixed).for_each(|path| event.field(path).immutable());
    }
    event.field("eventTime").require();
    if !matches!(event.text("type"), "Normal" | "Warning") {
        event.field("type").invalid(format_args!("has invalid value: {}", event.text("type")));
    }
    reporter(event, "reportingController", "note");
    let deprecated = RENAMED.iter().filter(|(_, new)| new.starts_with("deprecated"));
    deprecated.filter_map(|(_, new)| event.filled(new)).for_each(|field| field.invalid_as("", "needs to be unset"));
}
