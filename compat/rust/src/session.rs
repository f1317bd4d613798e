//! One connection, and the operations on it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fluss::client::{AppendWriter, FlussAdmin, FlussConnection, FlussTable, LogScanner, TableScan, UpsertWriter};
use fluss::config::Config;
use fluss::metadata::{
    AddColumn, AlterConfig, AlterConfigOpType, AlterTableChanges, BucketStatsRequest, ColumnPositionType, DataType,
    DatabaseDescriptor, JsonSerde, PartitionSpec, RowType, Schema, TableBucket, TableDescriptor, TablePath,
};
use fluss::row::ColumnarRow;
use fluss::rpc::message::OffsetSpec;
use futures::future::try_join_all;
use serde_json::{Value as Json, json};

use crate::values::{from_row, to_row};

pub struct Session {
    connection: &'static FlussConnection,
    admin: Arc<FlussAdmin>,
    tables: HashMap<TablePath, Table>,
    scanners: Vec<Option<Scanner>>,
}

struct Table {
    handle: FlussTable<'static>,
    appender: Option<AppendWriter>,
    /// By target columns.
    upserters: HashMap<Vec<String>, UpsertWriter>,
}

struct Scanner {
    log: LogScanner,
    row_type: RowType,
    partitions: HashMap<i64, String>,
}

impl Session {
    pub async fn connect(request: &Json) -> Result<Self> {
        let mut config = Config {
            bootstrap_servers: text(&request["bootstrap"])?.into(),
            writer_enable_idempotence: request["idempotence"] != false,
            ..Config::default()
        };
        if let Some(user) = request["user"].as_str() {
            config.security_protocol = "sasl".into();
            config.security_sasl_username = user.into();
            config.security_sasl_password = text(&request["password"])?.into();
        }
        // Leaked, because table handles borrow it.
        let connection = Box::leak(Box::new(FlussConnection::new(config).await?));
        Ok(Self { admin: connection.get_admin()?, connection, tables: HashMap::new(), scanners: Vec::new() })
    }

    pub async fn answer(&mut self, request: &Json) -> Result<Json> {
        let admin = self.admin.clone();
        let (name, path) = (|| text(&request["name"]), || path_of(request));
        let (if_exists, if_not_exists) = (request["if_exists"] == true, request["if_not_exists"] == true);
        let spec = || Ok::<_, anyhow::Error>(PartitionSpec::new(texts_by_name(&request["spec"])?));
        Ok(match text(&request["op"])? {
            "create_database" => {
                let comment = request["comment"].as_str();
                let descriptor = comment.map(|comment| DatabaseDescriptor::builder().comment(comment).build());
                json!(admin.create_database(name()?, descriptor.as_ref(), if_not_exists).await?)
            }
            "drop_database" => json!(admin.drop_database(name()?, if_exists, request["cascade"] == true).await?),
            "list_databases" => json!(admin.list_databases().await?),
            "database_exists" => json!(admin.database_exists(name()?).await?),
            "database_info" => {
                json!({ "comment": admin.get_database_info(name()?).await?.database_descriptor().comment() })
            }
            "create_table" => json!(admin.create_table(&path()?, &descriptor(request)?, if_not_exists).await?),
            "drop_table" => {
                self.tables.remove(&path()?);
                json!(admin.drop_table(&path()?, if_exists).await?)
            }
            "list_tables" => json!(admin.list_tables(text(&request["database"])?).await?),
            "table_exists" => json!(admin.table_exists(&path()?).await?),
            "table_info" => {
                let info = admin.get_table_info(&path()?).await?;
                json!({
                    "columns": info.get_schema().column_names(),
                    "key": info.get_primary_keys(),
                    "partition_by": info.get_partition_keys().to_vec(),
                    "bucket_key": info.get_bucket_keys(),
                    "buckets": info.get_num_buckets(),
                    "options": info.get_properties(),
                    "comment": info.get_comment(),
                    "schema_id": info.get_schema_id(),
                })
            }
            "add_column" | "alter_options" => json!(admin.alter_table(&path()?, false, alteration(request)?).await?),
            "row_count" => self.row_count(&path()?).await?,
            "create_partition" => json!(admin.create_partition(&path()?, &spec()?, if_not_exists).await?),
            "drop_partition" => json!(admin.drop_partition(&path()?, &spec()?, if_exists).await?),
            "list_partitions" => self.partitions(&path()?).await?.into_values().collect(),
            "reopen" => {
                self.tables.remove(&path()?);
                self.table(request).await?;
                Json::Null
            }
            "write" => json!(self.table(request).await?.write(request).await?),
            "lookup" => self.table(request).await?.lookup(list(&request["keys"])).await?,
            "prefix_lookup" => self.table(request).await?.prefix_lookup(&request["prefix"]).await?,
            "limit_scan" => self.limit_scan(request).await?,
            "offsets" => self.offsets(request).await?,
            "subscribe" => self.subscribe(request).await?,
            "poll" => {
                let timeout = Duration::from_millis(number(&request["timeout_ms"])?);
                self.scanner(request)?.as_ref().context("the scanner is closed")?.poll(timeout).await?
            }
            "unsubscribe" => {
                self.scanner(request)?.take();
                Json::Null
            }
            other => bail!("the Rust driver has no operation {other}"),
        })
    }

    async fn table(&mut self, request: &Json) -> Result<&mut Table> {
        Ok(match self.tables.entry(path_of(request)?) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(slot) => {
                let handle = self.connection.get_table(slot.key()).await?;
                slot.insert(Table { handle, appender: None, upserters: HashMap::new() })
            }
        })
    }

    fn scanner(&mut self, request: &Json) -> Result<&mut Option<Scanner>> {
        self.scanners.get_mut(number::<usize>(&request["scanner"])?).context("no such scanner")
    }

    async fn partitions(&self, path: &TablePath) -> Result<HashMap<i64, String>> {
        let infos = self.admin.list_partition_infos(path).await?;
        Ok(infos.iter().map(|info| (info.get_partition_id(), info.get_partition_name())).collect())
    }

    async fn partition_id(&self, path: &TablePath, name: &Json) -> Result<Option<i64>> {
        let Some(name) = name.as_str() else { return Ok(None) };
        let found = self.partitions(path).await?.into_iter().find(|(_, other)| other == name);
        Ok(Some(found.context("no such partition")?.0))
    }

    async fn row_count(&self, path: &TablePath) -> Result<Json> {
        let info = self.admin.get_table_info(path).await?;
        let partitions = match info.is_partitioned() {
            true => self.partitions(path).await?.into_keys().map(Some).collect(),
            false => vec![None],
        };
        let buckets = partitions
            .into_iter()
            .flat_map(|partition| (0..info.get_num_buckets()).map(move |id| BucketStatsRequest::new(partition, id)));
        let stats = self.admin.get_table_stats(info.get_table_id(), buckets.collect(), Vec::new()).await?;
        let counts = stats.buckets.iter().map(|bucket| bucket.row_count.with_context(|| format!("{bucket:?}")));
        Ok(counts.sum::<Result<i64>>()?.into())
    }

    async fn limit_scan(&mut self, request: &Json) -> Result<Json> {
        let partition = self.partition_id(&path_of(request)?, &request["partition"]).await?;
        let table = self.table(request).await?;
        let (scan, row_type) = table.scan(request)?;
        let table_id = table.handle.get_table_info().get_table_id();
        let bucket = TableBucket::new_with_partition(table_id, partition, number(&request["bucket"])?);
        let mut scanner = scan.limit(number(&request["limit"])?)?.create_bucket_batch_scanner(bucket)?;
        let (mut rows, row_type) = (Vec::new(), Arc::new(row_type));
        for batch in scanner.collect_all_batches().await? {
            let batch = Arc::new(batch.into_batch());
            for index in 0..batch.num_rows() {
                let row = ColumnarRow::new(batch.clone(), row_type.clone(), index, Some(row_type.clone()))?;
                rows.push(from_row(&row, &row_type)?);
            }
        }
        Ok(rows.into())
    }

    async fn offsets(&self, request: &Json) -> Result<Json> {
        let path = path_of(request)?;
        let buckets = list(&request["buckets"]).iter().map(number).collect::<Result<Vec<i32>>>()?;
        let at = match request["at"].as_str() {
            Some("earliest") => OffsetSpec::Earliest,
            Some("latest") => OffsetSpec::Latest,
            _ => OffsetSpec::Timestamp(number(&request["at"])?),
        };
        let offsets = match request["partition"].as_str() {
            Some(partition) => self.admin.list_partition_offsets(&path, partition, &buckets, at).await?,
            None => self.admin.list_offsets(&path, &buckets, at).await?,
        };
        Ok(buckets.iter().map(|bucket| json!(offsets.get(bucket))).collect())
    }

    async fn subscribe(&mut self, request: &Json) -> Result<Json> {
        let (scan, row_type) = self.table(request).await?.scan(request)?;
        let mut scanner = Scanner { log: scan.create_log_scanner()?, row_type, partitions: HashMap::new() };
        for start in list(&request["from"]) {
            let (bucket, offset) = (number(&start["bucket"])?, number(&start["offset"])?);
            match self.partition_id(&path_of(request)?, &start["partition"]).await? {
                Some(id) => {
                    scanner.partitions.insert(id, text(&start["partition"])?.into());
                    scanner.log.subscribe_partition(id, bucket, offset).await?
                }
                None => scanner.log.subscribe(bucket, offset).await?,
            }
        }
        self.scanners.push(Some(scanner));
        Ok(json!(self.scanners.len() - 1))
    }
}

impl Table {
    fn row_type(&self) -> &RowType {
        self.handle.get_table_info().row_type()
    }

    fn scan(&self, request: &Json) -> Result<(TableScan<'_>, RowType)> {
        let (scan, columns) = (self.handle.new_scan(), texts(&request["columns"])?);
        if columns.is_empty() {
            return Ok((scan, self.row_type().clone()));
        }
        let names: Vec<_> = columns.iter().map(String::as_str).collect();
        Ok((scan.project_by_name(&names)?, self.row_type().project_with_field_names(&columns)?))
    }

    fn appender(&mut self) -> Result<&AppendWriter> {
        Ok(match &mut self.appender {
            Some(writer) => writer,
            slot => slot.insert(self.handle.new_append()?.create_writer()?),
        })
    }

    fn upserter(&mut self, columns: &[String]) -> Result<&UpsertWriter> {
        Ok(match self.upserters.entry(columns.to_vec()) {
            Entry::Occupied(writer) => writer.into_mut(),
            Entry::Vacant(slot) => {
                let (mut upsert, names) = (self.handle.new_upsert()?, columns.iter().map(String::as_str));
                if !columns.is_empty() {
                    upsert = upsert.partial_update_with_column_names(&Vec::from_iter(names))?;
                }
                slot.insert(upsert.create_writer()?)
            }
        })
    }

    async fn write(&mut self, request: &Json) -> Result<()> {
        let (columns, mut outcomes) = (texts(&request["columns"])?, Vec::new());
        for write in list(&request["writes"]) {
            let (verb, row) = write.as_object().and_then(|write| write.iter().next()).context("an empty write")?;
            let row = to_row(row, self.row_type())?;
            outcomes.push(match verb.as_str() {
                "append" => self.appender()?.append(&row)?,
                "delete" => self.upserter(&columns)?.delete(&row)?,
                _ => self.upserter(&columns)?.upsert(&row)?,
            });
        }
        let flushed = match self.handle.has_primary_key() {
            true => self.upserter(&columns)?.flush().await,
            false => self.appender()?.flush().await,
        };
        // A write's own error comes first, as it has the code.
        try_join_all(outcomes).await?;
        Ok(flushed?)
    }

    /// A lookuper serves one key at a time, so each key gets its own, and the client can batch them.
    async fn lookup(&self, keys: &[Json]) -> Result<Json> {
        let key_type = self.row_type().project_with_field_names(self.handle.get_table_info().get_primary_keys())?;
        let look_up = async |key| {
            let mut lookuper = self.handle.new_lookup()?.create_lookuper()?;
            let found = lookuper.lookup(&to_row(key, &key_type)?).await?;
            found.get_single_row()?.map_or(Ok(Json::Null), |row| from_row(&row, self.row_type()))
        };
        // The client can forget a partition that it learns of at the same time as another, and then finds no row.
        let partition_by = self.handle.get_table_info().get_partition_keys();
        let partition_of = |key: &Json| Vec::from_iter(partition_by.iter().map(|name| key[name].to_string()));
        let one_of_each = BTreeMap::from_iter(keys.iter().map(|key| (partition_of(key), key)));
        if one_of_each.len() > 1 {
            for key in one_of_each.into_values() {
                look_up(key).await?;
            }
        }
        Ok(try_join_all(keys.iter().map(look_up)).await?.into())
    }

    async fn prefix_lookup(&self, prefix: &Json) -> Result<Json> {
        let columns: Vec<_> = prefix.as_object().context("expected an object")?.keys().cloned().collect();
        let prefix = to_row(prefix, &self.row_type().project_with_field_names(&columns)?)?;
        let found = self.handle.new_lookup()?.lookup_by(columns).create_lookuper()?.lookup(&prefix).await?;
        found.get_rows()?.iter().map(|row| from_row(row, self.row_type())).collect()
    }
}

impl Scanner {
    async fn poll(&self, timeout: Duration) -> Result<Json> {
        let mut changes = Vec::new();
        for (bucket, records) in self.log.poll(timeout).await?.into_records_by_buckets() {
            for record in records {
                changes.push(json!({
                    "partition": bucket.partition_id().and_then(|id| self.partitions.get(&id)),
                    "bucket": bucket.bucket_id(),
                    "offset": record.offset(),
                    "timestamp": record.timestamp(),
                    "op": record.change_type().short_string(),
                    "row": from_row(record.row(), &self.row_type)?,
                }));
            }
        }
        Ok(changes.into())
    }
}

fn descriptor(request: &Json) -> Result<TableDescriptor> {
    let mut schema = Schema::builder();
    for column in list(&request["columns"]) {
        ensure!(column["agg"].is_null(), "fluss-rs cannot declare an aggregate");
        schema = schema.column(text(&column["name"])?, DataType::deserialize_json(&column["data_type"])?);
    }
    if !list(&request["key"]).is_empty() {
        schema = schema.primary_key(texts(&request["key"])?)?;
    }
    if let Some(column) = request["auto_increment"].as_str() {
        schema = schema.enable_auto_increment(column)?;
    }
    let mut table = TableDescriptor::builder()
        .schema(schema.build()?)
        .partitioned_by(texts(&request["partition_by"])?)
        .distributed_by(number(&request["buckets"]).ok(), texts(&request["bucket_key"])?)
        .properties(texts_by_name(&request["options"])?);
    if let Some(comment) = request["comment"].as_str() {
        table = table.comment(comment);
    }
    Ok(table.build()?)
}

fn alteration(request: &Json) -> Result<AlterTableChanges> {
    let mut changes = AlterTableChanges::default();
    if let Some(column) = request.get("column") {
        changes.add_columns.push(AddColumn {
            column_name: text(&column["name"])?.into(),
            data_type_json: column["data_type"].to_string().into(),
            comment: None,
            position: ColumnPositionType::Last,
        });
    }
    for (key, value) in texts_by_name(&request["options"])? {
        changes.config_changes.push(AlterConfig::new(key, Some(value), AlterConfigOpType::Set));
    }
    Ok(changes)
}

fn path_of(request: &Json) -> Result<TablePath> {
    let (database, table) = text(&request["table"])?.split_once('.').context("expected database.table")?;
    Ok(TablePath::new(database, table))
}

fn text(json: &Json) -> Result<&str> {
    json.as_str().with_context(|| format!("expected a string, got {json}"))
}

fn number<T: TryFrom<i64>>(json: &Json) -> Result<T> {
    json.as_i64().and_then(|number| number.try_into().ok()).with_context(|| format!("expected an integer, got {json}"))
}

/// An absent list is empty.
fn list(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

fn texts(json: &Json) -> Result<Vec<String>> {
    list(json).iter().map(|item| Ok(text(item)?.into())).collect()
}

fn texts_by_name(json: &Json) -> Result<HashMap<String, String>> {
    json.as_object().into_iter().flatten().map(|(name, value)| Ok((name.clone(), text(value)?.into()))).collect()
}
