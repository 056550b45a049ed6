//! Results as SVG charts: latency distributions, scaling curves and the waterfall of a pod's start.

use std::collections::BTreeSet;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::figure::{Figure, Measure};
use super::results::{Observed, Results};
use super::statistics::{median, quantile};
use super::table::{MANY_SAMPLES, number};

const SIZE: (u32, u32) = (560, 340);
const TITLE: (&str, u32) = ("sans-serif", 19);
const TEXT: (&str, u32) = ("sans-serif", 15);
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

pub(super) struct Chart {
    pub(super) title: String,
    pub(super) svg: String,
}

type Points = Vec<(f64, f64)>;

pub(super) fn all(results: &Results) -> anyhow::Result<Vec<Chart>> {
    let measures = Vec::from_iter(results.measures().into_iter().filter(|measure| !measure.figure.is_phase()));
    let mut charts = Vec::new();
    for figure in BTreeSet::from_iter(measures.iter().map(|measure| &measure.figure)) {
        let loads = Vec::from_iter(measures.iter().copied().filter(|measure| measure.figure == *figure));
        charts.extend(loads.last().map(|heaviest| distribution(results, heaviest)).transpose()?.flatten());
        if loads.len() > 1 {
            charts.extend(scaling(results, figure, &loads)?);
        }
    }
    for cluster in &results.clusters {
        charts.extend(waterfall(cluster)?);
    }
    Ok(charts)
}

fn distribution(results: &Results, measure: &Measure) -> anyhow::Result<Option<Chart>> {
    let curve = |cluster: &Observed| {
        let samples =
            cluster.series(measure).map(|series| series.samples()).filter(|samples| samples.len() >= MANY_SAMPLES);
        let points = |samples: Vec<f64>| {
            (0..100).map(|percent| (quantile(&samples, f64::from(percent) / 100.0), percent.into())).collect()
        };
        samples.map(points).unwrap_or_default()
    };
    lines(results, measure.to_string(), [measure.figure.unit(), "% of samples at most this"], curve)
}

fn scaling(results: &Results, figure: &Figure, loads: &[&Measure]) -> anyhow::Result<Option<Chart>> {
    let curve = |cluster: &Observed| {
        loads
            .iter()
            .filter_map(|measure| Some((measure.load?.into(), median(&cluster.series(measure)?.samples()))))
            .collect()
    };
    lines(results, format!("{figure} by number of {}", figure.counted()), [figure.counted(), figure.unit()], curve)
}

fn lines(
    results: &Results,
    title: String,
    axes: [&str; 2],
    curve: impl Fn(&Observed) -> Points,
) -> anyhow::Result<Option<Chart>> {
    let curves = Vec::from_iter(results.clusters.iter().map(curve));
    let (right, top) = curves.iter().flatten().fold((0.0, 0.0), |(right, top), (x, y)| (x.max(right), y.max(top)));
    if right <= 0.0 || top <= 0.0 {
        return Ok(None);
    }
    draw(title, |area, title| {
        let mut builder = ChartBuilder::on(area);
        builder.caption(title, TITLE).margin(12).x_label_area_size(42).y_label_area_size(58);
        // The room on the right is for the legend.
        let mut chart = builder.build_cartesian_2d(0.0..right * 1.5, 0.0..top * 1.05)?;
        let tick = |value: &f64| if value.fract() == 0.0 { value.to_string() } else { number(*value) };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(axes[0]).y_desc(axes[1]).x_labels(7).y_labels(6).x_label_formatter(&tick).y_label_formatter(&tick);
        mesh.label_style(TEXT).bold_line_style(GRID).max_light_lines(0).draw()?;
        for ((cluster, points), colour) in results.clusters.iter().zip(&curves).zip(COLOURS.iter().cycle()) {
            if !points.is_empty() {
                let line = chart.draw_series(LineSeries::new(points.iter().copied(), colour.stroke_width(2)))?;
                line.label(&cluster.label)
                    .legend(|(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(3)));
            }
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font(TEXT)
            .background_style(WHITE.mix(0.85))
            .draw()?)
    })
    .map(Some)
}

fn waterfall(cluster: &Observed) -> anyhow::Result<Option<Chart>> {
    let mut phases = Vec::from_iter(cluster.series.iter().filter_map(|begins| {
        let Figure::PhaseBegins(name) = &begins.measure.figure else { return None };
        let takes = cluster.series(&Figure::PhaseTakes(name.clone()).into())?;
        Some((name, median(&begins.samples()), median(&takes.samples())))
    }));
    phases.sort_by(|a, b| a.1.total_cmp(&b.1));
    let end = phases.iter().map(|(_, begins, takes)| begins + takes).fold(0.0, f64::max);
    if end <= 0.0 {
        return Ok(None);
    }
    draw(format!("A pod's start on {}, medians", cluster.label), |area, title| {
        let mut builder = ChartBuilder::on(area);
        builder.caption(title, TITLE).margin(12).x_label_area_size(42);
        let mut chart = builder.build_cartesian_2d(0.0..end * 1.35, phases.len() as f64..0.0)?;
        let tick = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .x_desc("ms")
            .x_label_formatter(&tick)
            .label_style(TEXT)
            .bold_line_style(GRID)
            .max_light_lines(0)
            .draw()?;
        for (row, (name, begins, takes)) in phases.iter().enumerate() {
            // A moment gets a sliver, so that it can be seen.
            let (row, ends) = (row as f64, begins + takes.max(end / 300.0));
            chart.draw_series([Rectangle::new([(*begins, row + 0.15), (ends, row + 0.85)], COLOURS[1].filled())])?;
            chart.draw_series([Text::new(
                format!("{name} {}", number(*takes)),
                (ends + end / 80.0, row + 0.3),
                TEXT,
            )])?;
        }
        Ok(())
    })
    .map(Some)
}

fn draw(
    title: String,
    paint: impl FnOnce(&DrawingArea<SVGBackend, Shift>, &str) -> anyhow::Result<()>,
) -> anyhow::Result<Chart> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    paint(&area, &title)?;
    area.present()?;
    drop(area);
    Ok(Chart { title, svg })
}
