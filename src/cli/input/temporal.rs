//! Dates and times as people spell them.

use chrono::NaiveDate;

use super::options::DateOrder;
use crate::model::Value;

pub(super) const MILLIS_PER_DAY: i64 = 86_400_000;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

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
        match self.nanos {
            0 => 3,
            nanos if nanos.is_multiple_of(1000) => 6,
            _ => 9,
        }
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
    let mut scanner = Scanner(text.as_bytes());
    let (day_first, month_first) = scanner.date(given_order)?;
    day_first.or(month_first)?;
    let mut moment = Moment { day_first, month_first, clock: None, offset_minutes: None };
    if !scanner.0.is_empty() {
        scanner.skip(b"Tt, ").then_some(())?;
        moment.clock = Some(scanner.clock()?);
        if !scanner.0.is_empty() {
            moment.offset_minutes = Some(scanner.zone()?);
        }
    }
    scanner.0.is_empty().then_some(moment)
}

pub(super) fn parse_clock(text: &str) -> Option<Clock> {
    let mut scanner = Scanner(text.as_bytes());
    scanner.clock().filter(|_| scanner.0.is_empty())
}

/// 20240131, which is a date only where a column says so.
pub(super) fn parse_compact_date(text: &str) -> Option<Moment> {
    let (digits, _) = Scanner(text.as_bytes()).number().filter(|(_, width)| *width == 8 && text.len() == 8)?;
    let days = Some(epoch_days(digits / 10_000, digits / 100 % 100, digits % 100)?);
    Some(Moment { day_first: days, month_first: days, clock: None, offset_minutes: None })
}

fn epoch_days(year: u32, month: u32, day: u32) -> Option<i32> {
    NaiveDate::from_ymd_opt(year as i32, month, day).map(|date| date.to_epoch_days())
}

fn full_year((year, width): (u32, usize), given_order: Option<DateOrder>) -> Option<u32> {
    match width {
        4 => Some(year),
        2 if given_order.is_some() => Some(year + if year < 69 { 2000 } else { 1900 }),
        _ => None,
    }
}

#[derive(Clone, Copy)]
struct Scanner<'a>(&'a [u8]);

impl<'a> Scanner<'a> {
    fn date(&mut self, order: Option<DateOrder>) -> Option<(Option<i32>, Option<i32>)> {
        let certain = |year, month, day| epoch_days(year, month, day).map(|days| (Some(days), Some(days)));
        if self.name(&WEEKDAYS).is_some() {
            self.skip(b", ");
        }
        if let Some(month) = self.name(&MONTHS) {
            self.skip(b" .-");
            let day = self.digits(1, 2)?;
            self.ordinal_suffix();
            self.skip(b", -").then_some(())?;
            return certain(full_year(self.number()?, order)?, month, day);
        }
        let first = self.number()?;
        let year_first = first.1 == 4 || (first.1 == 2 && order == Some(DateOrder::Ymd));
        let mut named = *self;
        named.ordinal_suffix();
        named.skip(b" .-/");
        if let Some(month) = named.name(&MONTHS) {
            *self = named;
            self.skip(b" .,-/");
            let last = self.number()?;
            let (year, day) = if year_first && last.1 <= 2 { (first, last) } else { (last, first) };
            return certain(full_year(year, order)?, month, day.0);
        }
        let separator = self.one_of(b"-/.")?;
        let middle = self.number().filter(|(_, width)| *width <= 2)?;
        self.one_of(&[separator])?;
        let last = self.number()?;
        if year_first && last.1 <= 2 {
            // 2024.1.2 is more often a version.
            (separator != b'.' || middle.1 + last.1 == 4).then_some(())?;
            return certain(full_year(first, order)?, middle.0, last.0);
        }
        let year = full_year(last, order).filter(|_| first.1 <= 2)?;
        Some((epoch_days(year, middle.0, first.0), epoch_days(year, first.0, middle.0)))
    }

    fn clock(&mut self) -> Option<Clock> {
        let mut hour = self.digits(1, 2)?;
        self.one_of(b":")?;
        let minute = self.digits(2, 2)?;
        let has_seconds = self.one_of(b":").is_some();
        let second = if has_seconds { self.digits(2, 2)? } else { 0 };
        let mut fraction = 0;
        if has_seconds && self.one_of(b".,").is_some() {
            let (digits, width) = self.number()?;
            fraction = digits * 10u32.pow(9 - width as u32);
        }
        let mut ahead = *self;
        ahead.skip_spaces();
        let half = ahead.name(&["am", "pm"]);
        if let Some(half) = half {
            (1..=12).contains(&hour).then_some(())?;
            (*self, hour) = (ahead, hour % 12 + (half - 1) * 12);
        }
        (hour < 24 && minute < 60 && second < 60).then(|| Clock {
            millis: (((hour * 60 + minute) * 60 + second) * 1000 + fraction / 1_000_000) as i32,
            nanos: fraction % 1_000_000,
            is_unmistakable: has_seconds || half.is_some(),
        })
    }

    fn zone(&mut self) -> Option<i32> {
        self.skip_spaces();
        if self.name(&["z", "utc", "gmt"]).is_some() && self.0.is_empty() {
            return Some(0);
        }
        let sign = if self.one_of(b"+-")? == b'-' { -1 } else { 1 };
        let (hours, minutes) = match self.number()? {
            (both, 4) => (both / 100, both % 100),
            (hours, 1 | 2) if self.one_of(b":").is_some() => (hours, self.digits(2, 2)?),
            (hours, 1 | 2) => (hours, 0),
            _ => return None,
        };
        (hours < 24 && minutes < 60).then(|| sign * (hours * 60 + minutes) as i32)
    }

    /// Takes a word that is one of `names` or at least three letters of one. They count from 1.
    fn name(&mut self, names: &[&str]) -> Option<u32> {
        let mut ahead = *self;
        let word = Some(ahead.take_while(u8::is_ascii_alphabetic)).filter(|word| !word.is_empty())?;
        let is_meant = |name: &&str| {
            let start = name.as_bytes().get(..word.len());
            word.len() >= name.len().min(3) && start.is_some_and(|start| start.eq_ignore_ascii_case(word))
        };
        let position = names.iter().position(is_meant)?;
        *self = ahead;
        Some(position as u32 + 1)
    }

    fn ordinal_suffix(&mut self) {
        self.name(&["st", "nd", "rd", "th"]);
    }

    /// A number of up to nine digits, and how many they are.
    fn number(&mut self) -> Option<(u32, usize)> {
        let digits = Some(self.take_while(u8::is_ascii_digit)).filter(|digits| (1..=9).contains(&digits.len()))?;
        Some((digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0')), digits.len()))
    }

    fn digits(&mut self, fewest: usize, most: usize) -> Option<u32> {
        self.number().filter(|(_, width)| (fewest..=most).contains(width)).map(|(number, _)| number)
    }

    fn one_of(&mut self, bytes: &[u8]) -> Option<u8> {
        let (first, rest) = self.0.split_first().filter(|(first, _)| bytes.iter().any(|byte| byte == *first))?;
        self.0 = rest;
        Some(*first)
    }

    fn skip(&mut self, bytes: &[u8]) -> bool {
        let before = self.0.len();
        while self.one_of(bytes).is_some() {}
        self.0.len() < before
    }

    /// Current locale data puts a narrow no-break space before AM and PM.
    fn skip_spaces(&mut self) {
        self.0 = self.0.strip_prefix("\u{202f}".as_bytes()).unwrap_or(self.0);
        self.skip(b" ");
    }

    fn take_while(&mut self, wanted: impl Fn(&u8) -> bool) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(self.0.iter().take_while(|byte| wanted(byte)).count());
        self.0 = rest;
        taken
    }
}
