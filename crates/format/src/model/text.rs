//! The one standard text form of each scalar: ISO 8601, plain decimals and base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime;

use super::{DataType, Result, TypeKind, Value, bail, error};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
const MILLIS_PER_DAY: i64 = 86_400_000;

/// Users' text as it appears in a message: escaped, and cut if long.
pub fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Reads a scalar of the given type, refusing what would not fit.
pub fn parse(text: &str, data_type: &DataType) -> Result<Value> {
    use TypeKind as T;
    let trimmed = text.trim();
    let (value, example) = match &data_type.kind {
        T::String | T::Char(_) => (Some(Value::String(text.into())), ""),
        T::Boolean => (trimmed.to_ascii_lowercase().parse().ok().map(Value::Boolean), "true or false"),
        T::TinyInt | T::SmallInt | T::Int | T::BigInt => {
            let whole = trimmed.parse().ok().or_else(|| parse_decimal(trimmed, 0)?.try_into().ok());
            (whole.map(Value::Int), "a whole number in range")
        }
        T::Float => (parse_float(trimmed, f32::is_finite).map(Value::Float), "a number in range"),
        T::Double => (parse_float(trimmed, f64::is_finite).map(Value::Double), "a number in range"),
        T::Decimal { scale, .. } => (
            parse_decimal(trimmed, *scale).map(|unscaled| Value::Decimal { unscaled, scale: *scale }),
            "a number that needs no rounding",
        ),
        T::Bytes | T::Binary(_) => (BASE64_STANDARD.decode(trimmed).ok().map(Value::Bytes), "base64"),
        T::Date => (parse_date(trimmed).map(epoch_days).map(Value::Date), "a date like 2026-01-23"),
        T::Time(_) => (parse_time(trimmed), "a time like 10:13:47.123, to the millisecond"),
        T::Timestamp(_) => (parse_local(trimmed).map(timestamp), "a time like 2026-01-23T10:13:47, with no zone"),
        T::TimestampLtz(_) => (parse_instant(trimmed).map(timestamp), "a time like 2026-01-23T10:13:47Z"),
        T::Array(_) | T::Map(..) | T::Row(_) => bail!(InvalidRecord, "{} has no plain text form", data_type.kind),
    };
    let value = value.ok_or_else(|| {
        error!(InvalidRecord, "{} is not a valid {}: expected {example}", quote(text), data_type.kind)
    })?;
    data_type.conform(&value)?;
    Ok(value)
}

/// Prints a scalar as [`parse`] reads it. `kind` tells an instant from a local time.
pub fn format(value: &Value, kind: &TypeKind) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Boolean(truth) => truth.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => format!("{number:?}"),
        Value::Double(number) => format!("{number:?}"),
        Value::String(text) => text.clone(),
        Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
        Value::Decimal { unscaled, scale } => {
            let scale = usize::from(*scale);
            let digits = format!("{:0width$}", unscaled.unsigned_abs(), width = scale + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale);
            format!("{}{whole}{}{fraction}", if *unscaled < 0 { "-" } else { "" }, if scale > 0 { "." } else { "" })
        }
        Value::Date(days) => date_time(i64::from(*days) * MILLIS_PER_DAY, 0)
            .map_or_else(|| days.to_string(), |time| format_date(time.date())),
        Value::Time(millis) => {
            date_time((*millis).into(), 0).map_or_else(String::new, |time| format_clock(time.time()))
        }
        Value::Timestamp { millis, nanos } => match date_time(*millis, *nanos) {
            Some(time) if matches!(kind, TypeKind::TimestampLtz(_)) => format_local(time) + "Z",
            Some(time) => format_local(time),
            None => millis.to_string(),
        },
        Value::Array(_) | Value::Map(_) | Value::Row(_) => super::json::from_value(value, kind).to_string(),
    }
}

/// For a message.
pub fn utc(millis: i64) -> String {
    format(&Value::Timestamp { millis, nanos: 0 }, &TypeKind::TimestampLtz(3))
}

/// `None` outside the years -9999 to 9999.
pub fn date_time(millis: i64, nanos: u32) -> Option<DateTime> {
    EPOCH.checked_add(SignedDuration::from_millis(millis) + SignedDuration::from_nanos(nanos.into())).ok()
}

pub fn epoch_millis(time: DateTime) -> i64 {
    time.duration_since(EPOCH).as_nanos().div_euclid(1_000_000) as i64
}

pub fn epoch_days(date: Date) -> i32 {
    (epoch_millis(date.into()) / MILLIS_PER_DAY) as i32
}

fn timestamp(time: DateTime) -> Value {
    Value::Timestamp { millis: epoch_millis(time), nanos: time.subsec_nanosecond() as u32 % 1_000_000 }
}

pub fn format_local(time: DateTime) -> String {
    format!("{}T{}", format_date(time.date()), format_clock(time.time()))
}

fn format_date(date: Date) -> String {
    let sign = if date.year() < 0 { "-" } else { "" };
    format!("{sign}{:04}-{:02}-{:02}", date.year().abs(), date.month(), date.day())
}

/// With 0, 3, 6 or 9 digits after the second.
fn format_clock(time: Time) -> String {
    let is_enough = |digits: &usize| time.subsec_nanosecond() % 10i32.pow(9 - *digits as u32) == 0;
    let digits = [0, 3, 6].into_iter().find(is_enough).unwrap_or(9);
    format!("{time:.digits$}")
}

/// An instant in UTC. Without a zone, UTC is meant.
pub fn parse_instant(text: &str) -> Option<DateTime> {
    parse_local(text).or_else(|| {
        let clock_start = text.find(['T', ' '])?;
        let (local, zone) = text.split_at(clock_start + text[clock_start..].find(['Z', 'z', '+', '-'])?);
        let offset_seconds = match zone {
            "Z" | "z" => 0,
            _ => ["%z", "%:::z"].iter().find_map(|form| strtime::parse(form, zone).ok()?.offset())?.seconds(),
        };
        parse_local(local.trim_end())?.checked_sub(SignedDuration::from_secs(offset_seconds.into())).ok()
    })
}

fn parse_local(text: &str) -> Option<DateTime> {
    match text.split_once(['T', ' ']) {
        Some((date, time)) => Some(parse_date(date)?.to_datetime(parse_clock(time.trim_start())?)),
        None => Some(parse_date(text)?.into()),
    }
}

fn parse_date(text: &str) -> Option<Date> {
    // Without this, 01-02-03 would be a day in the year 1.
    let has_full_year = text.bytes().take(4).filter(u8::is_ascii_digit).count() == 4 || text.starts_with(['+', '-']);
    Date::strptime("%Y-%m-%d", text).ok().filter(|_| has_full_year)
}

fn parse_clock(text: &str) -> Option<Time> {
    // A leap second would be read as the second before it.
    let is_leap_second = text.contains(":60");
    ["%H:%M:%S%.f", "%H:%M"].iter().find_map(|form| Time::strptime(form, text).ok()).filter(|_| !is_leap_second)
}

fn parse_time(text: &str) -> Option<Value> {
    let since_midnight = parse_clock(text)?.duration_since(Time::midnight());
    (since_midnight.subsec_nanos() % 1_000_000 == 0).then_some(Value::Time(since_midnight.as_millis() as i32))
}

/// Digits that overflow must not turn into infinity.
fn parse_float<T: std::str::FromStr + Copy>(text: &str, is_finite: fn(T) -> bool) -> Option<T> {
    text.parse().ok().filter(|number| is_finite(*number) || !text.contains(|c: char| c.is_ascii_digit()))
}

/// The number times 10^`scale`, if that is whole and fits.
fn parse_decimal(text: &str, scale: u8) -> Option<i128> {
    let (number, exponent) = match text.split_once(['e', 'E']) {
        Some((number, exponent)) => (number, i64::from(exponent.parse::<i32>().ok()?)),
        None => (text, 0),
    };
    let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|b| b.is_ascii_digit()) {
        return None;
    }
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Some(0);
    }
    let shift = i64::from(scale) + exponent + whole.len() as i64 - significant.len() as i64;
    let magnitude = significant.parse::<i128>().ok()?.checked_mul(10i128.checked_pow(shift.try_into().ok()?)?)?;
    Some(if number.starts_with('-') { -magnitude } else { magnitude })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reprinted(text: &str, data_type: &str) -> Option<String> {
        let data_type: DataType = data_type.parse().unwrap();
        parse(text, &data_type).ok().map(|value| format(&value, &data_type.kind))
    }

    #[test]
    fn values_are_read_exactly_or_refused() {
        for (text, data_type, expected) in [
            ("-0.010", "DECIMAL(4,2)", Some("-0.01")),
            ("1.5e2", "DECIMAL(5,2)", Some("150.00")),
            ("0.001", "DECIMAL(4,2)", None),
            ("100", "DECIMAL(4,2)", None),
            ("12.0", "INT", Some("12")),
            ("12.5", "INT", None),
            ("128", "TINYINT", None),
            ("1e99", "FLOAT", None),
            ("01-02-03", "DATE", None),
            ("2026-02-30", "DATE", None),
            ("10:13", "TIME", Some("10:13:00")),
            ("10:13:47.5", "TIME(0)", None),
            ("1969-12-31 23:59:58.999001", "TIMESTAMP(6)", Some("1969-12-31T23:59:58.999001")),
            ("2026-01-23T10:13:47.1234", "TIMESTAMP(3)", None),
            ("2026-01-23T10:13:47Z", "TIMESTAMP(3)", None),
            ("2026-01-23T10:13:47+02:00", "TIMESTAMP_LTZ(3)", Some("2026-01-23T08:13:47Z")),
            ("2026-01-23T10:13:47Z", "TIMESTAMP_LTZ(3)", Some("2026-01-23T10:13:47Z")),
            ("2026-01-23 10:13-0130", "TIMESTAMP_LTZ(3)", Some("2026-01-23T11:43:00Z")),
            ("2026-01-23T10:13:47.5+02", "TIMESTAMP_LTZ(3)", Some("2026-01-23T08:13:47.500Z")),
            ("9999-12-31T23:59:59.999Z", "TIMESTAMP_LTZ(3)", Some("9999-12-31T23:59:59.999Z")),
            ("2026-01-23T10:13:47+02:00", "TIMESTAMP(3)", None),
            ("2016-12-31T23:59:60", "TIMESTAMP(3)", None),
            ("0001-1-5", "DATE", Some("0001-01-05")),
            ("-0044-03-15", "DATE", Some("-0044-03-15")),
            ("9:05", "TIME", Some("09:05:00")),
            ("héllo", "CHAR(4)", None),
        ] {
            assert_eq!(reprinted(text, data_type).as_deref(), expected, "{text} as {data_type}");
        }
    }
}
