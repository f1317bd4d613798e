//! Partitions that are named after periods of time, and what becomes of them once they are old.
//!
//! A period is its name as a number, such as 20260307, so later periods are greater.

use std::collections::{BTreeMap, BTreeSet};

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::options::{choice, flag, invalid, number};
use super::text::quote;
use super::time_format::TimeFormat;
use super::{PartitionId, Result, TableDescriptor, TypeKind, bail, error, time_zone};

/// The partition that takes the writes to all expired ones.
pub const HISTORICAL: &str = "__historical__";

/// The expired partition that a request to the historical one is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Original {
    /// Writers count their sequences under this id. Zero for one that counts by historical bucket.
    pub id: PartitionId,
    pub name: String,
}

/// Which of a table's partitions have aged out. The coordinator decides it, so nobody else needs a clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Expiry {
    /// Periods before this one are never created.
    pub horizon: u64,
    /// These take no more writes, and are waiting for the lake.
    pub frozen: BTreeSet<PartitionId>,
    /// Now only in the lake, with the ids that they had.
    pub retired: BTreeMap<String, PartitionId>,
    /// A lake snapshot that holds all of those.
    pub lake_snapshot: u64,
    /// To be deleted from the lake, which is not asked for these names until that is done.
    pub dropped: BTreeMap<PartitionId, String>,
    /// Those whose snapshots and changes remote storage still has. Routes leave out the ones that were dropped.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub ended: BTreeMap<PartitionId, Ended>,
    /// The last ones whose changes can no longer be read, so that a reader can tell what it has missed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub departed: BTreeMap<PartitionId, Departed>,
    /// The version at which each came back last, until it leaves that list.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub undropped: BTreeMap<PartitionId, u64>,
    /// The highest id of an expired partition that has left that list.
    #[serde(skip_serializing_if = "is_zero")]
    pub forgotten: PartitionId,
    /// Rises with every change to the table, from format level 2. Readers know stale routes by it.
    #[serde(skip_serializing_if = "is_zero")]
    pub version: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Departed {
    pub name: String,
    pub how: Ending,
    /// The sum of its buckets' last offsets, if that is known.
    pub offsets: Option<u64>,
    /// When it went. Routes leave that out.
    pub version: u64,
}

impl Expiry {
    const DEPARTED_MAX: usize = 256;

    pub fn note_departure(&mut self, id: PartitionId, name: String, how: Ending, offsets: Option<u64>) {
        self.departed.insert(id, Departed { name, how, offsets, version: self.version });
        let oldest = self.departed.iter().min_by_key(|(_, gone)| gone.version).map(|(id, gone)| (*id, gone.how));
        if let Some((oldest, how)) = oldest.filter(|_| self.departed.len() > Self::DEPARTED_MAX) {
            self.departed.remove(&oldest);
            self.undropped.remove(&oldest);
            self.forgotten = self.forgotten.max(if how == Ending::Expired { oldest } else { 0 });
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    pub name: String,
    pub at_ms: i64,
    pub how: Ending,
    /// Whether its last changes have been uploaded.
    pub is_stored: bool,
    /// When it was dropped from the lake, if it had retired before.
    pub erased_ms: Option<i64>,
}

impl Ended {
    /// From then on the table lacked its rows, or had them only in the lake.
    pub fn gone_ms(&self) -> i64 {
        self.erased_ms.unwrap_or(self.at_ms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Dropped,
    /// By its age, or by way of the lake. Its changes can still be read.
    Expired,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Hour,
    Day,
    Month,
    Quarter,
    Year,
}

impl Unit {
    fn pattern(self) -> &'static str {
        match self {
            Self::Hour => "yyyyMMddHH",
            Self::Day => "yyyyMMdd",
            Self::Month => "yyyyMM",
            Self::Quarter => "yyyyQ",
            Self::Year => "yyyy",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AutoPartition {
    unit: Unit,
    zone: TimeZone,
    precreate: i64,
    /// `None` keeps all.
    retention: Option<i64>,
    /// Which of the partition columns holds the period.
    part: usize,
    format: TimeFormat,
}

const TIME_UNIT: &str = "table.auto-partition.time-unit";
const KEY: &str = "table.auto-partition.key";
const DEFAULT_ZONE: &str = "UTC";
const DEFAULT_RETENTION: i64 = 7;

impl AutoPartition {
    pub const ENABLED: &str = "table.auto-partition.enabled";
    pub(super) const PRECREATE: &str = "table.auto-partition.num-precreate";
    pub const RETENTION: &str = "table.auto-partition.num-retention";
    pub(super) const TIME_ZONE: &str = "table.auto-partition.time-zone";
    pub const TIME_FORMAT: &str = "table.auto-partition.time-format";
    pub(super) const PERMANENT: [&str; 4] = [Self::TIME_FORMAT, TIME_UNIT, Self::TIME_ZONE, KEY];

    pub(super) fn retention_defaults() -> [(&'static str, String); 3] {
        [
            (Self::RETENTION, DEFAULT_RETENTION.to_string()),
            (TIME_UNIT, "DAY".into()),
            (Self::TIME_ZONE, DEFAULT_ZONE.into()),
        ]
    }

    pub(super) fn parse(
        TableDescriptor { options, partition_key, schema, .. }: &TableDescriptor,
    ) -> Result<Option<Self>> {
        let units = [
            ("HOUR", Unit::Hour),
            ("DAY", Unit::Day),
            ("MONTH", Unit::Month),
            ("QUARTER", Unit::Quarter),
            ("YEAR", Unit::Year),
        ];
        let unit = choice(options, TIME_UNIT, &units)?.unwrap_or(Unit::Day);
        let zone = options.get(Self::TIME_ZONE).map_or(DEFAULT_ZONE, |zone| zone.trim());
        let zone = time_zone::parse(zone)
            .ok_or_else(|| invalid(Self::TIME_ZONE, zone, "a zone like UTC, Europe/Paris or GMT+08:00"))?;
        let precreate = number(options, Self::PRECREATE, 0..=1000)?;
        let retention =
            Some(number(options, Self::RETENTION, i32::MIN.into()..=i32::MAX.into())?.unwrap_or(DEFAULT_RETENTION));
        // Switched off, a format still says which names are valid.
        let (is_on, pattern) = (flag(options, Self::ENABLED)?, options.get(Self::TIME_FORMAT));
        if !is_on && pattern.is_none() {
            return Ok(None);
        }
        let part = match (options.get(KEY), partition_key.len()) {
            (_, 0) => bail!(InvalidConfig, "{} needs a partitioned table", Self::ENABLED),
            (None, 1) => 0,
            (None, _) => {
                bail!(InvalidConfig, "with several partition columns, {KEY} must name the one that holds the time")
            }
            (Some(key), _) => partition_key
                .iter()
                .position(|name| name == key)
                .ok_or_else(|| invalid(KEY, key, "a partition column"))?,
        };
        let precreate = match (precreate, partition_key.len()) {
            (count, 1) => count.unwrap_or(2),
            (None | Some(0), _) => 0,
            _ => bail!(InvalidConfig, "{} must be 0 with several partition columns", Self::PRECREATE),
        };
        let kind = &schema.columns[schema.position(&partition_key[part])?].data_type.kind;
        let usual = match kind {
            TypeKind::String | TypeKind::Int | TypeKind::BigInt => unit.pattern(),
            TypeKind::Date if unit == Unit::Day => "yyyy-MM-dd",
            _ => bail!(
                InvalidConfig,
                "{}: column {} must be a STRING, an INT, a BIGINT or, by day, a DATE",
                Self::ENABLED,
                quote(&partition_key[part])
            ),
        };
        let pattern = pattern.map_or(usual, |pattern| pattern.trim());
        let format = TimeFormat::parse(pattern, unit.pattern()).ok_or_else(|| {
            let expected =
                format!("the fields of {} in that order, with -, _, digits or quoted letters between", unit.pattern());
            invalid(Self::TIME_FORMAT, pattern, &expected)
        })?;
        if *kind != TypeKind::String && pattern != usual {
            return Err(invalid(Self::TIME_FORMAT, pattern, &format!("{usual}, as the column is of type {kind}")));
        }
        let (precreate, retention) =
            (if is_on { precreate } else { 0 }, retention.filter(|count| is_on && *count >= 0));
        Ok(Some(Self { unit, zone, precreate, retention, part, format }))
    }

    fn period_at(&self, time: DateTime) -> u64 {
        let [year, month, day, hour] =
            [time.year().max(0), time.month().into(), time.day().into(), time.hour().into()].map(|n| n as u64);
        match self.unit {
            Unit::Hour => ((year * 100 + month) * 100 + day) * 100 + hour,
            Unit::Day => (year * 100 + month) * 100 + day,
            Unit::Month => year * 100 + month,
            Unit::Quarter => year * 10 + month.div_ceil(3),
            Unit::Year => year,
        }
    }

    /// The period `shift` after the present one; `None` if the calendar does not reach that far.
    fn shifted(&self, now_ms: i64, shift: i64) -> Option<u64> {
        let span = match self.unit {
            Unit::Hour => Span::new().try_hours(shift),
            Unit::Day => Span::new().try_days(shift),
            Unit::Month => Span::new().try_months(shift),
            Unit::Quarter => Span::new().try_months(shift * 3),
            Unit::Year => Span::new().try_years(shift),
        };
        let now = self.zone.to_datetime(Timestamp::from_millisecond(now_ms).ok()?);
        Some(self.period_at(now.checked_add(span.ok()?).ok()?))
    }

    pub fn current(&self, now_ms: i64) -> u64 {
        self.shifted(now_ms, 0).unwrap_or(0)
    }

    /// The oldest period that is kept.
    pub fn horizon(&self, now_ms: i64) -> u64 {
        self.retention.and_then(|count| self.shifted(now_ms, -count)).unwrap_or(0)
    }

    /// How many past periods are kept, as in "7 past days"; `None` if all are.
    pub fn retention_in_words(&self) -> Option<String> {
        let unit = format!("{:?}", self.unit).to_lowercase();
        self.retention.map(|count| format!("{count} past {unit}{}", if count == 1 { "" } else { "s" }))
    }

    /// The partitions to have ready.
    pub fn upcoming(&self, now_ms: i64) -> impl Iterator<Item = String> {
        (0..self.precreate).filter_map(move |shift| Some(self.name(self.shifted(now_ms, shift)?)))
    }

    pub fn pattern(&self) -> &str {
        &self.format.pattern
    }

    pub fn name(&self, period: u64) -> String {
        self.format.spell(period)
    }

    /// The period of a partition's name.
    pub fn period(&self, name: &str) -> Result<u64> {
        let part = name.split('$').nth(self.part).unwrap_or_default();
        let is_real = |&period: &u64| {
            let hours = match self.unit {
                Unit::Hour => period,
                Unit::Day => period * 100,
                Unit::Month => period * 10_000 + 100,
                Unit::Quarter => period / 10 * 1_000_000 + period % 10 * 30_000 + 100,
                Unit::Year => period * 1_000_000 + 10_100,
            };
            let [month, day, hour] = [hours / 10_000, hours / 100, hours].map(|n| (n % 100) as i8);
            self.name(period) == part && DateTime::new((hours / 1_000_000) as i16, month, day, hour, 0, 0, 0).is_ok()
        };
        let period = self.format.read(part).filter(is_real);
        period.ok_or_else(|| {
            error!(InvalidPartition, "partition {} is not a real time of the form {}", quote(name), self.pattern())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Field, Schema};

    fn rule(column: &str, options: &[(&str, &str)]) -> AutoPartition {
        let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list(column).unwrap(), Vec::new()));
        descriptor.partition_key = vec!["t".into()];
        let options = options.iter().chain(&[("enabled", "true")]);
        descriptor.options = options.map(|(k, v)| (format!("table.auto-partition.{k}"), v.to_string())).collect();
        AutoPartition::parse(&descriptor).unwrap().unwrap()
    }

    #[test]
    fn periods_follow_the_calendar_of_the_tables_zone() {
        let now_ms = "2026-03-10T23:30:00Z".parse::<Timestamp>().unwrap().as_millisecond();
        for (column, options, horizon, upcoming) in [
            ("t STRING", &[("num-retention", "3")][..], 20260307, ["20260310", "20260311"]),
            ("t STRING", &[("num-retention", "-1"), ("time-zone", "Asia/Tokyo")], 0, ["20260311", "20260312"]),
            ("t STRING", &[("time-zone", "GMT+00:30")], 20260304, ["20260311", "20260312"]),
            ("t STRING", &[("time-zone", "GMT-08:00")], 20260303, ["20260310", "20260311"]),
            ("t DATE", &[("num-retention", "10")], 20260228, ["2026-03-10", "2026-03-11"]),
            (
                "t STRING",
                &[("time-unit", "HOUR"), ("time-format", "uuuu-MM-dd'T'HH")],
                2026031016,
                ["2026-03-10T23", "2026-03-11T00"],
            ),
            ("t STRING", &[("time-unit", "QUARTER"), ("time-format", "yyyy_'Q'QQ")], 20242, ["2026_Q01", "2026_Q02"]),
            ("t BIGINT", &[("time-unit", "hour")], 2026031016, ["2026031023", "2026031100"]),
            ("t STRING", &[("time-unit", "MONTH")], 202508, ["202603", "202604"]),
            ("t STRING", &[("time-unit", "QUARTER")], 20242, ["20261", "20262"]),
            ("t INT", &[("time-unit", "YEAR"), ("num-retention", "2000000000")], 0, ["2026", "2027"]),
        ] {
            let rule = rule(column, options);
            assert_eq!(
                (rule.horizon(now_ms), Vec::from_iter(rule.upcoming(now_ms))),
                (horizon, upcoming.map(String::from).into())
            );
            assert_eq!(rule.period(upcoming[0]), Ok(rule.current(now_ms)));
        }
    }

    #[test]
    fn the_partition_that_went_first_is_forgotten_first() {
        let mut expiry = Expiry::default();
        for id in (1..=300).rev() {
            expiry.version += 1;
            expiry.note_departure(id, String::new(), Ending::Expired, None);
        }
        assert_eq!((Vec::from_iter(expiry.departed.into_keys()), expiry.forgotten), (Vec::from_iter(1..=256), 300));
    }

    #[test]
    fn only_real_times_name_partitions() {
        for name in ["", "20260230", "2026031", "2026-3-1", "+2026031", "202603100", "yesterday", HISTORICAL] {
            assert!(rule("t STRING", &[]).period(name).unwrap_err().message.contains("yyyyMMdd"), "{name}");
        }
        assert!(
            ["20260", "20265"].iter().all(|name| rule("t STRING", &[("time-unit", "QUARTER")]).period(name).is_err())
        );
    }
}
