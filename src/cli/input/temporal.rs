//! Dates and times as people spell them.

use jiff::civil::Date;
use jiff::fmt::strtime::{self, BrokenDownTime};

use super::options::DateOrder;
use crate::model::{Value, text};

pub(super) const MILLIS_PER_DAY: i64 = 86_400_000;

/// A date, perhaps with a time and a zone.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    /// Days since 1970, reading the day first and reading the month first. They differ only for
    /// spellings like 01/02/2024, and at least one is valid.
    pub day_first: Option<i32>,
    pub month_first: Option<i32>,
    pub clock: Option<Clock>,
    pub offset_minutes: Option<i32>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Clock {
    pub millis: i32,
    pub nanos: u32,
    /// `12:30` alone may be a duration or a score. With seconds, AM or PM it is a time.
    pub is_unmistakable: bool,
}

impl Clock {
    /// The precision that keeps it: 3, 6 or 9.
    pub fn digits(&self) -> u8 {
        3 + 3 * u8::from(self.nanos != 0) + 3 * u8::from(!self.nanos.is_multiple_of(1000))
    }
}

impl Moment {
    pub fn timestamp(&self, days: i32) -> Value {
        let Clock { millis, nanos, .. } = self.clock.unwrap_or_default();
        let offset = i64::from(self.offset_minutes.unwrap_or(0)) * 60_000;
        Value::Timestamp { millis: i64::from(days) * MILLIS_PER_DAY + i64::from(millis) - offset, nanos }
    }
}

/// Years of two digits are read only with a `given_order`: 10/11/12 may be no date at all.
pub(super) fn parse_moment(text: &str, given_order: Option<DateOrder>) -> Option<Moment> {
    let (mut date, mut time, mut offset_minutes) = (text, None, None);
    if let Some((before, _)) = text.split_once(':') {
        let before = before.trim_end_matches(|c: char| c.is_ascii_digit());
        let (clock, rest) = take_clock(&text[before.len()..])?;
        (date, time) = (before.strip_suffix(['T', 't', ' ', ','])?, Some(clock));
        offset_minutes = if rest.is_empty() { None } else { Some(parse_zone(rest)?) };
    }
    let [day_first, month_first] = parse_date(date.trim_end_matches([' ', ',']), given_order)?;
    day_first.or(month_first).map(|_| Moment { day_first, month_first, clock: time, offset_minutes })
}

pub(super) fn parse_clock(text: &str) -> Option<Clock> {
    take_clock(text).filter(|(_, rest)| rest.is_empty()).map(|(clock, _)| clock)
}

/// 20240131, which is a date only where a column says so.
pub(super) fn parse_compact_date(text: &str) -> Option<Moment> {
    let digits = number(text, 8, 8)?;
    parse_moment(&format!("{:04}-{}-{}", digits / 10_000, digits / 100 % 100, digits % 100), None)
}

fn parse_date(text: &str, order: Option<DateOrder>) -> Option<[Option<i32>; 2]> {
    if text.len() <= 9 && text.get(2..5).is_some_and(|word| month_named(word).is_some()) {
        return parse_date(&format!("{} {} {}", &text[..2], &text[2..5], &text[5..]), order);
    }
    let words = text.split([' ', ',', '-', '.', '/']).filter(|word| !word.is_empty());
    let mut words = words.skip_while(|word| read_name(word, ["%a", "%A"]).is_some());
    let (first, middle, last) = (words.next()?, words.next()?, words.next().filter(|_| words.next().is_none())?);
    let days = |year: &str, month: u32, day: u32| {
        let short = || number(year, 2, 2).filter(|_| order.is_some()).map(|year| 1969 + (year + 31) % 100);
        Date::new(number(year, 4, 4).or_else(short)? as i16, month as i8, day as i8).ok().map(text::epoch_days)
    };
    let is_year_first = last.len() <= 2 && (first.len() == 4 || (first.len() == 2 && order == Some(DateOrder::Ymd)));
    let (year, day) = if is_year_first { (first, last) } else { (last, first) };
    if let (Some(day), Some(month)) = (number(day, 1, 2), number(middle, 1, 2)) {
        let marks = [first.len(), first.len() + middle.len() + 1].map(|at| text.as_bytes()[at]);
        let is_tidy = text.len() == first.len() + middle.len() + last.len() + 2 && marks[0] == marks[1];
        // 2024.1.2 is more often a version.
        let is_version = is_year_first && marks[0] == b'.' && middle.len() + last.len() < 4;
        let swapped = if is_year_first { days(year, month, day) } else { days(year, day, month) };
        return (is_tidy && !is_version && b"-./".contains(&marks[0])).then(|| [days(year, month, day), swapped]);
    }
    let (year, month, day) =
        month_named(first).map(|month| (last, month, middle)).or(month_named(middle).map(|m| (year, m, day)))?;
    let day = ["st", "nd", "rd", "th"].iter().find_map(|suffix| day.strip_suffix(suffix)).unwrap_or(day);
    Some([days(year, month, number(day, 1, 2)?); 2])
}

fn month_named(word: &str) -> Option<u32> {
    let word = if word.eq_ignore_ascii_case("sept") { "sep" } else { word };
    Some(read_name(word, ["%b", "%B"])?.month()? as u32)
}

fn read_name(word: &str, forms: [&str; 2]) -> Option<BrokenDownTime> {
    // Most words are numbers, and a parse that fails is slow.
    let is_name = word.starts_with(|c: char| c.is_ascii_alphabetic());
    forms.iter().filter(|_| is_name).find_map(|form| strtime::parse(form, word).ok())
}

/// The time that `text` starts with, and what follows it and any spaces.
fn take_clock(text: &str) -> Option<(Clock, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(|b| matches!(b, b'0'..=b':' | b'.' | b',')).count());
    let (hour, digits) = digits.split_once(':')?;
    let (mut hour, minute) = (number(hour, 1, 2)?, number(digits.get(..2)?, 2, 2)?);
    let (second, fraction) = match digits.as_bytes()[2..] {
        [] => (0, "0"),
        [b':', _, _] => (number(&digits[3..], 2, 2)?, "0"),
        [b':', _, _, b'.' | b',', ..] => (number(&digits[3..5], 2, 2)?, &digits[6..]),
        _ => return None,
    };
    let nanos = number(fraction, 1, 9)? * 10u32.pow(9 - fraction.len() as u32);
    let mut rest = rest.trim_start();
    let half = ["am", "pm"].iter().position(|half| rest.get(..2).is_some_and(|word| word.eq_ignore_ascii_case(half)));
    if let Some(half) = half {
        hour = (1..=12).contains(&hour).then_some(hour % 12 + half as u32 * 12)?;
        rest = rest[2..].trim_start();
    }
    let millis = (((hour * 60 + minute) * 60 + second) * 1000 + nanos / 1_000_000) as i32;
    let clock = Clock { millis, nanos: nanos % 1_000_000, is_unmistakable: digits.len() > 2 || half.is_some() };
    (hour < 24 && minute < 60 && second < 60).then_some((clock, rest))
}

fn parse_zone(text: &str) -> Option<i32> {
    let (name, offset) = text.split_at(text.bytes().take_while(u8::is_ascii_alphabetic).count());
    let is_utc = ["z", "utc", "gmt", ""].iter().any(|utc| utc.eq_ignore_ascii_case(name));
    let Some(digits) = offset.strip_prefix(['+', '-']) else { return (is_utc && offset.is_empty()).then_some(0) };
    let joined = digits.split_at_checked(2).filter(|_| digits.len() == 4);
    let (hours, minutes) = digits.split_once(':').or(joined).unwrap_or((digits, "00"));
    let (hours, minutes) = (number(hours, 1, 2)? as i32, number(minutes, 2, 2)? as i32);
    let sign = if offset.starts_with('-') { -1 } else { 1 };
    (is_utc && hours < 24 && minutes < 60).then_some(sign * (hours * 60 + minutes))
}

/// A number of `fewest` to `most` digits.
fn number(digits: &str, fewest: usize, most: usize) -> Option<u32> {
    if digits.len() < fewest || digits.len() > most || digits.starts_with('+') { None } else { digits.parse().ok() }
}
