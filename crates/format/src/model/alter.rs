//! What can be changed in a table that exists.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::options::check_known;
use super::text::quote;
use super::{ErrorCode, Field, History, Result, Table, TableOptions, bail};

/// Changes to a map of options or properties.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Edits {
    pub set: BTreeMap<String, String>,
    pub reset: Vec<String>,
}

impl Edits {
    pub fn apply(self, map: &mut BTreeMap<String, String>) {
        map.retain(|key, _| !self.reset.contains(key));
        map.extend(self.set);
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableChange {
    pub options: Edits,
    pub custom_properties: Edits,
    pub add_columns: Vec<Field>,
    /// Left to [`Table::resized`], which needs to know the partitions so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket_count: Option<u32>,
}

impl Table {
    pub fn altered(&self, change: TableChange, now_ms: i64) -> Result<Self> {
        let TableChange { options, custom_properties, add_columns, .. } = change;
        options
            .set
            .iter()
            .try_for_each(|(key, value)| check_known(key, value))
            .map_err(|e| e.with_code(ErrorCode::InvalidAlter))?;
        let is_new_aggregate = |key: &str| add_columns.iter().any(|c| key.starts_with(&format!("fields.{}.", c.name)));
        let is_fixed = |key: &&String| !TableOptions::ALTERABLE.contains(&key.as_str()) && !is_new_aggregate(key);
        if let Some(key) = options.set.keys().chain(&options.reset).find(is_fixed) {
            bail!(InvalidAlter, "{} cannot be altered; {} can", quote(key), TableOptions::ALTERABLE.join(", "));
        }
        let names_lake =
            |key: &&String| [TableOptions::LAKE_DATABASE, TableOptions::LAKE_TABLE].contains(&key.as_str());
        if let Some(key) =
            options.set.keys().chain(&options.reset).find(names_lake).filter(|_| self.history.lake.is_some())
        {
            bail!(InvalidAlter, "{key} cannot be altered once the table has had a lake");
        }
        for column in &add_columns {
            if self.descriptor.schema.position(&column.name).is_ok() {
                bail!(InvalidAlter, "table {} has a column {} already", self.path, quote(&column.name));
            }
            if !column.data_type.nullable {
                bail!(InvalidAlter, "column {} must be nullable, since the rows so far lack it", quote(&column.name));
            }
        }
        let (mut descriptor, mut history) =
            (self.descriptor.clone(), History { modified_ms: now_ms, ..self.history.clone() });
        if !add_columns.is_empty() {
            history.earlier_widths.push(self.columns().len() as u32);
            descriptor.schema.columns.extend(add_columns);
        }
        let names_historical = options.set.contains_key(TableOptions::HISTORICAL);
        options.apply(&mut descriptor.options);
        if self.options.historical
            && !names_historical
            && !super::options::flag(&descriptor.options, TableOptions::LAKE)?
        {
            descriptor.options.remove(TableOptions::HISTORICAL);
        }
        custom_properties.apply(&mut descriptor.custom_properties);
        let descriptor = descriptor.with_defaults(self.options.replication_factor.unwrap_or(1));
        let table = Self::new(self.id, self.path.clone(), history.earlier_widths.len() as u16 + 1, descriptor)?;
        if std::mem::discriminant(&table.options.merge_engine) != std::mem::discriminant(&self.options.merge_engine) {
            bail!(InvalidAlter, "only a table with table.merge-engine=aggregation can gain an aggregated column");
        }
        let table = table.with_history(history)?;
        table.check_historical_fits().map(|()| table)
    }
}
