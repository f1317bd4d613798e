//! `verify`: compares each bucket's replicas with each other, and their rows with their changelog.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use serde_json::json;

use super::{Output, Verdict};
use crate::client::{Client, TableClient};
use crate::model::{ErrorCode, NodeId, Offset, Result};
use crate::proto::{self, DigestReplicaResponse as Digest};
use crate::wire;

/// A log may be trimmed while it is being read.
const ATTEMPTS: u32 = 10;

pub async fn run(client: &Client, name: &str, output: &mut Output) -> Verdict {
    let table = client.table(name).await?;
    let described = table.describe().await?;
    let names: BTreeMap<_, _> = described.partitions.iter().map(|partition| (partition.id, &partition.name)).collect();
    let (mut checks, mut sound) = (
        stream::iter(&described.buckets)
            .map(|state| async { (state.bucket, check(client, &table, state).await) })
            .buffered(4),
        true,
    );
    while let Some((id, checked)) = checks.next().await {
        let id = crate::wire::bucket_id(id);
        let (offset, compared, problems) = match checked {
            Ok((offset, digests)) => (Some(offset), comparisons(&digests), problems(&digests)),
            Err(error) if error.code == ErrorCode::Damaged => (None, Vec::new(), vec![error.message]),
            Err(error) => return Err(error.context(format_args!("bucket {} cannot be compared", id.bucket))),
        };
        sound &= problems.is_empty();
        output.records([json!({"partition": names.get(&id.partition), "bucket": id.bucket, "offset": offset, "ok": problems.is_empty(), "compared": compared, "problems": problems})]);
    }
    Ok(sound)
}

/// Every replica's digest as of the leader's high watermark.
async fn check(
    client: &Client,
    table: &TableClient,
    state: &proto::BucketState,
) -> Result<(Offset, Vec<(NodeId, Digest)>)> {
    let digests = |span: Range<Offset>| {
        let request =
            proto::DigestReplicaRequest { bucket: state.bucket, from_offset: span.start, to_offset: span.end };
        try_join_all(state.replicas.iter().map(move |&server| async move {
            let digest =
                client.router.on_server(server, |node| async move { node.tablet().digest_replica(request).await });
            digest.await.map(|digest| (server, digest)).map_err(|e| e.context(format_args!("server {server}")))
        }))
    };
    let mut attempts_left = ATTEMPTS;
    loop {
        let start = digests(0..0).await?.iter().map(|(_, digest)| digest.log_start).max().unwrap_or(0);
        let end = table.log_span(wire::bucket_id(state.bucket)).await?.end;
        match digests(start..end).await {
            Err(error) if error.code == ErrorCode::OffsetOutOfRange && attempts_left > 1 => attempts_left -= 1,
            digests => return Ok((end, digests?)),
        }
    }
}

fn comparisons(digests: &[(NodeId, Digest)]) -> Vec<&'static str> {
    let count = |has: fn(&Digest) -> bool| digests.iter().filter(|(_, digest)| has(digest)).count();
    let made = [
        ("logs", digests.len() > 1),
        ("rows", count(|d| d.rows_digest.is_some()) > 1),
        ("changelog", count(|d| d.changelog_digest.is_some()) > 0),
    ];
    made.into_iter().filter(|(_, made)| *made).map(|(name, _)| name).collect()
}

fn problems(digests: &[(NodeId, Digest)]) -> Vec<String> {
    let mut problems = Vec::new();
    for (index, (server, own)) in digests.iter().enumerate() {
        if own.changelog_digest.is_some() && own.changelog_digest != own.rows_digest {
            problems.push(format!("the rows of server {server} are not what its changelog gives"));
        }
        for (peer, theirs) in &digests[index + 1..] {
            if own.log_digest != theirs.log_digest {
                problems.push(format!("the logs of servers {server} and {peer} differ"));
            }
            if own.rows_digest.zip(theirs.rows_digest).is_some_and(|(a, b)| a != b) {
                problems.push(format!("the rows of servers {server} and {peer} differ"));
            }
        }
    }
    problems
}
