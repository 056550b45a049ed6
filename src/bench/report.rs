//! Writes results out for people: tables in the terminal and in Markdown, one self-contained page, and its charts.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Context;
use html_escape::encode_text;

use super::charts::{self, Chart};
use super::results::Results;
use super::table::Table;

const STYLE: &str = "\
    body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 1160px; margin: 2em auto; padding: 0 1em }\
    .table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }\
    th, td { padding: .25em .9em; text-align: right; border-bottom: 1px solid #e4e4e4; white-space: nowrap }\
    th:first-child, td:first-child { text-align: left; padding-left: 0 }\
    figure { display: inline-block; margin: .5em 0; max-width: 100% } svg { max-width: 100%; height: auto }\
    .warning { background: #fff3cd; padding: .6em 1em }";

const INCOMPLETE: &str = "The run did not finish: these are the samples that it had taken.";

pub(super) fn publish(results: &Results, folder: &Path) -> anyhow::Result<()> {
    let (text, charts) = (markdown(results), charts::all(results)?);
    let write = || -> std::io::Result<()> {
        fs::write(folder.join("results.md"), &text)?;
        fs::write(folder.join("report.html"), page(results, &charts))?;
        fs::create_dir_all(folder.join("charts"))?;
        charts.iter().try_for_each(|chart| fs::write(folder.join("charts").join(file_name(&chart.title)), &chart.svg))
    };
    write().with_context(|| format!("cannot write the report in {}", folder.display()))?;
    println!("{text}\nThe report is {}.", folder.join("report.html").display());
    Ok(())
}

fn file_name(title: &str) -> String {
    let words = title.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    Vec::from_iter(words).join("-").to_ascii_lowercase() + ".svg"
}

/// What ran where, and what was left out.
fn notes(results: &Results) -> Vec<String> {
    let list = |facts: &BTreeMap<String, String>| {
        Vec::from_iter(facts.iter().map(|(name, value)| format!("{name}: {value}"))).join("; ")
    };
    let clusters = results.clusters.iter().flat_map(|cluster| {
        let gaps = cluster.gaps.iter().map(|gap| format!("Not measured on {}. {gap}.", cluster.label));
        [format!("{}. {}.", cluster.label, list(&cluster.facts))].into_iter().chain(gaps)
    });
    [format!("{}.", list(&results.facts))].into_iter().chain(clusters).collect()
}

fn markdown(results: &Results) -> String {
    let notes: String = notes(results).iter().map(|note| format!("- {note}\n")).collect();
    let warning = if results.complete { String::new() } else { format!("{INCOMPLETE}\n\n") };
    format!("{warning}{}\n{}\n{notes}", Table::medians(results).markdown(), Table::tails(results).markdown())
}

fn page(results: &Results, charts: &[Chart]) -> String {
    let warning = if results.complete { String::new() } else { format!("<p class=warning>{INCOMPLETE}</p>") };
    let notes: String = notes(results).iter().map(|note| format!("<li>{}</li>", encode_text(note))).collect();
    let charts: String = charts.iter().map(|chart| format!("<figure>{}</figure>", chart.svg)).collect();
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <title>Keelson benchmark</title><style>{STYLE}</style><h1>Keelson benchmark</h1>{warning}\
         <h2>Medians</h2>{}<h2>Charts</h2>{charts}<h2>Distributions</h2>{}<h2>What was measured</h2><ul>{notes}</ul></html>\n",
        html(&Table::medians(results)),
        html(&Table::tails(results)),
    )
}

fn html(table: &Table) -> String {
    let rows = table.0.iter().enumerate().map(|(at, row)| {
        let tag = if at == 0 { "th" } else { "td" };
        format!(
            "<tr>{}</tr>",
            String::from_iter(row.iter().map(|cell| format!("<{tag}>{}</{tag}>", encode_text(cell))))
        )
    });
    format!("<div class=table><table>{}</table></div>", String::from_iter(rows))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::tests::example;

    #[test]
    fn each_kind_of_chart_is_drawn_and_labels_stay_text() {
        let charts = charts::all(&example()).unwrap();
        let names = Vec::from_iter(charts.iter().map(|chart| file_name(&chart.title)));
        assert_eq!(
            names,
            ["pod-start-ms.svg", "endpoint-change-by-number-of-services.svg", "a-pod-s-start-on-new-medians.svg"]
        );
        let page = page(&example(), &charts);
        for text in ["new", "why", "sandbox"] {
            assert!(page.contains(&format!("&lt;{text}&gt;")) && !page.contains(&format!("<{text}>")), "{text}");
        }
    }
}
