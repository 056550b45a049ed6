//! Durations and timestamps. Both are whole microseconds, which compare, add and subtract as they should. So only
//! [`typing`](super::typing) can tell them apart, and it says which of them a call such as `getHours()` reads.

use cel::common::functions::Function;
use cel::common::types::{CelInt, CelString, INT_TYPE, STRING_TYPE};
use cel::common::value::CowVal;
use cel::{DeclarationError, Env, ExecutionError, Value};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

use super::formats;

pub(super) const SECOND: i64 = 1_000_000;

pub(super) fn duration(text: &str) -> Option<Value> {
    formats::duration(text)?.as_micros().try_into().ok().map(Value::Int)
}

pub(super) fn timestamp(text: &str) -> Option<Value> {
    Some(Value::Int(text.parse::<Timestamp>().ok()?.as_microsecond()))
}

/// The unit in which an accessor measures a duration.
pub(super) fn unit(accessor: &str) -> Option<i64> {
    match accessor {
        "getHours" => Some(3600 * SECOND),
        "getMinutes" => Some(60 * SECOND),
        "getSeconds" => Some(SECOND),
        "getMilliseconds" => Some(SECOND / 1000),
        _ => None,
    }
}

macro_rules! accessors {
    ($($name:literal => $part:expr,)+) => {
        &[$(($name, {
            fn call<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
                let part: fn(DateTime) -> i32 = $part;
                let time = wall_clock(&arguments).map_err(|why| ExecutionError::function_error($name, why))?;
                Ok(CowVal::owned(CelInt::from(i64::from(part(time)))))
            }
            call as Function
        })),+]
    };
}

/// Those of a timestamp. Months and days count from zero, but for `getDate`.
const ACCESSORS: &[(&str, Function)] = accessors! {
    "getFullYear" => |time| time.year().into(),
    "getMonth" => |time| (time.month() - 1).into(),
    "getDate" => |time| time.day().into(),
    "getDayOfMonth" => |time| (time.day() - 1).into(),
    "getDayOfWeek" => |time| time.weekday().to_sunday_zero_offset().into(),
    "getDayOfYear" => |time| (time.day_of_year() - 1).into(),
    "getHours" => |time| time.hour().into(),
    "getMinutes" => |time| time.minute().into(),
    "getSeconds" => |time| time.second().into(),
    "getMilliseconds" => |time| time.millisecond().into(),
};

pub(super) fn is_accessor(function: &str) -> bool {
    ACCESSORS.iter().any(|(name, _)| *name == function)
}

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    ACCESSORS.iter().try_for_each(|&(name, function)| {
        env.add_member_overload(name, name, INT_TYPE, Vec::new(), function)?;
        env.add_member_overload(name, &format!("{name}/zone"), INT_TYPE, vec![STRING_TYPE], function)
    })
}

/// From a timestamp, and perhaps a time zone.
fn wall_clock(arguments: &[CowVal]) -> Result<DateTime, String> {
    let time = arguments.first().and_then(|time| time.downcast_ref::<CelInt>());
    let time = time.and_then(|time| Timestamp::from_microsecond(*time.inner()).ok()).ok_or("timestamp overflow")?;
    let name = arguments.get(1).and_then(|name| name.downcast_ref::<CelString>()).map_or("", CelString::inner);
    Ok(zone(name).ok_or_else(|| format!("unknown time zone {name}"))?.to_datetime(time))
}

/// An offset such as `-03:30`, or a name in the machine's database.
fn zone(name: &str) -> Option<TimeZone> {
    let Some((hours, minutes)) = name.split_once(':') else {
        return if matches!(name, "" | "UTC") { Some(TimeZone::UTC) } else { TimeZone::get(name).ok() };
    };
    let (hours, minutes) = (i32::from(hours.parse::<i8>().ok()?), i32::from(minutes.parse::<u8>().ok()?));
    let minutes = 60 * hours + if name.starts_with('-') { -minutes } else { minutes };
    Offset::from_seconds(60 * minutes).ok().map(TimeZone::fixed)
}
