//! A greedy client and a stalled one, on tables of their own. Whatever they are told, the others must go on.

use std::time::Duration;

use rand::prelude::*;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::crowd::{self, Caller};
use crate::support::*;

const PAUSE: Duration = Duration::from_secs(3);
/// Longer than a server lets a caller keep memory that others want.
const STALL: Duration = Duration::from_secs(15);

pub async fn start(cluster: &Cluster, random: &mut StdRng, tasks: &mut JoinSet<()>) {
    let blobs = crowd::create_blobs(cluster).await;
    let callers = [1, 2, 3].map(|id| Caller(cluster.address(id)));
    tasks.spawn(be_greedy(callers.clone(), blobs, StdRng::from_rng(random)));
    tasks.spawn(stall(callers, StdRng::from_rng(random)));
}

async fn be_greedy(callers: [Caller; 3], blobs: proto::BucketId, mut random: StdRng) {
    loop {
        let (caller, kind) = (callers.choose(&mut random).unwrap(), random.random_range(0..3));
        let grab = async {
            match kind {
                0 => drop(caller.fetch_large_row_200_times(blobs).await),
                1 => drop(caller.look_up_large_row_200_times().await),
                _ => caller.scan("blobs").await.into_iter().for_each(|rows| assert_eq!(rows, 201)),
            }
        };
        let _ = timeout(STALL, grab).await;
        sleep(PAUSE).await;
    }
}

async fn stall(callers: [Caller; 3], mut random: StdRng) {
    loop {
        let caller = callers.choose(&mut random).unwrap();
        let hold = async {
            let _unread = futures::future::join_all((0..12).map(|_| caller.begin_scan("blobs"))).await;
            let _ = caller.upload_slowly(4 << 20).await;
        };
        tokio::join!(timeout(STALL, hold), sleep(PAUSE)).0.ok();
    }
}
