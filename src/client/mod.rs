//! The client: routing, batching, pipelining, and retries that cannot duplicate. Users, the
//! command line and the servers themselves all go through it.

mod changes;
mod connection;
mod coordinators;
mod lane;
mod reads;
mod router;
mod rows;
pub(crate) mod transport;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use changes::{Change, Changes, ChangesFrom};
pub(crate) use connection::Connection;
pub(crate) use coordinators::Coordinators;
pub use reads::Scan;
pub(crate) use router::Router;
pub(crate) use rows::RowWrite;
pub use writer::Writer;

use crate::model::{Result, Schema, Table, TableDescriptor, TablePath};
use crate::proto;

/// Calls an `Admin` method through any node, retrying until the client's timeout.
macro_rules! admin {
    ($router:expr, $method:ident, $request:expr) => {{
        let request = $request;
        $router.on_any_node(move |node| {
            let request = Clone::clone(&request);
            async move { node.admin().$method(request).await }
        })
    }};
}
pub(crate) use admin;

/// A connection to a cluster. Clones share it.
#[derive(Clone)]
pub struct Client {
    pub(crate) router: Arc<Router>,
}

impl Client {
    /// Connects through any of the given nodes, each `host:port`. Requests are retried for 30 s.
    pub async fn connect<S: Into<String>>(endpoints: impl IntoIterator<Item = S>) -> Result<Self> {
        Self::connect_with_timeout(endpoints, Duration::from_secs(30)).await
    }

    /// `timeout` bounds each request, its retries included.
    pub async fn connect_with_timeout<S: Into<String>>(
        endpoints: impl IntoIterator<Item = S>,
        timeout: Duration,
    ) -> Result<Self> {
        let router = Router::connect(endpoints.into_iter().map(Into::into).collect(), timeout).await?;
        Ok(Self { router })
    }

    pub async fn create_database(&self, name: &str, if_not_exists: bool) -> Result<()> {
        let request = proto::CreateDatabaseRequest { database: name.into(), if_not_exists };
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
        admin!(self.router, alter_table, proto::AlterTableRequest { table: name.into(), set_options }).await.map(drop)
    }

    pub async fn drop_table(&self, name: &str, if_exists: bool) -> Result<()> {
        admin!(self.router, drop_table, proto::DropTableRequest { table: name.into(), if_exists }).await.map(drop)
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

/// One table. It stays bound to that table even if the name is dropped and used again.
///
/// A row is one [`Value`](crate::Value) for each column, in the schema's order. A key is one for
/// each column of the primary key, in that key's order.
#[derive(Clone)]
pub struct TableClient {
    router: Arc<Router>,
    pub(crate) table: Arc<Table>,
}

impl TableClient {
    pub fn descriptor(&self) -> &TableDescriptor {
        &self.table.descriptor
    }

    pub fn schema(&self) -> &Schema {
        &self.table.descriptor.schema
    }

    /// Writing a row creates its partition too.
    pub async fn create_partition(&self, name: &str, if_not_exists: bool) -> Result<()> {
        let request =
            proto::CreatePartitionRequest { table: self.table.path.to_string(), partition: name.into(), if_not_exists };
        admin!(self.router, create_partition, request).await.map(drop)
    }

    pub async fn drop_partition(&self, name: &str, if_exists: bool) -> Result<()> {
        let request =
            proto::DropPartitionRequest { table: self.table.path.to_string(), partition: name.into(), if_exists };
        admin!(self.router, drop_partition, request).await.map(drop)
    }

    pub async fn list_partitions(&self) -> Result<Vec<String>> {
        Ok(self.router.fresh(&self.table).await?.partitions.keys().cloned().collect())
    }
}
