//! `Admin/WatchMetadata`: a server's routes, sent as they change.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};

use super::Stream;
use crate::client::TableRoutes;
use crate::model::TablePath;
use crate::peers::Membership;
use crate::proto::{GetMetadataResponse, Server};

/// Longer than a failover. Clients ask again only while they are in trouble, so idle ones hold no stream.
const LIFE: Duration = Duration::from_secs(10);

/// A change to a table's routes replaces them for as long as this holds the old ones.
struct Version(Vec<Server>, Vec<Arc<TableRoutes>>);

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 && self.1.iter().map(Arc::as_ptr).eq(other.1.iter().map(Arc::as_ptr))
    }
}

/// It ends early if a table is not known here. A slow reader skips to the newest.
pub fn stream(membership: Arc<Membership>, paths: Vec<TablePath>) -> Stream<GetMetadataResponse> {
    let start = (membership.routes.changes(), membership, paths, None);
    let pushes = stream::unfold(start, |(mut changes, membership, paths, sent)| async move {
        let routes = &membership.routes;
        let version = loop {
            let version =
                Version(routes.servers(), paths.iter().map(|path| routes.named(path)).collect::<Option<_>>()?);
            if sent.as_ref() != Some(&version) {
                break version;
            }
            changes.changed().await.ok()?;
        };
        let (cluster_id, server_id) = (membership.dir.cluster_id(), Some(membership.id()));
        let push = GetMetadataResponse { cluster_id, server_id, metadata: Some(routes.describe(&paths)?) };
        Some((Ok(push), (changes, membership, paths, Some(version))))
    });
    pushes.take_until(tokio::time::sleep(LIFE)).boxed()
}
