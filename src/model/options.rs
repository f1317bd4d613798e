//! Table options, under Fluss's names. What is not implemented is refused by name.

use std::collections::BTreeMap;
use std::time::Duration;

use super::text::quote;
use super::{DataType, Error, Result, Schema, TypeKind, bail, error};

const MERGE_ENGINE: &str = "table.merge-engine";
const VERSION_COLUMN: &str = "table.merge-engine.versioned.ver-column";
const DELETE_BEHAVIOR: &str = "table.delete.behavior";
const CHANGELOG_IMAGE: &str = "table.changelog.image";
const LOG_TTL: &str = "table.log.ttl";
const LAKE_FORMAT: &str = "table.datalake.format";
const KEY_FORMAT: &str = "table.kv.format-version";

/// Options of which only one value works.
const FIXED: [(&str, &str); 6] = [
    (LAKE_FORMAT, "paimon"),
    (KEY_FORMAT, "2"),
    ("table.kv.format", "COMPACTED"),
    ("table.datalake.enabled", "false"),
    ("table.datalake.historical-partition.enabled", "false"),
    ("table.auto-partition.enabled", "false"),
];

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
    FirstValue,
    FirstValueIgnoreNulls,
    LastValue,
    LastValueIgnoreNulls,
    ListAgg { delimiter: String },
    BoolAnd,
    BoolOr,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeleteBehavior {
    Allow,
    Ignore,
    Disable,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableOptions {
    pub merge_engine: MergeEngine,
    pub delete_behavior: DeleteBehavior,
    /// Whether the changelog carries before-images (`FULL`) or not (`WAL`).
    pub full_image: bool,
    /// `None` keeps the log for ever.
    pub log_ttl: Option<Duration>,
    pub replication_factor: Option<u32>,
    pub standby: bool,
}

type Options = BTreeMap<String, String>;

impl TableOptions {
    pub const REPLICATION_FACTOR: &str = "table.replication.factor";
    pub const STANDBY: &str = "table.kv.standby-replica.enabled";
    pub const ALTERABLE: [&str; 3] = [Self::REPLICATION_FACTOR, Self::STANDBY, LOG_TTL];

    /// Writes down the defaults that a stored table must keep even if later releases change theirs.
    pub(super) fn fill_defaults(options: &mut Options, replication_factor: u32) {
        let aggregates = options.keys().any(|key| key.starts_with("fields."));
        let mut default = |key: &str, value: &str| {
            options.entry(key.into()).or_insert_with(|| value.into());
        };
        default(LAKE_FORMAT, "paimon");
        default(KEY_FORMAT, "2");
        default(Self::STANDBY, "true");
        default(Self::REPLICATION_FACTOR, &replication_factor.to_string());
        if aggregates {
            default(MERGE_ENGINE, "aggregation");
        }
        if options.contains_key(MERGE_ENGINE) {
            options.entry(DELETE_BEHAVIOR.into()).or_insert_with(|| "IGNORE".into());
        }
    }

    pub(super) fn parse(options: &Options, schema: &Schema) -> Result<Self> {
        for (key, value) in options {
            check_known(key, value)?;
        }
        let merge_engine = merge_engine(options, schema)?;
        let behaviors = [
            ("ALLOW", DeleteBehavior::Allow),
            ("IGNORE", DeleteBehavior::Ignore),
            ("DISABLE", DeleteBehavior::Disable),
        ];
        let delete_behavior = choice(options, DELETE_BEHAVIOR, &behaviors)?.unwrap_or(DeleteBehavior::Allow);
        let full_image = choice(options, CHANGELOG_IMAGE, &[("FULL", true), ("WAL", false)])?.unwrap_or(true);
        match merge_engine {
            MergeEngine::FirstRow | MergeEngine::Versioned { .. } if delete_behavior == DeleteBehavior::Allow => {
                bail!(InvalidConfig, "{DELETE_BEHAVIOR}=ALLOW does not work with the first_row or versioned engine")
            }
            MergeEngine::Aggregation(_) if !full_image => {
                bail!(InvalidConfig, "{CHANGELOG_IMAGE}=WAL does not work with the aggregation engine")
            }
            _ => {}
        }
        let log_ttl = match options.get(LOG_TTL).map_or("7d", |ttl| ttl.trim()) {
            "0" | "-1" => None,
            ttl => Some(humantime::parse_duration(ttl).map_err(|_| invalid(LOG_TTL, ttl, "a duration like 7d"))?),
        };
        let replication_factor = options.get(Self::REPLICATION_FACTOR).map(|factor| {
            let count = factor.trim().parse().ok().filter(|count| *count > 0);
            count.ok_or_else(|| invalid(Self::REPLICATION_FACTOR, factor, "a number above 0"))
        });
        Ok(Self {
            merge_engine,
            delete_behavior,
            full_image,
            log_ttl: log_ttl.filter(|ttl| !ttl.is_zero()),
            replication_factor: replication_factor.transpose()?,
            standby: choice(options, Self::STANDBY, &[("true", true), ("false", false)])?.unwrap_or(false),
        })
    }
}

fn check_known(key: &str, value: &str) -> Result<()> {
    let free =
        [MERGE_ENGINE, VERSION_COLUMN, DELETE_BEHAVIOR, CHANGELOG_IMAGE].into_iter().chain(TableOptions::ALTERABLE);
    if let Some((_, only)) = FIXED.iter().find(|(fixed, _)| *fixed == key) {
        if !value.trim().eq_ignore_ascii_case(only) {
            bail!(InvalidConfig, "{key}={} is not supported; only {only} is", quote(value));
        }
    } else if !key.starts_with("fields.") && !free.clone().any(|known| known == key) {
        bail!(InvalidConfig, "the table option {} is not supported{}", quote(key), nearest(key, free));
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
            ("first_value_ignore_nulls", Aggregate::FirstValueIgnoreNulls),
            ("last_value", Aggregate::LastValue),
            ("last_value_ignore_nulls", Aggregate::LastValueIgnoreNulls),
            ("listagg", list.clone()),
            ("string_agg", list),
            ("bool_and", Aggregate::BoolAnd),
            ("bool_or", Aggregate::BoolOr),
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
            _ => true,
        }
    }
}

fn column_of(schema: &Schema, key: &str, name: &str) -> Result<usize> {
    schema.position(name).map_err(|e| error!(InvalidConfig, "{}: {e}", quote(key)))
}

fn choice<T: Clone>(options: &Options, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let Some(value) = options.get(key) else { return Ok(None) };
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim())) {
        Some((_, chosen)) => Ok(Some(chosen.clone())),
        None => {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            Err(invalid(key, value, &format!("one of {}", names.join(", "))))
        }
    }
}

fn invalid(key: &str, value: &str, expected: &str) -> Error {
    error!(InvalidConfig, "{key}={} is not valid: expected {expected}", quote(value))
}

/// "; did you mean X?" if one of `known` is close to `name`, and otherwise nothing.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let name: String = name.to_lowercase().chars().take(200).collect();
    let scored = known.into_iter().map(|k| (strsim::normalized_damerau_levenshtein(&name, &k.to_lowercase()), k));
    let best = scored.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map_or_else(String::new, |(_, best)| format!("; did you mean {}?", quote(best)))
}
