//! Results as rows of text.

use super::figure::Measure;
use super::results::{Observed, Results};
use super::statistics::{Ratio, quantile};

/// A latency's tail is shown only where there are enough samples for it to mean something.
pub(super) const MANY_SAMPLES: usize = 10;

/// A heading and its rows.
pub(super) struct Table(pub(super) Vec<Vec<String>>);

impl Table {
    /// Each cluster's median, with its ratio to the first cluster's.
    pub(super) fn medians(results: &Results) -> Self {
        Self::by_measure(results, "Median (ratio to the first)", |cluster, measure| {
            let series = cluster.series(measure).filter(|_| !measure.figure.is_phase())?;
            let base = results
                .clusters
                .first()
                .filter(|first| first.label != cluster.label)
                .and_then(|first| first.series(measure));
            let base = base.map(|base| quantile(&base.samples(), 0.5)).filter(|base| *base > 0.0);
            let median = quantile(&series.samples(), 0.5);
            Some(
                number(median) + &base.map(|base| format!(" ({}×)", significant(median / base, 2))).unwrap_or_default(),
            )
        })
    }

    pub(super) fn tails(results: &Results) -> Self {
        Self::by_measure(results, "p50 / p90 / p99", |cluster, measure| {
            let samples = cluster.series(measure)?.samples();
            let shown =
                samples.len() >= MANY_SAMPLES && !matches!(measure.figure, super::figure::Figure::PhaseBegins(_));
            shown.then(|| [0.5, 0.9, 0.99].map(|share| number(quantile(&samples, share))).join(" / "))
        })
    }

    fn by_measure(results: &Results, corner: &str, cell: impl Fn(&Observed, &Measure) -> Option<String>) -> Self {
        let heading = [corner.into()].into_iter().chain(results.clusters.iter().map(|cluster| cluster.label.clone()));
        let rows = results.measures().into_iter().filter_map(|measure| {
            let cells = Vec::from_iter(results.clusters.iter().map(|cluster| cell(cluster, measure)));
            let row = [measure.to_string()]
                .into_iter()
                .chain(cells.iter().map(|cell| cell.clone().unwrap_or_else(|| "–".into())));
            cells.iter().any(Option::is_some).then(|| row.collect())
        });
        Self([heading.collect()].into_iter().chain(rows).collect())
    }

    /// Aligned, so that it reads as well in a terminal.
    pub(super) fn markdown(&self) -> String {
        let mut rows =
            Vec::from_iter(self.0.iter().map(|row| Vec::from_iter(row.iter().map(|cell| cell.replace('|', r"\|")))));
        let width =
            |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
        let widths = Vec::from_iter((0..).map_while(width));
        rows.insert(rows.len().min(1), widths.iter().map(|width| "-".repeat(*width)).collect());
        let line = |row: &Vec<String>| {
            row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} ")).collect::<String>() + "|\n"
        };
        rows.iter().map(line).collect()
    }
}

pub(super) fn number(value: f64) -> String {
    significant(value, 3)
}

/// Whole numbers keep all their digits.
fn significant(value: f64, digits: i32) -> String {
    let whole_digits = if value == 0.0 { digits } else { value.abs().log10().floor() as i32 + 1 };
    if value >= f64::MAX {
        "∞".into()
    } else {
        format!("{value:.*}", digits.saturating_sub(whole_digits).clamp(0, 6) as usize)
    }
}

impl Ratio {
    pub(super) fn interval_text(self) -> String {
        self.interval
            .map_or_else(|| "too few samples".into(), |(low, high)| format!("{} to {}", number(low), number(high)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::tests::example;

    #[test]
    fn numbers_have_three_significant_digits() {
        assert_eq!([0.0, 0.012345, 1.2345, 12.345, 12345.6].map(number), ["0", "0.0123", "1.23", "12.3", "12346"]);
    }

    #[test]
    fn each_cluster_is_set_against_the_first_and_gaps_are_shown() {
        let rows = Table::medians(&example()).0;
        assert_eq!(rows[1], ["Pod start (ms)", "622", "156 (0.25×)"]);
        assert_eq!(rows[5], ["Endpoint change, 1000 services (ms)", "410", "–"]);
        assert_eq!(Table::tails(&example()).markdown().lines().count(), 3);
    }
}
