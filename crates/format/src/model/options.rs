//! Table options, under Fluss's names. What is not implemented is refused by name.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::text::quote;
use super::{AutoPartition, DataType, Error, Result, Schema, TableDescriptor, TablePath, TypeKind, bail, error};

const MERGE_ENGINE: &str = "table.merge-engine";
const VERSION_COLUMN: &str = "table.merge-engine.versioned.ver-column";
const CHANGELOG_IMAGE: &str = "table.changelog.image";
const LOG_TTL: &str = "table.log.ttl";
const LOCAL_SEGMENTS_DEFAULT: i64 = 2;
const LOG_TTL_DAYS: u64 = 7;
const LAKE_FORMAT: &str = "table.datalake.format";
const KEY_FORMAT: &str = "table.kv.format-version";

const FRESHNESS: &str = "table.datalake.freshness";
const COMPRESSION: &str = "table.log.arrow.compression.type";
const ZSTD_LEVEL: &str = "table.log.arrow.compression.zstd.level";
const ID_CACHE: &str = "table.auto-increment.cache-size";

const ROW_TTL: &str = "table.kv.ttl";
const ROW_TIME_COLUMN: &str = "table.kv.ttl.time-column";
const LAKE_COMPACTION: &str = "table.datalake.auto-compaction";
const LAKE_EXPIRY: &str = "table.datalake.auto-expire-snapshot";

/// Options that take only one value.
const FIXED: [(&str, &str); 2] = [(LAKE_FORMAT, "paimon"), (KEY_FORMAT, "2")];

/// How changelog batches are compressed for Fluss's clients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ArrowCompression {
    None,
    Lz4,
    Zstd(i32),
}

/// How a log's rows travel to and from Fluss's Java client, if not in Arrow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowFormat {
    Compacted,
    Indexed,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MergeEngine {
    LastRow,
    FirstRow,
    Versioned {
        column: usize,
    },
    /// One function for each column.
    Aggregation(Vec<Aggregate>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Aggregate {
    Sum,
    Product,
    Min,
    Max,
    /// The first that is not null, under both of its names, as in Fluss.
    FirstValue,
    LastValue,
    LastValueIgnoreNulls,
    ListAgg {
        delimiter: String,
    },
    BoolAnd,
    BoolOr,
    /// The union of Roaring bitmaps, as Java writes them.
    Bitmap32,
    Bitmap64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeleteBehavior {
    Allow,
    Ignore,
    Disable,
    /// The default with a merge engine. Fluss's clients have their deletes ignored, and others are refused.
    Unchosen,
}

impl DeleteBehavior {
    /// Fluss's clients and nodes of format 1 must read the default as `IGNORE`. They take that in any case, so
    /// with a merge engine it is the case that tells the default from the table's own choice.
    const UNCHOSEN: &str = "IGNORE";
    pub(super) const CHOSEN_IGNORE: &str = "ignore";
}

/// How long a row lives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowTtl {
    pub duration: Duration,
    /// Without one, it counts from the row's last change.
    pub time_column: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    pub merge_engine: MergeEngine,
    pub delete_behavior: DeleteBehavior,
    /// Whether the changelog carries before-images (`FULL`) or not (`WAL`).
    pub full_image: bool,
    pub row_ttl: Option<RowTtl>,
    /// `None` keeps the log for ever.
    pub log_ttl: Option<Duration>,
    /// How long, and in how many segments, a replica keeps what remote storage has. The one being written counts.
    pub local_log_ttl: Option<Duration>,
    pub local_segments: usize,
    pub replication_factor: Option<u32>,
    /// It counts only where it is more than half of the replicas.
    pub min_in_sync: u32,
    pub standby: bool,
    pub compression: ArrowCompression,
    pub log_rows: Option<RowFormat>,
    /// How many auto-increment values a bucket reserves at a time.
    pub id_cache: u32,
    pub auto_partition: Option<AutoPartition>,
    pub lake: bool,
    pub freshness: Duration,
    pub historical: bool,
    pub compacts_lake: bool,
    pub expires_lake_snapshots: bool,
}

pub(super) type Options = BTreeMap<String, String>;

impl TableOptions {
    pub const REPLICATION_FACTOR: &str = "table.replication.factor";
    pub const MIN_IN_SYNC: &str = "table.min-in-sync-replicas";
    pub const STANDBY: &str = "table.kv.standby-replica.enabled";
    pub const LAKE: &str = "table.datalake.enabled";
    pub const HISTORICAL: &str = "table.datalake.historical-partition.enabled";
    pub const DELETE_BEHAVIOR: &str = "table.delete.behavior";
    pub const LOCAL_LOG_TTL: &str = "table.log.local-ttl";
    pub const LOCAL_SEGMENTS: &str = "table.log.tiered.local-segments";
    pub const STATISTICS: &str = "table.statistics.columns";
    pub const KV_FORMAT: &str = "table.kv.format";
    pub const LOG_FORMAT: &str = "table.log.format";
    pub const LAKE_DATABASE: &str = "table.datalake.database-name";
    pub const LAKE_TABLE: &str = "table.datalake.table-name";
    /// Release 0.1 does not know these.
    pub(super) const OF_SECOND_LEVEL: [&str; 11] = [
        ROW_TTL,
        ROW_TIME_COLUMN,
        Self::MIN_IN_SYNC,
        Self::LOCAL_LOG_TTL,
        Self::LOCAL_SEGMENTS,
        Self::LAKE_DATABASE,
        Self::LAKE_TABLE,
        LAKE_COMPACTION,
        LAKE_EXPIRY,
        Self::STATISTICS,
        AutoPartition::TIME_FORMAT,
    ];
    pub const ALTERABLE: [&str; 21] = [
        Self::LAKE_DATABASE,
        Self::LAKE_TABLE,
        LAKE_COMPACTION,
        LAKE_EXPIRY,
        Self::STATISTICS,
        AutoPartition::ENABLED,
        Self::REPLICATION_FACTOR,
        Self::MIN_IN_SYNC,
        Self::STANDBY,
        LOG_TTL,
        Self::LOCAL_LOG_TTL,
        Self::LOCAL_SEGMENTS,
        Self::DELETE_BEHAVIOR,
        Self::LAKE,
        FRESHNESS,
        Self::HISTORICAL,
        COMPRESSION,
        ZSTD_LEVEL,
        ID_CACHE,
        AutoPartition::PRECREATE,
        AutoPartition::RETENTION,
    ];

    /// Writes down the defaults that a stored table must keep even if later releases change theirs.
    pub(super) fn fill_defaults(options: &mut Options, replication_factor: u32, keyed: bool) {
        let has_merge_engine = Self::name_a_merge_engine(options);
        let mut default = |key: &str, value: &str| {
            options.entry(key.into()).or_insert_with(|| value.into());
        };
        default(LAKE_FORMAT, "paimon");
        if keyed {
            default(KEY_FORMAT, "2");
            default(Self::STANDBY, "true");
        }
        default(Self::REPLICATION_FACTOR, &replication_factor.to_string());
        if has_merge_engine {
            default(MERGE_ENGINE, "aggregation");
            default(Self::DELETE_BEHAVIOR, DeleteBehavior::UNCHOSEN);
        }
    }

    /// A column's aggregate is enough to select `aggregation`.
    pub(super) fn name_a_merge_engine(options: &Options) -> bool {
        options.keys().any(|key| key == MERGE_ENGINE || key.starts_with("fields."))
    }

    /// The options that decide how long data is kept, each with its default.
    pub fn retention_defaults(&self) -> Vec<(&'static str, String)> {
        let mut defaults = vec![(LOG_TTL, format!("{LOG_TTL_DAYS}d"))];
        if self.auto_partition.is_some() {
            defaults.extend(AutoPartition::retention_defaults());
        }
        defaults
    }

    pub(super) fn parse(descriptor: &TableDescriptor) -> Result<Self> {
        let TableDescriptor { options, schema, .. } = descriptor;
        let keyed = !schema.primary_key.is_empty();
        let needs_key = [MERGE_ENGINE, Self::DELETE_BEHAVIOR, Self::STANDBY, ROW_TTL];
        if let Some(key) = needs_key.iter().find(|key| !keyed && options.contains_key(**key)) {
            bail!(InvalidConfig, "{key} is only for tables with a primary key");
        }
        for (key, value) in options {
            check_known(key, value)?;
        }
        let merge_engine = merge_engine(options, schema)?;
        let behaviors = [
            ("ALLOW", DeleteBehavior::Allow),
            ("IGNORE", DeleteBehavior::Ignore),
            ("DISABLE", DeleteBehavior::Disable),
        ];
        let delete_behavior = match options.get(Self::DELETE_BEHAVIOR).map(String::as_str) {
            Some(DeleteBehavior::UNCHOSEN) if merge_engine != MergeEngine::LastRow => DeleteBehavior::Unchosen,
            _ => choice(options, Self::DELETE_BEHAVIOR, &behaviors)?.unwrap_or(DeleteBehavior::Allow),
        };
        let full_image = choice(options, CHANGELOG_IMAGE, &[("FULL", true), ("WAL", false)])?.unwrap_or(true);
        match merge_engine {
            MergeEngine::FirstRow | MergeEngine::Versioned { .. } if delete_behavior == DeleteBehavior::Allow => {
                bail!(
                    InvalidConfig,
                    "{}=ALLOW does not work with the first_row or versioned engine",
                    Self::DELETE_BEHAVIOR
                )
            }
            MergeEngine::Aggregation(_) if !full_image => {
                bail!(InvalidConfig, "{CHANGELOG_IMAGE}=WAL does not work with the aggregation engine")
            }
            _ => {}
        }
        let log_ttl = ttl(options, LOG_TTL, Some(Duration::from_secs(LOG_TTL_DAYS * 86_400)))?;
        let local_log_ttl = ttl(options, Self::LOCAL_LOG_TTL, log_ttl)?;
        if local_log_ttl.zip(log_ttl).is_some_and(|(local, whole)| local > whole) {
            bail!(InvalidConfig, "{} must not be longer than {LOG_TTL}", Self::LOCAL_LOG_TTL);
        }
        let local_segments = number(options, Self::LOCAL_SEGMENTS, 1..=i32::MAX.into())?;
        let level = number(options, ZSTD_LEVEL, 1..=22)?.unwrap_or(3) as i32;
        let codecs = [
            ("NONE", ArrowCompression::None),
            ("LZ4_FRAME", ArrowCompression::Lz4),
            ("ZSTD", ArrowCompression::Zstd(level)),
        ];
        let auto_partition = AutoPartition::parse(descriptor)?;
        let (lake, historical) = (flag(options, Self::LAKE)?, flag(options, Self::HISTORICAL)?);
        if historical && !keyed {
            bail!(InvalidConfig, "{}=true is only for tables with a primary key", Self::HISTORICAL);
        }
        let formats =
            [("ARROW", None), ("COMPACTED", Some(RowFormat::Compacted)), ("INDEXED", Some(RowFormat::Indexed))];
        let log_rows = choice(options, Self::LOG_FORMAT, &formats)?.flatten();
        let has_indexed_rows =
            choice(options, Self::KV_FORMAT, &[("COMPACTED", false), ("INDEXED", true)])? == Some(true);
        if keyed && log_rows == Some(RowFormat::Indexed) && !has_indexed_rows {
            bail!(InvalidConfig, "with a primary key, {}=INDEXED needs {}=INDEXED", Self::LOG_FORMAT, Self::KV_FORMAT);
        }
        let row_ttl = row_ttl(options, schema)?;
        if historical && row_ttl.is_some() {
            bail!(InvalidConfig, "{ROW_TTL} does not work with {}=true, whose rows are in the lake", Self::HISTORICAL);
        }
        check_statistics(options, schema)?;
        for key in [Self::LAKE_DATABASE, Self::LAKE_TABLE] {
            let check =
                |name: &String| TablePath::check_name("lake", name).map_err(|e| error!(InvalidConfig, "{key}: {e}"));
            options.get(key).map(check).transpose()?;
        }
        if historical && !(lake && flag(options, AutoPartition::ENABLED)? && descriptor.partition_key.len() == 1) {
            bail!(
                InvalidConfig,
                "{} needs {}=true, {}=true and exactly one partition column",
                Self::HISTORICAL,
                Self::LAKE,
                AutoPartition::ENABLED
            );
        }
        let replication_factor = number(options, Self::REPLICATION_FACTOR, 1..=64)
            .map_err(|e| e.with_code(super::ErrorCode::InvalidReplicationFactor))?;
        let min_in_sync = number(options, Self::MIN_IN_SYNC, 1..=64)?.unwrap_or(1);
        if let Some(replicas) = replication_factor.filter(|replicas| *replicas < min_in_sync) {
            bail!(InvalidConfig, "{}={min_in_sync} is more than the replica count, {replicas}", Self::MIN_IN_SYNC);
        }
        Ok(Self {
            merge_engine,
            delete_behavior,
            full_image,
            row_ttl,
            log_ttl,
            local_log_ttl: local_log_ttl.or(log_ttl),
            local_segments: local_segments.unwrap_or(LOCAL_SEGMENTS_DEFAULT) as usize,
            replication_factor: replication_factor.map(|count| count as u32),
            min_in_sync: min_in_sync as u32,
            standby: flag(options, Self::STANDBY)?,
            compression: choice(options, COMPRESSION, &codecs)?.unwrap_or(ArrowCompression::None),
            // That format cuts the zeros from the end of a BINARY, so a key would differ between snapshots and changes.
            log_rows: log_rows.filter(|format| !keyed || *format != RowFormat::Indexed),
            id_cache: number(options, ID_CACHE, 1..=1_000_000_000)?.unwrap_or(100_000) as u32,
            freshness: duration(options, FRESHNESS)?.unwrap_or(Duration::from_secs(180)),
            auto_partition,
            lake,
            historical,
            compacts_lake: !options.contains_key(LAKE_COMPACTION) || flag(options, LAKE_COMPACTION)?,
            expires_lake_snapshots: !options.contains_key(LAKE_EXPIRY) || flag(options, LAKE_EXPIRY)?,
        })
    }
}

pub(super) fn check_known(key: &str, value: &str) -> Result<()> {
    let permanent = [MERGE_ENGINE, VERSION_COLUMN, CHANGELOG_IMAGE, ROW_TTL, ROW_TIME_COLUMN];
    let formats = [TableOptions::KV_FORMAT, TableOptions::LOG_FORMAT];
    let free = permanent.into_iter().chain(formats).chain(AutoPartition::PERMANENT).chain(TableOptions::ALTERABLE);
    if let Some((_, only)) = FIXED.iter().find(|(fixed, _)| *fixed == key) {
        if !value.trim().eq_ignore_ascii_case(only) {
            bail!(InvalidConfig, "{key}={} is not supported; only {only} is", quote(value));
        }
    } else if !key.starts_with("fields.") && !free.clone().any(|known| known == key) {
        bail!(InvalidConfig, "the table option {} is not supported{}", quote(key), nearest(key, free));
    }
    Ok(())
}

fn row_ttl(options: &Options, schema: &Schema) -> Result<Option<RowTtl>> {
    let name = options.get(ROW_TIME_COLUMN);
    let Some(duration) = duration(options, ROW_TTL)? else {
        return name.map_or(Ok(None), |_| Err(error!(InvalidConfig, "{ROW_TIME_COLUMN} needs {ROW_TTL}")));
    };
    if duration.as_millis() == 0 {
        return Err(invalid(ROW_TTL, &options[ROW_TTL], "at least 1ms; leave it out to keep rows for ever"));
    }
    let time_column = name.map(|name| {
        let column = column_of(schema, ROW_TIME_COLUMN, name)?;
        match schema.columns[column].data_type.kind {
            TypeKind::BigInt | TypeKind::Timestamp(_) | TypeKind::TimestampLtz(_) => Ok(column),
            _ => Err(invalid(ROW_TIME_COLUMN, name, "a BIGINT or timestamp column")),
        }
    });
    Ok(Some(RowTtl { duration, time_column: time_column.transpose()? }))
}

fn check_statistics(options: &Options, schema: &Schema) -> Result<()> {
    let key = TableOptions::STATISTICS;
    let Some(names) = options.get(key) else { return Ok(()) };
    if !schema.primary_key.is_empty() {
        bail!(InvalidConfig, "{key} is only for tables without a primary key");
    }
    for name in names.split(',').map(str::trim).filter(|_| names.trim() != "*") {
        let data_type = &schema.columns[column_of(schema, key, name)?].data_type;
        if data_type.is_nested() || matches!(data_type.kind, TypeKind::Bytes | TypeKind::Binary(_)) {
            bail!(InvalidConfig, "{key}: column {} is of type {}, which has none", quote(name), data_type.kind);
        }
    }
    Ok(())
}

fn merge_engine(options: &Options, schema: &Schema) -> Result<MergeEngine> {
    let names = ["first_row", "versioned", "aggregation"].map(|name| (name, name));
    let name = choice(options, MERGE_ENGINE, &names)?;
    if name != Some("versioned") && options.contains_key(VERSION_COLUMN) {
        bail!(InvalidConfig, "{VERSION_COLUMN} needs {MERGE_ENGINE}=versioned");
    }
    if name != Some("aggregation")
        && let Some(key) = options.keys().find(|key| key.starts_with("fields."))
    {
        bail!(InvalidConfig, "{} needs {MERGE_ENGINE}=aggregation", quote(key));
    }
    Ok(match name {
        None => MergeEngine::LastRow,
        Some("first_row") => MergeEngine::FirstRow,
        Some("versioned") => {
            let name = options.get(VERSION_COLUMN);
            let name = name.ok_or_else(|| error!(InvalidConfig, "the versioned engine needs {VERSION_COLUMN}"))?;
            let column = column_of(schema, VERSION_COLUMN, name)?;
            use TypeKind::{BigInt, Int, Timestamp, TimestampLtz};
            if !matches!(schema.columns[column].data_type.kind, Int | BigInt | Timestamp(_) | TimestampLtz(_)) {
                return Err(invalid(VERSION_COLUMN, name, "an INT, BIGINT or timestamp column"));
            }
            MergeEngine::Versioned { column }
        }
        Some(_) => MergeEngine::Aggregation(aggregates(options, schema)?),
    })
}

fn aggregates(options: &Options, schema: &Schema) -> Result<Vec<Aggregate>> {
    let mut functions = vec![Aggregate::LastValueIgnoreNulls; schema.columns.len()];
    let mut understood = Vec::new();
    for (key, value) in options {
        let Some(name) = key.strip_prefix("fields.").and_then(|rest| rest.strip_suffix(".agg")) else { continue };
        let column = column_of(schema, key, name)?;
        if schema.primary_key.iter().any(|key_column| key_column == name) {
            bail!(InvalidConfig, "{}: a key column cannot be aggregated", quote(key));
        }
        let delimiter_key = format!("fields.{name}.{}.delimiter", value.trim().to_ascii_lowercase());
        let list = Aggregate::ListAgg { delimiter: options.get(&delimiter_key).map_or(",", String::as_str).into() };
        let known = [
            ("sum", Aggregate::Sum),
            ("product", Aggregate::Product),
            ("min", Aggregate::Min),
            ("max", Aggregate::Max),
            ("first_value", Aggregate::FirstValue),
            ("first_value_ignore_nulls", Aggregate::FirstValue),
            ("last_value", Aggregate::LastValue),
            ("last_value_ignore_nulls", Aggregate::LastValueIgnoreNulls),
            ("listagg", list.clone()),
            ("string_agg", list),
            ("bool_and", Aggregate::BoolAnd),
            ("bool_or", Aggregate::BoolOr),
            ("rbm32", Aggregate::Bitmap32),
            ("rbm64", Aggregate::Bitmap64),
        ];
        functions[column] = choice(options, key, &known)?.expect("the key comes from these options");
        let data_type = &schema.columns[column].data_type;
        if !functions[column].accepts(data_type) {
            bail!(InvalidConfig, "{}: {value} does not work on {}", quote(key), data_type.kind);
        }
        understood.push(key.clone());
        if matches!(functions[column], Aggregate::ListAgg { .. }) {
            understood.push(delimiter_key);
        }
    }
    match options.keys().find(|key| key.starts_with("fields.") && !understood.contains(key)) {
        Some(key) => bail!(InvalidConfig, "the table option {} is not supported; use fields.COLUMN.agg", quote(key)),
        None => Ok(functions),
    }
}

impl Aggregate {
    fn accepts(&self, data_type: &DataType) -> bool {
        use TypeKind::{Binary, Boolean, Bytes};
        match self {
            Self::Sum | Self::Product => data_type.is_numeric(),
            Self::Min | Self::Max => !data_type.is_nested() && !matches!(data_type.kind, Boolean | Bytes | Binary(_)),
            Self::ListAgg { .. } => data_type.kind == TypeKind::String,
            Self::BoolAnd | Self::BoolOr => data_type.kind == Boolean,
            Self::Bitmap32 | Self::Bitmap64 => data_type.kind == Bytes,
            _ => true,
        }
    }
}

fn column_of(schema: &Schema, key: &str, name: &str) -> Result<usize> {
    schema.position(name).map_err(|e| error!(InvalidConfig, "{}: {e}", quote(key)))
}

pub(super) fn flag(options: &Options, key: &str) -> Result<bool> {
    Ok(choice(options, key, &[("true", true), ("false", false)])?.unwrap_or(false))
}

pub(super) fn number(options: &Options, key: &str, range: RangeInclusive<i64>) -> Result<Option<i64>> {
    let parse = |text: &String| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| invalid(key, text, &format!("a number from {} to {}", range.start(), range.end())))
    };
    options.get(key).map(parse).transpose()
}

/// Fluss's Java client writes `3 min` or `7 d`. A bare number is refused, since its unit is a guess.
fn duration(options: &Options, key: &str) -> Result<Option<Duration>> {
    let parse = |text: &String| {
        let compact = text.replace(' ', "").to_lowercase();
        humantime::parse_duration(&compact).map_err(|_| invalid(key, text, "a duration like 30s or 7d"))
    };
    options.get(key).map(parse).transpose()
}

/// `None` is for ever.
fn ttl(options: &Options, key: &str, default: Option<Duration>) -> Result<Option<Duration>> {
    match options.get(key).map(|ttl| ttl.trim()) {
        Some("0" | "-1") => Ok(None),
        _ => Ok(duration(options, key)?.or(default).filter(|ttl| !ttl.is_zero())),
    }
}

pub(super) fn choice<T: Clone>(options: &Options, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = options.get(key) else { return Ok(None) };
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim())) {
        Some((_, chosen)) => Ok(Some(chosen.clone())),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(invalid(key, value, &format!("one of {}", names.join(", "))))
        }
    }
}

pub(super) fn invalid(key: &str, value: &str, expected: &str) -> Error {
    error!(InvalidConfig, "{key}={} is not valid: expected {expected}", quote(value))
}

/// "; did you mean X?" if one of `known` is close to `name`, and otherwise nothing.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name: String = name.to_lowercase().chars().take(200).collect();
    let scored = known.into_iter().map(|k| (strsim::normalized_damerau_levenshtein(&name, &k.to_lowercase()), k));
    let best = scored.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or_else(String::new, |(_, best)| format!("; did you mean {}?", quote(best)))
}
