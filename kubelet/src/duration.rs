//! Durations in the messages of statuses and events: `1m20s`, `5m0s`, `250ms`.

use std::time::Duration;

/// Formats to the millisecond, in the way that upstream's messages do.
pub(crate) fn display(duration: Duration) -> String {
    let millis = duration.as_millis();
    let (hours, minutes, seconds) = (millis / 3_600_000, millis / 60_000 % 60, (millis % 60_000) as f64 / 1000.0);
    match millis {
        1..1000 => format!("{millis}ms"),
        0..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_written_as_upstream_writes_them() {
        for text in ["0s", "250ms", "10s", "1.5s", "1m20s", "5m0s", "1h0m0s"] {
            assert_eq!(display(text.parse::<keelson_node::GoDuration>().unwrap().0), text);
        }
    }
}
