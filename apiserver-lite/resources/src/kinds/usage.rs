//! The `metrics.k8s.io` group: what nodes and pods use. These rows have no schema, as nothing is ever written to them.

use std::sync::LazyLock;

use keelson_conventions::Quantity;

use crate::json::Json;
use crate::resource::{Resource, Storage};
use crate::rules::Rules;
use crate::table::{Row, computed, text};

static USAGE: Rules = Rules {
    columns: &[
        computed("cpu", |row| total(row, "usage.cpu")),
        computed("memory", |row| total(row, "usage.memory")),
        text("Window", "window"),
    ],
    ..Rules::PLAIN
};

/// The rows for NodeMetrics and PodMetrics.
pub fn measured() -> &'static [Resource] {
    static ROWS: LazyLock<[Resource; 2]> = LazyLock::new(|| {
        [("NodeMetrics", "nodes", false), ("PodMetrics", "pods", true)].map(|(kind, plural, namespaced)| {
            let mut row = Resource::new("metrics.k8s.io/v1beta1", kind, plural, &USAGE);
            (row.storage, row.namespaced) = (Storage::Measured, namespaced);
            row
        })
    });
    &*ROWS
}

/// A node's own figure, or the sum over a pod's containers.
fn total(row: &Row, path: &str) -> String {
    let parts = row.items("containers").iter().chain([row.object]).filter_map(|part| part.quantity(path));
    parts.reduce(|sum, part| sum + part).unwrap_or(Quantity::ZERO).to_string()
}
