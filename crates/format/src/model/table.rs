use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::text::quote;
use super::{
    Error, ErrorCode, Field, LakeName, PartitionId, Result, Schema, TableId, TableOptions, TablePath, TypeKind, Value,
    bail, limits,
};

/// A table as its creator describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TableDescriptor {
    pub schema: Schema,
    pub partition_key: Vec<String>,
    /// Empty means the primary key without the partition columns.
    pub bucket_key: Vec<String>,
    /// Buckets in each new partition. Zero means the cluster's default.
    pub bucket_count: u32,
    pub options: BTreeMap<String, String>,
    pub comment: String,
    /// Kept for clients. One that starts with `paimon.` is refused unless the lake is written that way.
    pub custom_properties: BTreeMap<String, String>,
}

impl TableDescriptor {
    pub fn new(schema: Schema) -> Self {
        Self { schema, ..Self::default() }
    }

    /// For a copy, which cannot share a lake.
    #[doc(hidden)]
    pub fn forget_lake_name(&mut self) {
        self.options.retain(|key, _| key != TableOptions::LAKE_DATABASE && key != TableOptions::LAKE_TABLE);
    }

    /// Fills in everything that the creator left to us.
    pub fn with_defaults(mut self, replication_factor: u32) -> Self {
        let Schema { columns, primary_key, .. } = &mut self.schema;
        for column in columns.iter_mut().filter(|column| primary_key.contains(&column.name)) {
            column.data_type.nullable = false;
        }
        if self.bucket_key.is_empty() {
            self.bucket_key = primary_key.iter().filter(|name| !self.partition_key.contains(name)).cloned().collect();
        }
        self.bucket_count = self.bucket_count.max(1);
        TableOptions::fill_defaults(&mut self.options, replication_factor, !primary_key.is_empty());
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// How many columns schemas 1, 2, ... had. Columns are only ever added, at the end.
    pub earlier_widths: Vec<u32>,
    /// The bucket count of the partitions up to each id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub earlier_buckets: BTreeMap<PartitionId, u32>,
    pub created_ms: i64,
    pub modified_ms: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed: Option<Renamed>,
    /// Given for good when the lake is first switched on, from format level 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lake: Option<LakeName>,
}

/// Clients remember which id a name has, so a table that is renamed or brought back gets a new one for them. Its replicas
/// and files keep the first. [`Table::id`] is the public one in routes, and the stored one in orders and the catalogue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Renamed {
    pub public_id: TableId,
    pub stored_id: TableId,
    pub first_path: TablePath,
}

/// A checked table, with its column names resolved to positions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "StoredTable", try_from = "StoredTable")]
pub struct Table {
    pub id: TableId,
    pub path: TablePath,
    pub schema_id: u16,
    pub descriptor: TableDescriptor,
    pub options: TableOptions,
    pub primary_key: Vec<usize>,
    /// The primary key without the partition columns: what RocksDB is keyed by.
    pub stored_key: Vec<usize>,
    pub bucket_key: Vec<usize>,
    pub partition_key: Vec<usize>,
    pub auto_increment: Option<usize>,
    pub history: History,
}

impl Table {
    pub fn new(id: TableId, path: TablePath, schema_id: u16, descriptor: TableDescriptor) -> Result<Self> {
        let schema = &descriptor.schema;
        schema.check()?;
        let positions = |role, names| schema.positions(role, names).map_err(|e| e.with_code(ErrorCode::InvalidTable));
        let primary_key = positions("primary key", &schema.primary_key)?;
        let partition_key = positions("partition key", &descriptor.partition_key)?;
        let bucket_key = positions("bucket key", &descriptor.bucket_key)?;
        let stored_key: Vec<_> = primary_key.iter().copied().filter(|c| !partition_key.contains(c)).collect();
        let name = |column: &usize| quote(&schema.columns[*column].name);
        let keyed = !primary_key.is_empty();
        if let Some(column) = partition_key.iter().find(|column| keyed && !primary_key.contains(column)) {
            bail!(InvalidTable, "the partition column {} must be part of the primary key", name(column));
        }
        if let Some(column) =
            partition_key.iter().find(|c| matches!(schema.columns[**c].data_type.kind, TypeKind::Decimal { .. }))
        {
            bail!(InvalidTable, "the partition column {} cannot be a DECIMAL", name(column));
        }
        if keyed && (stored_key.is_empty() || bucket_key.is_empty()) {
            bail!(InvalidTable, "the primary key needs a column besides the partition columns");
        }
        if let Some(column) =
            bucket_key.iter().find(|c| partition_key.contains(c) || (keyed && !stored_key.contains(c)))
        {
            bail!(
                InvalidTable,
                "the bucket key column {} must not partition the table, and must be in its primary key if it has one",
                name(column)
            );
        }
        if let Some(column) = primary_key.iter().find(|column| schema.columns[**column].data_type.nullable) {
            bail!(InvalidTable, "the key column {} must be NOT NULL", name(column));
        }
        if !(1..=limits::BUCKETS_PER_PARTITION).contains(&descriptor.bucket_count) {
            bail!(InvalidTable, "the bucket count must be 1 to {}", limits::BUCKETS_PER_PARTITION);
        }
        let notes =
            descriptor.options.iter().chain(&descriptor.custom_properties).flat_map(|(key, value)| [key, value]);
        let notes = notes.chain(schema.columns.iter().map(|column| &column.comment)).chain([&descriptor.comment]);
        if notes.map(String::len).sum::<usize>() > limits::PROPERTY_BYTES {
            bail!(TooLarge, "a table's comments, options and properties may take at most 1 MiB");
        }
        let (options, auto_increment) = (TableOptions::parse(&descriptor)?, schema.auto_increment_position()?);
        let history = History::default();
        Ok(Self {
            id,
            path,
            schema_id,
            descriptor,
            options,
            primary_key,
            stored_key,
            bucket_key,
            partition_key,
            auto_increment,
            history,
        })
    }

    pub fn with_history(self, history: History) -> Result<Self> {
        let last_key_column = self.primary_key.iter().chain(&self.bucket_key).chain(&self.partition_key).max();
        let possible = last_key_column.map_or(1, |column| column + 1)..=self.columns().len();
        if history.earlier_widths.len() + 1 != usize::from(self.schema_id)
            || !history.earlier_widths.iter().all(|width| possible.contains(&(*width as usize)))
        {
            bail!(
                InvalidTable,
                "the earlier widths of table {} do not lead to its schema {}",
                self.path,
                self.schema_id
            );
        }
        if !history.earlier_buckets.values().all(|count| (1..=limits::BUCKETS_PER_PARTITION).contains(count)) {
            bail!(InvalidTable, "each earlier bucket count must be 1 to {}", limits::BUCKETS_PER_PARTITION);
        }
        Ok(Self { history, ..self })
    }

    /// The columns of this schema or an earlier one.
    pub fn columns_at(&self, schema_id: u16) -> Result<&[Field]> {
        match self.history.earlier_widths.get(usize::from(schema_id).wrapping_sub(1)) {
            Some(width) => Ok(&self.columns()[..*width as usize]),
            None if schema_id == self.schema_id => Ok(self.columns()),
            None => bail!(SchemaNotExist, "table {} has schemas 1 to {}, not {schema_id}", self.path, self.schema_id),
        }
    }

    pub fn public_id(&self) -> TableId {
        self.history.renamed.as_ref().map_or(self.id, |renamed| renamed.public_id)
    }

    pub fn stored_id(&self) -> TableId {
        self.history.renamed.as_ref().map_or(self.id, |renamed| renamed.stored_id)
    }

    pub fn first_path(&self) -> &TablePath {
        self.history.renamed.as_ref().map_or(&self.path, |renamed| &renamed.first_path)
    }

    pub fn renamed(&self, path: TablePath, public_id: TableId) -> Self {
        let renamed = Some(Renamed { public_id, stored_id: self.stored_id(), first_path: self.first_path().clone() });
        Self { path, history: History { renamed, ..self.history.clone() }, ..self.clone() }
    }

    /// Another table, with the columns that this one had under an earlier schema.
    pub fn copy_as_of(&self, schema_id: u16, id: TableId, path: TablePath, now_ms: i64) -> Result<Self> {
        let mut descriptor = self.descriptor.clone();
        for later in descriptor.schema.columns.split_off(self.columns_at(schema_id)?.len()) {
            let own = [".agg", ".listagg.delimiter", ".string_agg.delimiter"];
            own.iter().for_each(|suffix| drop(descriptor.options.remove(&format!("fields.{}{suffix}", later.name))));
        }
        descriptor.forget_lake_name();
        let earlier_widths = self.history.earlier_widths[..usize::from(schema_id) - 1].to_vec();
        let (earlier_buckets, created_ms, modified_ms) = (self.history.earlier_buckets.clone(), now_ms, now_ms);
        let history = History { earlier_widths, earlier_buckets, created_ms, modified_ms, ..History::default() };
        Self::new(id, path, schema_id, descriptor)?.with_history(history)
    }

    pub fn is_log(&self) -> bool {
        self.primary_key.is_empty()
    }

    pub fn check_keyed(&self) -> Result<()> {
        if self.is_log() {
            bail!(
                NoPrimaryKey,
                "table {} has no primary key: rows can only be appended, scanned and followed",
                self.path
            );
        }
        Ok(())
    }

    pub fn columns(&self) -> &[Field] {
        &self.descriptor.schema.columns
    }

    pub fn is_partitioned(&self) -> bool {
        !self.partition_key.is_empty()
    }

    /// The values of the key `columns`, which must be exactly the cells that are given.
    pub fn pick_key(&self, columns: &[usize], mut cells: Vec<Option<Value>>) -> Result<Vec<Value>> {
        self.check_keyed()?;
        let key: Option<Vec<_>> = columns.iter().map(|column| cells[*column].take()).collect();
        let Some(key) = key.filter(|_| cells.iter().all(Option::is_none)) else {
            let names: Vec<_> = columns.iter().map(|column| quote(&self.columns()[*column].name)).collect();
            bail!(InvalidRecord, "a key of {} is exactly the columns {}", self.path, names.join(", "));
        };
        Ok(key)
    }

    /// A table made from a column list, for tests of the layers above.
    #[cfg(any(test, feature = "samples"))]
    pub fn example(columns: &str, key: &[&str], options: &[(&str, &str)]) -> Result<Self> {
        let key = key.iter().map(|name| name.to_string()).collect();
        let mut descriptor = TableDescriptor::new(Schema::new(Field::parse_list(columns)?, key));
        descriptor.options = options.iter().map(|(k, v)| (k.to_string(), v.to_string())).collect();
        Self::new(1, "example".parse()?, 1, descriptor.with_defaults(1))
    }
}

#[derive(Serialize, Deserialize)]
struct StoredTable {
    id: TableId,
    path: TablePath,
    schema_id: u16,
    descriptor: TableDescriptor,
    history: History,
}

impl From<Table> for StoredTable {
    fn from(Table { id, path, schema_id, descriptor, history, .. }: Table) -> Self {
        Self { id, path, schema_id, descriptor, history }
    }
}

impl TryFrom<StoredTable> for Table {
    type Error = Error;

    fn try_from(stored: StoredTable) -> Result<Self> {
        Self::new(stored.id, stored.path, stored.schema_id, stored.descriptor)?.with_history(stored.history)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_would_be_ignored_are_refused_by_name() {
        for (key, value, expected) in [
            ("table.merge-engin", "first_row", "did you mean \"table.merge-engine\"?"),
            ("table.datalake.format", "iceberg", "only paimon is"),
            ("table.merge-engine", "versioned", "needs table.merge-engine.versioned.ver-column"),
            ("fields.name.agg", "sum", "sum does not work on STRING"),
            ("fields.id.agg", "sum", "a key column cannot be aggregated"),
            ("fields.nam.agg", "max", "did you mean \"name\"?"),
            ("fields.name.agg", "median", "expected one of sum, product"),
            ("fields.name.sorted", "true", "\"fields.name.sorted\" is not supported"),
            ("table.log.ttl", "soon", "expected a duration"),
        ] {
            let error = Table::example("id INT, name STRING", &["id"], &[(key, value)]).unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidConfig);
            assert!(error.message.contains(expected), "{key}={value}: {error}");
        }
    }
}
