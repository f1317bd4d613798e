//! Uploads the newest changes of all the buckets that this server leads, together.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use rand::seq::SliceRandom;
use tabletd_core::archive::Span;
use tokio::time::{MissedTickBehavior, interval};

use super::hosted::Hosted;
use crate::archive::Source;
use crate::model::{BucketId, Result};
use crate::replica::{Input, Opening, Request, Tail};
use crate::store::OnDisk;

/// Twice in each interval, which leaves half of it for the upload.
pub async fn keep_bundling(hosted: Arc<Hosted>, upload_interval: Duration) {
    let (mut rounds, mut last_pieces) = (interval(upload_interval / 2), HashMap::new());
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        rounds.tick().await;
        let mut ids = hosted.registry.each(|id, _| id);
        last_pieces.retain(|id, _| hosted.registry.get(*id).is_some());
        while !ids.is_empty() {
            // The uploader reports a failure, and the next round has the same changes.
            ids = bundle(&hosted, ids, &mut last_pieces).await.unwrap_or_default();
        }
    }
}

/// Gives the buckets that did not fit.
async fn bundle(
    hosted: &Hosted,
    mut ids: Vec<BucketId>,
    last_pieces: &mut HashMap<BucketId, Span>,
) -> Result<Vec<BucketId>> {
    ids.shuffle(&mut rand::rng());
    let ask = |id: BucketId| {
        let answer = hosted.registry.get(id).map(|bucket| bucket.ask(Request::Tail(last_pieces.get(&id).copied())));
        async move {
            let tail: Option<(Tail<OnDisk>, Opening)> = answer?.await.ok()?;
            tail.map(|(Tail { reads, era, .. }, opening)| ((id, opening), Source { bucket: id, era, reads }))
        }
    };
    let (asked, sources): (Vec<_>, Vec<_>) = join_all(ids.into_iter().map(ask)).await.into_iter().flatten().unzip();
    let mut left = Vec::new();
    if sources.is_empty() {
        return Ok(left);
    }
    for ((id, opening), shared) in asked.into_iter().zip(hosted.uploader.upload_bundle(sources).await?) {
        match shared {
            Ok((last, is_all)) => {
                last_pieces.extend(last.map(|last| (id, last)));
                left.extend((!is_all).then_some(id));
            }
            Err(fault) => {
                hosted.registry.get(id).into_iter().for_each(|bucket| bucket.tell(Input::Fault(opening, fault.clone())))
            }
        }
    }
    Ok(left)
}
