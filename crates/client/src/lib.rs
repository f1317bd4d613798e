//! A client for `tabletd`, a tablet server for primary-key tables with a changelog.
//!
//! ```no_run
//! use tabletd_client::{Client, Field, Schema, TableDescriptor};
//!
//! # async fn example() -> tabletd_client::Result<()> {
//! let client = Client::connect(["127.0.0.1:9120"]).await?;
//! let schema = Schema::new(Field::parse_list("id BIGINT, name STRING")?, vec!["id".into()]);
//! client.create_table("users", &TableDescriptor::new(schema), true).await?;
//!
//! let users = client.table("users").await?;
//! let mut writer = users.writer();
//! writer.upsert(&[1.into(), "Ada".into()]).await?;
//! writer.flush().await?;
//! assert_eq!(users.lookup(&[[1.into()]]).await?, [Some(vec![1.into(), "Ada".into()])]);
//! # Ok(())
//! # }
//! ```
//!
//! It routes, batches and pipelines, and its retries cannot duplicate. The hidden items are for the command line
//! and the servers, which go through it too; they are not part of its API.

mod calls;
mod changes;
mod connection;
mod consumers;
mod coordinators;
mod dealer;
mod doubt;
mod encoded;
mod lake;
mod lane;
mod mutation;
mod options;
mod partitions;
#[doc(hidden)]
pub mod proto;
mod reads;
mod router;
mod routes;
mod rows;
mod scan;
#[doc(hidden)]
pub mod tls;
mod token;
#[doc(hidden)]
pub mod transport;
mod undo;
mod undo_log;
mod walk;
#[doc(hidden)]
pub mod wire;
mod write_once;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;

#[doc(hidden)]
pub use changes::Ready;
pub use changes::{Change, Changes, ChangesFrom, Event, Lag};
#[doc(hidden)]
pub use connection::Connection;
pub use consumers::ConsumerLag;
#[doc(hidden)]
pub use coordinators::Coordinators;
#[doc(hidden)]
pub use doubt::unanswered;
#[doc(hidden)]
pub use mutation::Outcomes;
pub use mutation::{Mutation, Outcome, WriteOptions};
pub use options::ClientOptions;
#[doc(hidden)]
pub use router::{Needs, Route, Router};
pub use scan::{Scan, Selection};
pub use writer::Writer;

pub use model::{DataType, Error, ErrorCode, Field, Result, Schema, TableDescriptor, TypeKind, Value};
pub use record::{Comparison, Condition, Op, Operator};
#[doc(hidden)]
pub use routes::{Routes, TableRoutes};
use tabletd_format::{model, record};

use crate::model::{Table, TablePath};
use crate::record::decode_stored_value;

/// Calls an `Admin` method through any node, retrying until the client's timeout under one request id.
#[doc(hidden)]
#[macro_export]
macro_rules! admin {
    ($router:expr, $method:ident, $request:expr) => {{
        let (request, id) = ($request, $crate::transport::new_request_id());
        $router.on_any_node(move |node| {
            let mut request = tonic::Request::new(Clone::clone(&request));
            request.metadata_mut().insert($crate::transport::REQUEST_ID_KEY, id.clone());
            async move { node.admin().$method(request).await }
        })
    }};
}

/// A connection to a cluster. Clones share it.
#[derive(Clone)]
pub struct Client {
    #[doc(hidden)]
    pub router: Arc<Router>,
}

impl Client {
    /// Connects through any of the given nodes, each `host:port`. Requests are retried for 30 s.
    pub async fn connect<S: Into<String>>(endpoints: impl IntoIterator<Item = S>) -> Result<Self> {
        Self::connect_with(endpoints, &ClientOptions::default()).await
    }

    pub async fn connect_with<S: Into<String>>(
        endpoints: impl IntoIterator<Item = S>,
        options: &ClientOptions,
    ) -> Result<Self> {
        let endpoints = endpoints.into_iter().map(Into::into).collect();
        let router = Router::connect(endpoints, options.timeout, options.credentials()?).await?;
        Ok(Self { router })
    }

    pub async fn create_database(&self, name: &str, if_not_exists: bool) -> Result<()> {
        let request = proto::CreateDatabaseRequest { database: name.into(), if_not_exists, ..Default::default() };
        admin!(self.router, create_database, request).await.map(drop)
    }

    /// With `cascade`, its tables are dropped too.
    pub async fn drop_database(&self, name: &str, if_exists: bool, cascade: bool) -> Result<()> {
        let request = proto::DropDatabaseRequest { database: name.into(), if_exists, cascade };
        admin!(self.router, drop_database, request).await.map(drop)
    }

    pub async fn list_databases(&self) -> Result<Vec<String>> {
        Ok(admin!(self.router, list_databases, proto::ListDatabasesRequest {}).await?.names)
    }

    /// `name` is `database.table`, or a bare name in the database `fluss`.
    pub async fn create_table(&self, name: &str, descriptor: &TableDescriptor, if_not_exists: bool) -> Result<()> {
        let request =
            proto::CreateTableRequest { table: name.into(), definition: Some(descriptor.into()), if_not_exists };
        admin!(self.router, create_table, request).await.map(drop)
    }

    pub async fn alter_table(&self, name: &str, set_options: BTreeMap<String, String>) -> Result<()> {
        admin!(
            self.router,
            alter_table,
            proto::AlterTableRequest { table: name.into(), set_options, ..Default::default() }
        )
        .await
        .map(drop)
    }

    /// For the partitions that are made from now on. The others keep theirs.
    pub async fn set_bucket_count(&self, name: &str, count: u32) -> Result<()> {
        let request = proto::AlterTableRequest { table: name.into(), bucket_count: Some(count), ..Default::default() };
        admin!(self.router, alter_table, request).await?.check_resized_to(Some(count))
    }

    /// The columns go at the end and must be nullable. Rows written before have null in them.
    pub async fn add_columns(&self, name: &str, columns: Vec<Field>) -> Result<()> {
        let add_columns = columns.into_iter().map(Into::into).collect();
        admin!(
            self.router,
            alter_table,
            proto::AlterTableRequest { table: name.into(), add_columns, ..Default::default() }
        )
        .await
        .map(drop)
    }

    /// [`Self::undrop_table`] can bring it back, for as long as the coordinator's `trash.retention` says.
    pub async fn drop_table(&self, name: &str, if_exists: bool) -> Result<()> {
        let request = proto::DropTableRequest { table: name.into(), if_exists, purge: false };
        admin!(self.router, drop_table, request).await.map(drop)
    }

    /// The full names of the tables of one database, or of all.
    pub async fn list_tables(&self, database: Option<&str>) -> Result<Vec<String>> {
        let request = proto::ListTablesRequest { database: database.unwrap_or_default().into() };
        Ok(admin!(self.router, list_tables, request).await?.names)
    }

    pub async fn table(&self, name: &str) -> Result<TableClient> {
        let path: TablePath = name.parse()?;
        Ok(TableClient { table: self.router.resolve(&path).await?.table.clone(), router: self.router.clone() })
    }
}

/// One table. It stays bound to that table even if the name is dropped and used again, and to
/// the columns that it had: only [`Changes`] reads those added later, and nothing writes them.
///
/// A row is one [`Value`] for each column, in the schema's order. A key is one for
/// each column of the primary key, in that key's order.
#[derive(Clone)]
pub struct TableClient {
    router: Arc<Router>,
    #[doc(hidden)]
    pub table: Arc<Table>,
}

impl TableClient {
    pub fn descriptor(&self) -> &TableDescriptor {
        &self.table.descriptor
    }

    pub fn schema(&self) -> &Schema {
        &self.table.descriptor.schema
    }

    #[doc(hidden)]
    pub fn new(router: Arc<Router>, table: Arc<Table>) -> Self {
        Self { router, table }
    }

    /// The table as of this schema or a later one.
    async fn knowing(&self, schema_id: u16) -> Result<Arc<Table>> {
        if schema_id <= self.table.schema_id {
            return Ok(self.table.clone());
        }
        self.router.await_schema(&self.table, schema_id).await
    }

    /// With the schemas whose ids these begin with.
    fn knowing_all<'a, 'b, I: IntoIterator<Item = &'b Bytes>>(
        &'a self,
        values: I,
    ) -> BoxFuture<'a, Result<Arc<Table>>> {
        let newest = values.into_iter().filter_map(|value| value.first_chunk()).map(|id| u16::from_le_bytes(*id)).max();
        Box::pin(self.knowing(newest.unwrap_or(0)))
    }

    /// Decodes what lookups and scans return; an empty value is no row.
    #[doc(hidden)]
    pub async fn decode(&self, values: &[Bytes]) -> Result<Vec<Option<Vec<Value>>>> {
        let table = self.knowing_all(values).await?;
        let decode =
            |value: &Bytes| (!value.is_empty()).then(|| Ok(self.fit(decode_stored_value(&table, value)?))).transpose();
        values.iter().map(decode).collect()
    }

    /// A null takes a bit when encoded, and some tens of bytes once decoded. So wide rows are decoded a few at a time.
    #[doc(hidden)]
    pub fn rows_at_once(&self) -> usize {
        (64 << 10) / self.table.columns().len()
    }

    fn fit(&self, mut row: Vec<Value>) -> Vec<Value> {
        row.resize(self.table.columns().len(), Value::Null);
        row
    }
}
