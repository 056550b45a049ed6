//! The syntax of a CronJob's schedule. It is narrower than most cron libraries', which add seconds, `L` and `#`.

const MACROS: [&str; 7] = ["@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly"];
/// Each field's least and greatest value, and the names for its values.
const FIELDS: [(u32, u32, &str); 5] = [
    (0, 59, ""),
    (0, 23, ""),
    (1, 31, ""),
    (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    (0, 6, "sun mon tue wed thu fri sat"),
];

/// What is wrong with a schedule, if anything.
pub(super) fn fault(schedule: &str) -> Option<String> {
    if let Some(period) = schedule.strip_prefix("@every ") {
        return period.parse::<jiff::SignedDuration>().is_err().then(|| format!("failed to parse duration {schedule}"));
    }
    if schedule.starts_with('@') {
        return (!MACROS.contains(&schedule)).then(|| format!("unrecognized descriptor: {schedule}"));
    }
    let fields: Vec<_> = schedule.split_whitespace().collect();
    if fields.len() != FIELDS.len() {
        return Some(format!("expected exactly 5 fields, found {}: [{}]", fields.len(), fields.join(" ")));
    }
    let mut terms =
        fields.into_iter().zip(FIELDS).flat_map(|(text, field)| text.split(',').map(move |term| (term, field)));
    terms.find_map(|(term, field)| check_term(term, field).err())
}

fn check_term(term: &str, (least, most, names): (u32, u32, &str)) -> Result<(), String> {
    let number = |text: &str| text.parse::<u32>().map_err(|_| format!("failed to parse int from {text}"));
    let value =
        |text: &str| match names.split_whitespace().zip(least..).find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some((_, value)) => Ok(value),
            None => number(text),
        };
    let (range, step) = term.split_once('/').unwrap_or((term, "1"));
    let (first, last) = match range.split_once('-').unwrap_or((range, range)) {
        ("*" | "?", _) => (least, most),
        (first, last) => (value(first)?, value(last)?),
    };
    match number(step)? {
        _ if first < least => Err(format!("beginning of range ({first}) below minimum ({least}): {term}")),
        _ if last > most => Err(format!("end of range ({last}) above maximum ({most}): {term}")),
        _ if first > last => Err(format!("beginning of range ({first}) beyond end of range ({last}): {term}")),
        0 => Err(format!("step of range should be a positive number: {term}")),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::fault;

    #[test]
    fn only_standard_cron_syntax_passes() {
        for schedule in ["*/5 * * * *", "0 0,12 ? JAN-mar mon-5/2", "@daily", "@every 1h30m"] {
            assert_eq!(fault(schedule), None, "{schedule}");
        }
        for schedule in
            ["* * * *", "* * * * * *", "60 * * * *", "* * L * *", "* * * * 7", "*/0 * * * *", "5-1 * * * *", "@often"]
        {
            assert!(fault(schedule).is_some(), "{schedule}");
        }
    }
}
