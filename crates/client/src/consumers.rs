//! Named consumers, whose cursors the cluster keeps.

use futures::{StreamExt, stream};
use serde_json::{Value as Json, json};

use crate::changes::{Lag, Place};
use crate::model::text::utc;
use crate::model::{ErrorCode, Result, TablePath};
use crate::{Client, TableClient, admin, proto};

/// A consumer that has used more of its table's retention is at risk.
const RISKY_SHARE: f64 = 0.5;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConsumerLag {
    pub table: String,
    pub name: String,
    pub committed_ms: i64,
    pub lag: Result<Lag>,
}

impl ConsumerLag {
    /// Whether it can no longer resume.
    pub fn is_lost(&self) -> bool {
        self.lag
            .as_ref()
            .is_err_and(|error| matches!(error.code, ErrorCode::OffsetOutOfRange | ErrorCode::TableNotExist))
    }

    #[doc(hidden)]
    pub fn to_json(&self) -> Json {
        let state = match &self.lag {
            Ok(lag) if lag.retention_used > RISKY_SHARE => "at risk",
            Ok(_) => "ok",
            Err(_) if self.is_lost() => "lost",
            Err(_) => "unknown",
        };
        let (lag, trouble) = (self.lag.as_ref().ok(), self.lag.as_ref().err().map(|error| &error.message));
        json!({
            "table": self.table, "consumer": self.name, "lag_offsets": lag.map(|lag| lag.offsets),
            "lag_ms": lag.map(|lag| lag.age.as_millis() as u64), "committed": utc(self.committed_ms), "state": state, "trouble": trouble,
        })
    }
}

impl Client {
    /// Those of one table, or of all.
    pub async fn consumers(&self, table: Option<&str>) -> Result<Vec<ConsumerLag>> {
        let request = proto::ConsumersRequest { table: table.unwrap_or_default().into(), name: String::new() };
        let mut consumers = admin!(self.router, list_consumers, request).await?.consumers;
        consumers.sort_by(|a, b| (&a.table, &a.name).cmp(&(&b.table, &b.name)));
        let measure = |proto::Consumer { table, name, cursor, committed_ms }| async move {
            let lag = async { self.table(&table).await?.lag(&cursor).await }.await;
            ConsumerLag { table, name, committed_ms, lag }
        };
        Ok(stream::iter(Vec::from_iter(consumers.into_iter().map(measure))).buffered(8).collect().await)
    }

    pub async fn delete_consumer(&self, table: &str, name: &str) -> Result<()> {
        admin!(self.router, delete_consumer, proto::ConsumersRequest { table: table.into(), name: name.into() })
            .await
            .map(drop)
    }
}

impl TableClient {
    /// Has the cluster keep a [`crate::Changes::cursor`] under this name. The last commit counts.
    pub async fn commit(&self, consumer: &str, cursor: &str) -> Result<()> {
        self.router.fresh(&self.table).await?;
        Place::open(cursor, self).await?;
        let (table, name, cursor) = (self.table.path.to_string(), consumer.into(), cursor.trim().into());
        admin!(self.router, save_consumer, proto::Consumer { table, name, cursor, committed_ms: 0 }).await.map(drop)
    }

    pub async fn committed(&self, consumer: &str) -> Result<Option<String>> {
        TablePath::check_name("consumer", consumer)?;
        let request = proto::ConsumersRequest { table: self.table.path.to_string(), name: consumer.into() };
        Ok(admin!(self.router, list_consumers, request).await?.consumers.pop().map(|found| found.cursor))
    }
}
