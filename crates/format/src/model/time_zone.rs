//! Time zones as Java spells them: a name, or an offset from UTC.

use jiff::tz::{Offset, TimeZone, TimeZoneDatabase};

const OFFSET_SECONDS_MAX: i32 = 18 * 3600;

pub fn parse(text: &str) -> Option<TimeZone> {
    named(text).or_else(|| Some(Offset::from_seconds(offset_seconds(text)?).ok()?.to_time_zone()))
}

/// Not from the machine's own zones: every coordinator must come to the same result.
pub fn named(name: &str) -> Option<TimeZone> {
    TimeZoneDatabase::bundled().get(name).ok()
}

/// An offset as `java.util.TimeZone` reads it, which Fluss's client uses. That class takes `+08:00` and
/// `UTC+8` for UTC, without an error. `None` for anything but an offset.
pub fn respelled(text: &str) -> Option<String> {
    let offset = offset_seconds(text).filter(|_| named(text).is_none())?;
    let sign = if offset < 0 { '-' } else { '+' };
    Some(match (offset.abs() / 3600, offset.abs() / 60 % 60, offset.abs() % 60) {
        (0, 0, 0) => "UTC".into(),
        (hours, minutes, 0) => format!("GMT{sign}{hours:02}:{minutes:02}"),
        (hours, minutes, seconds) => format!("GMT{sign}{hours:02}:{minutes:02}:{seconds:02}"),
    })
}

fn offset_seconds(text: &str) -> Option<i32> {
    if matches!(text, "Z" | "UT") {
        return Some(0);
    }
    let signed = ["GMT", "UTC", "UT"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    let (sign, clock) = match signed.split_at_checked(1)? {
        ("+", clock) => (1, clock),
        ("-", clock) => (-1, clock),
        _ => return None,
    };
    let shape = clock.replace(|c: char| c.is_ascii_digit(), "0");
    let seconds_digits = match shape.as_str() {
        "0" | "00" => "0000",
        "000" | "0000" | "0:00" | "00:00" => "00",
        "000000" | "00:00:00" => "",
        _ => return None,
    };
    let hhmmss: i32 = (clock.replace(':', "") + seconds_digits).parse().ok()?;
    let (hours, minutes, seconds) = (hhmmss / 10_000, hhmmss / 100 % 100, hhmmss % 100);
    let offset = hours * 3600 + minutes * 60 + seconds;
    (minutes < 60 && seconds < 60 && offset <= OFFSET_SECONDS_MAX).then_some(sign * offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_offset_has_one_stored_form() {
        for (spellings, stored, seconds) in [
            ("GMT+08:00 GMT+8 GMT+8:00 GMT+800 UTC+08 UT+0800 +8 +08:00 +080000 UTC+08:00:00", "GMT+08:00", 28_800),
            ("-03:30 GMT-0330", "GMT-03:30", -12_600),
            ("+01:02:03 UT+010203", "GMT+01:02:03", 3723),
            ("-18", "GMT-18:00", -64_800),
            ("Z UT +0 -00:00 UTC+0", "UTC", 0),
        ] {
            for text in spellings.split(' ') {
                assert_eq!(respelled(text).as_deref(), Some(stored), "{text}");
                let offset = |text| parse(text).unwrap().to_offset(jiff::Timestamp::UNIX_EPOCH).seconds();
                assert_eq!([text, stored].map(offset), [seconds; 2], "{text}");
            }
        }
        assert_eq!(["Asia/Tokyo", "Etc/GMT-8", "GMT+0", "UTC"].map(respelled), [const { None }; 4]);
        for text in ["", "+", "8", "GMT8", "GMT+", "+18:01", "+08:60", "+8:0", "+08:", "+-8", "+é", "CET+1", "Mars"] {
            assert!(parse(text).is_none(), "{text}");
        }
    }
}
