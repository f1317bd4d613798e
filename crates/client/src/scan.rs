//! Scans, and lookups by prefix.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::changes::Ready;
use crate::model::{Field, FormatLevel, Result, Value, bail, position};
use crate::record::{Comparison, Condition};
use crate::rows::RowEncoder;
use crate::token::{self, Identity};
use crate::walk::{Scope, Spot, Walk};
use crate::{Changes, ChangesFrom, TableClient};

const TOKEN: &str = "page token";

/// Which rows to read, and what of them.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// Only this partition.
    pub partition: Option<String>,
    /// Only the rows that have this bucket key, as for [`TableClient::prefix_lookup`].
    pub prefix: Option<Vec<Value>>,
    /// In this order. Empty means all.
    pub columns: Vec<String>,
    /// All of these must hold of a row.
    pub filter: Vec<Comparison>,
    pub limit: Option<u64>,
    /// From [`Scan::page_token`], to go on where the same selection stopped.
    pub page_token: Option<String>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct PageToken {
    #[prost(message, required, tag = 1)]
    table: Identity,
    #[prost(message, required, tag = 2)]
    spot: Spot,
    /// Of a log table.
    #[prost(string, optional, tag = 3)]
    cursor: Option<String>,
}

/// Rows by partition name, then by bucket, and then in the byte order of their stored keys. Unless it is of a prefix, each
/// bucket is read as of one moment. A log table's rows come in each bucket's order, with the buckets interleaved.
pub struct Scan {
    table: TableClient,
    columns: Vec<Field>,
    /// Of those columns, unless they are all.
    positions: Option<Vec<usize>>,
    left: u64,
    source: Source,
}

enum Source {
    Rows(Box<Walk>),
    Log { changes: Box<Changes>, has_ended: bool },
}

impl TableClient {
    /// The rows that have this bucket key. `prefix` holds the partition and bucket key columns in
    /// the primary key's order, and the bucket key must come first among the other key columns.
    pub async fn prefix_lookup(&self, prefix: &[Value]) -> Result<Scan> {
        self.select(&Selection { prefix: Some(prefix.to_vec()), ..Default::default() }).await
    }

    /// The rows of one partition, or of all. Of a log table, those that its log still holds.
    pub async fn scan(&self, partition: Option<&str>, limit: Option<u64>) -> Result<Scan> {
        self.select(&Selection { partition: partition.map(Into::into), limit, ..Default::default() }).await
    }

    pub async fn select(&self, selection: &Selection) -> Result<Scan> {
        let Selection { partition, prefix, columns, filter, limit, page_token } = selection;
        if !filter.is_empty() || page_token.is_some() {
            self.require_second_level("a filter or a page token").await?;
        }
        let resumed = page_token.as_deref().map(|text| token::open::<PageToken>(TOKEN, text)).transpose()?;
        resumed.iter().try_for_each(|resumed| resumed.table.check(TOKEN, &self.table))?;
        let (PageToken { spot, cursor, .. }, all) = (resumed.unwrap_or_default(), self.table.columns());
        let filter = if filter.is_empty() { Bytes::new() } else { Condition::All(filter.clone()).encode(all)?.into() };
        let positions = columns.iter().map(|name| position(all, name)).collect::<Result<Vec<_>>>()?;
        let source = match prefix {
            Some(_) if partition.is_some() => bail!(InvalidRequest, "a prefix names its partition itself"),
            Some(prefix) => Source::Rows(Box::new(self.walk_prefix(prefix, filter, spot).await?)),
            None if self.table.is_log() => {
                let from = ChangesFrom { partition: partition.clone(), snapshot: true, cursor, ..Default::default() };
                Source::Log { changes: Box::new(self.changes(from).await?.only_where(filter)), has_ended: false }
            }
            None => {
                let partitions = self.row_partitions(partition.as_deref()).await?;
                Source::Rows(Box::new(Walk::new(partitions, Scope { filter, ..Scope::default() }, spot)))
            }
        };
        let (positions, left) = (Some(positions).filter(|positions| !positions.is_empty()), limit.unwrap_or(u64::MAX));
        let columns =
            positions.as_ref().map_or_else(|| all.to_vec(), |some| some.iter().map(|at| all[*at].clone()).collect());
        Ok(Scan { table: self.clone(), columns, positions, left, source })
    }

    async fn walk_prefix(&self, prefix: &[Value], filter: Bytes, spot: Spot) -> Result<Walk> {
        let mut encoder = RowEncoder::default();
        let encoded = encoder.prefix(&self.table, prefix)?;
        let id = match self.find_partition(&encoded.partition).await? {
            None => self.partition_for_read(&encoded.partition)?,
            found => found,
        };
        let prefix = Some((encoded.spread.among(self.bucket_count(id)), Bytes::copy_from_slice(encoded.record.key)));
        Ok(Walk::new(
            BTreeMap::from_iter(id.map(|id| (encoded.partition, id))),
            Scope { prefix, filter, with_expired: false },
            spot,
        ))
    }

    /// It may have been raised since the routes were fetched.
    pub(crate) async fn require_second_level(&self, feature: &str) -> Result<()> {
        if self.router.routes.format_level() < FormatLevel::SECOND {
            self.router.fresh(&self.table).await?;
        }
        self.router.routes.format_level().require(FormatLevel::SECOND, feature)
    }
}

impl Scan {
    /// Those of its rows.
    pub fn columns(&self) -> &[Field] {
        &self.columns
    }

    /// The next rows, at least one; `None` at the end. It fails with `Aborted` if the bucket's moment is lost: its leader
    /// has changed, and the changelog cannot make up for what was written during the scan.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Vec<Value>>>> {
        let (mut rows, at_once) = (Vec::new(), self.table.rows_at_once());
        while rows.is_empty() && !self.has_ended() {
            self.give(&mut |row, _| (rows.len() < at_once).then(|| rows.push(row)).is_some()).await?;
        }
        Ok(Some(rows).filter(|rows| !rows.is_empty()))
    }

    /// For the rows after those given out so far, as they will be then. `None` if there are certainly none.
    pub fn page_token(&self) -> Option<String> {
        let (spot, cursor) = match &self.source {
            Source::Rows(walk) => (Spot { moment: None, ..walk.unfinished()? }, None),
            Source::Log { changes, has_ended } => (!has_ended).then(|| (Spot::default(), Some(changes.cursor())))?,
        };
        Some(token::seal(TOKEN, &PageToken { table: Identity::of(&self.table.table), spot, cursor }))
    }
}

/// For a server that reads on others' behalf.
#[doc(hidden)]
impl Scan {
    pub fn has_ended(&self) -> bool {
        match &self.source {
            _ if self.left == 0 => true,
            Source::Rows(walk) => walk.partition_id().is_none(),
            Source::Log { has_ended, .. } => *has_ended,
        }
    }

    /// See [`Changes::spare_memory`].
    pub fn spare_memory(&mut self) {
        match &mut self.source {
            Source::Rows(walk) => walk.may_put_back = true,
            Source::Log { changes, .. } => changes.spare_memory(),
        }
    }

    pub fn held_bytes(&self) -> usize {
        match &self.source {
            Source::Rows(walk) => walk.held_bytes(),
            Source::Log { changes, .. } => changes.held_bytes(),
        }
    }

    pub fn put_back(&mut self) {
        match &mut self.source {
            Source::Rows(walk) => walk.put_back(),
            Source::Log { changes, .. } => changes.put_back(),
        }
    }

    /// Reads what the next rows are made from, without decoding it.
    pub async fn fetch(&mut self) -> Result<()> {
        match &mut self.source {
            Source::Rows(walk) => {
                let moment = walk.spot.moment.filter(|_| !walk.spot.after.is_empty());
                walk.fetch(&self.table, self.left).await?;
                if moment.is_some_and(|moment| walk.spot.moment != Some(moment)) {
                    bail!(
                        Aborted,
                        "bucket {} can no longer be read as it was when its scan began; scan again",
                        walk.spot.bucket
                    );
                }
                Ok(())
            }
            Source::Log { changes, has_ended } => {
                *has_ended = matches!(changes.ready().await?, Ready::End);
                changes.fetch().await
            }
        }
    }

    /// Gives out rows, possibly none, until one is refused.
    pub async fn give(&mut self, take: &mut impl FnMut(Vec<Value>, &[Field]) -> bool) -> Result<()> {
        self.fetch().await?;
        let Self { table, columns, positions, left, source } = self;
        let mut take = |row| {
            let row = table.fit(row);
            let row = if let Some(some) = positions { some.iter().map(|at| row[*at].clone()).collect() } else { row };
            let is_taken = *left > 0 && take(row, columns);
            *left -= u64::from(is_taken);
            is_taken
        };
        match source {
            Source::Rows(walk) => walk.give(take),
            Source::Log { changes, .. } => changes.give(&mut |change, _| take(change.row)).await,
        }
    }
}
