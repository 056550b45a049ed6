//! `keelson bench compare`: is the second result worse than the first?

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};

use super::figure::Better;
use super::results::{Observed, Results};
use super::statistics::{Ratio, median};
use super::table::{Table, number};

/// Apart from 1, which is any failure to compare.
const REGRESSION: u8 = 3;

#[derive(clap::Args, Debug)]
pub(crate) struct Options {
    /// The results to measure against. LABEL picks one of several clusters in them
    #[arg(value_name = "BASE[:LABEL]")]
    base: String,
    /// The results to judge
    #[arg(value_name = "NEW[:LABEL]")]
    new: String,
    /// Exit with status 3 if any figure is worse by more than this many percent, with 95% confidence
    #[arg(long, value_name = "PERCENT", default_value_t = 10)]
    threshold: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Better,
    Worse,
    Unclear,
}

fn judge(ratio: Ratio, better: Better, threshold: u16) -> Verdict {
    let margin = 1.0 + f64::from(threshold) / 100.0;
    match (ratio.interval, better) {
        (Some((low, _)), Better::Lower) if low > margin => Verdict::Worse,
        (Some((low, _)), Better::Higher) if low > margin => Verdict::Better,
        (Some((_, high)), Better::Lower) if high * margin < 1.0 => Verdict::Better,
        (Some((_, high)), Better::Higher) if high * margin < 1.0 => Verdict::Worse,
        _ => Verdict::Unclear,
    }
}

pub(super) fn run(options: &Options) -> anyhow::Result<ExitCode> {
    let (table, regressions) = compare(&pick(&options.base)?, &pick(&options.new)?, options.threshold);
    ensure!(table.0.len() > 1, "the two results have no figure in common");
    print!("{}", table.markdown());
    if regressions > 0 {
        eprintln!("Figures that are worse by more than {}%: {regressions}.", options.threshold);
        return Ok(ExitCode::from(REGRESSION));
    }
    Ok(ExitCode::SUCCESS)
}

fn compare(base: &Observed, new: &Observed, threshold: u16) -> (Table, usize) {
    let mut rows =
        vec![["Figure", &base.label, &new.label, "Ratio", "95% interval", "Verdict"].map(String::from).to_vec()];
    let mut regressions = 0;
    for before in base.series.iter().filter(|series| !series.measure.figure.is_phase()) {
        let Some(after) = new.series(&before.measure) else { continue };
        let ratio = Ratio::of(&after.rounds, &before.rounds);
        let verdict = judge(ratio, before.measure.figure.better(), threshold);
        regressions += usize::from(verdict == Verdict::Worse);
        let word = match verdict {
            Verdict::Better => "better",
            Verdict::Worse => "WORSE",
            Verdict::Unclear => "",
        };
        let [before_text, after_text] = [before, after].map(|series| number(median(&series.samples())));
        rows.push(vec![
            before.measure.to_string(),
            before_text,
            after_text,
            number(ratio.value),
            ratio.interval_text(),
            word.into(),
        ]);
    }
    (Table(rows), regressions)
}

fn pick(choice: &str) -> anyhow::Result<Observed> {
    let (path, label) = match choice.rsplit_once(':') {
        Some((path, label)) if !Path::new(choice).exists() => (Path::new(path), Some(label)),
        _ => (Path::new(choice), None),
    };
    let mut clusters = Results::load(&if path.is_dir() { path.join("results.json") } else { path.into() })?.clusters;
    let labels = Vec::from_iter(clusters.iter().map(|cluster| cluster.label.as_str())).join(", ");
    let at = match label {
        Some(label) => clusters.iter().position(|cluster| cluster.label == label),
        None if clusters.len() == 1 => Some(0),
        None => bail!("{choice} holds several clusters ({labels}); choose one as {choice}:LABEL"),
    };
    Ok(clusters.swap_remove(at.with_context(|| format!("{} holds only: {labels}", path.display()))?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::results::tests::example;

    #[test]
    fn only_a_whole_interval_past_the_threshold_is_a_verdict() {
        for (interval, better, expected) in [
            (Some((1.11, 1.3)), Better::Lower, Verdict::Worse),
            (Some((1.09, 1.3)), Better::Lower, Verdict::Unclear),
            (Some((0.7, 0.9)), Better::Lower, Verdict::Better),
            (Some((0.7, 0.9)), Better::Higher, Verdict::Worse),
            (Some((1.2, 1.3)), Better::Higher, Verdict::Better),
            (None, Better::Lower, Verdict::Unclear),
        ] {
            assert_eq!(judge(Ratio { value: 2.0, interval }, better, 10), expected, "{interval:?} {better:?}");
        }
    }

    #[test]
    fn slower_starts_and_less_churn_are_both_regressions() {
        let [old, new] = &example().clusters[..] else { panic!("two clusters") };
        assert_eq!((compare(old, new, 10).1, compare(new, old, 10).1, compare(old, old, 0).1), (0, 2, 0));
    }
}
