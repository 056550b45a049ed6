//! When a CronJob's schedule fires.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::{SignedDuration, Timestamp};
use jiff_zoned::ZonedDateTime;
use jiff_zoned::tz::TimeZone;

use crate::values::after;

pub(super) enum Schedule {
    Calendar(Box<Cron>, TimeZone),
    /// `@every`, in seconds.
    Interval(i64),
}

/// Why a schedule cannot be followed, as the reason and message of an event.
pub(super) type Flaw = (&'static str, String);

impl Schedule {
    /// Without a zone, the schedule follows the controller's own.
    pub(super) fn parse(text: &str, zone: Option<&str>) -> Result<Self, Flaw> {
        let unparseable = |cause: String| ("UnparseableSchedule", format!("unparseable schedule: {text:?} : {cause}"));
        let prefixed = text.strip_prefix("CRON_TZ=").or(text.strip_prefix("TZ=")).and_then(|rest| rest.split_once(' '));
        let (zone, pattern) = prefixed.map_or((zone, text), |(zone, pattern)| (Some(zone), pattern));
        if let Some(interval) = pattern.trim().strip_prefix("@every ") {
            let interval = interval.trim().parse::<SignedDuration>().map_err(|error| unparseable(error.to_string()))?;
            return Ok(Self::Interval(interval.as_secs().max(1)));
        }
        let zone = match zone {
            Some(name) => TimeZone::get(name)
                .map_err(|error| ("UnknownTimeZone", format!("invalid timeZone: {name:?}: {error}")))?,
            None => TimeZone::system(),
        };
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
        let cron = parser.parse(&pattern.replace('?', "*").replace("@midnight", "@daily"));
        Ok(Self::Calendar(Box::new(cron.map_err(|error| unparseable(error.to_string()))?), zone))
    }

    /// The latest firing after `since` and no later than `now`, and the first one after `now`.
    pub(super) fn around(&self, since: Timestamp, now: Timestamp) -> (Option<Timestamp>, Option<Timestamp>) {
        let (latest, next) = match self {
            Self::Interval(seconds) => {
                let latest = after(since, (now.as_second() - since.as_second()).max(0) / seconds * seconds);
                (Some(latest), Some(after(latest, *seconds)))
            }
            Self::Calendar(cron, zone) => {
                let Ok(now) = jiff_zoned::Timestamp::from_second(now.as_second()) else { return (None, None) };
                let now = now.to_zoned_datetime(zone.clone());
                let convert =
                    |time: Result<ZonedDateTime, _>| Timestamp::from_second(time.ok()?.timestamp().as_second()).ok();
                (convert(cron.find_previous_occurrence(&now, true)), convert(cron.find_next_occurrence(&now, false)))
            }
        };
        (latest.filter(|latest| *latest > since), next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_firings_on_both_sides_of_now_are_found() {
        let time = |text: &str| format!("2030-{text}:00Z").parse::<Timestamp>().unwrap();
        // The first of March 2030 is a Friday.
        let (since, now) = (time("03-01T00:00"), time("03-04T12:30"));
        for (text, latest, next) in [
            ("* * * * *", Some("03-04T12:30"), Some("03-04T12:31")),
            ("5/20 * ? * *", Some("03-04T12:25"), Some("03-04T12:45")),
            ("0 9 * * sun", Some("03-03T09:00"), Some("03-10T09:00")),
            ("0 0,12 ? JAN-mar mon-5/2", Some("03-04T12:00"), Some("03-06T00:00")),
            ("0 0 2 * FRI", Some("03-02T00:00"), Some("03-08T00:00")),
            ("@midnight", Some("03-04T00:00"), Some("03-05T00:00")),
            ("@monthly", None, Some("04-01T00:00")),
            ("@every 1h30m", Some("03-04T12:00"), Some("03-04T13:30")),
            ("0 0 30 2 *", None, None),
        ] {
            let schedule = Schedule::parse(text, Some("UTC")).unwrap();
            assert_eq!(schedule.around(since, now), (latest.map(time), next.map(time)), "{text}");
        }
    }

    #[test]
    fn a_local_hour_follows_daylight_saving_time() {
        let Schedule::Calendar(cron, _) = Schedule::parse("0 9 * * *", Some("UTC")).unwrap() else { panic!() };
        let schedule = Schedule::Calendar(cron, TimeZone::posix("EST5EDT,M3.2.0,M11.1.0").unwrap());
        let (latest, next) = schedule.around(Timestamp::UNIX_EPOCH, "2030-03-10T00:00:00Z".parse().unwrap());
        assert_eq!(
            [latest, next].map(|time| time.unwrap().to_string()),
            ["2030-03-09T14:00:00Z", "2030-03-10T13:00:00Z"]
        );
    }

    #[test]
    fn a_flaw_is_named() {
        for (text, reason) in [
            ("* * * *", "UnparseableSchedule"),
            ("61 * * * *", "UnparseableSchedule"),
            ("@every often", "UnparseableSchedule"),
            ("TZ=Moon/Tycho * * * * *", "UnknownTimeZone"),
        ] {
            assert_eq!(Schedule::parse(text, Some("UTC")).err().map(|flaw| flaw.0), Some(reason), "{text}");
        }
    }
}
