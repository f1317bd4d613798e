//! Which of the coordinator's orders a replica takes. `known` is the last one that it took.

use crate::model::{BucketEpoch, BucketState, CoordinatorEpoch, LeaderEpoch, NodeId, Offset, Result, Safeguard, bail};

pub fn check_coordinator(known: CoordinatorEpoch, given: CoordinatorEpoch) -> Result<()> {
    if given < known {
        bail!(InvalidCoordinator, "coordinator epoch {given} is older than {known}");
    }
    Ok(())
}

pub fn check_order(known: Option<&BucketState>, order: &BucketState, server: NodeId) -> Result<()> {
    check_epochs(known, order.leader_epoch, None)?;
    if !order.replicas.contains(&server) {
        bail!(UnknownTableOrBucket, "server {server} is not among the replicas {:?}", order.replicas);
    }
    check_epochs(known, order.leader_epoch, Some(order.bucket_epoch))?;
    // Two leaders in one epoch could write different records at one offset, undetectably.
    if let Some(known) = known.filter(|known| known.leader_epoch == order.leader_epoch)
        && known.leader.zip(order.leader).is_some_and(|(known, ordered)| known != ordered)
    {
        bail!(FencedLeaderEpoch, "leader epoch {} already has another leader", order.leader_epoch);
    }
    if order.leader.is_some_and(|leader| !order.isr.contains(&leader))
        || !order.isr.iter().all(|member| order.replicas.contains(member))
    {
        bail!(InvalidRequest, "the leader must be in the ISR, and the ISR among the replicas");
    }
    if order.standby.is_some_and(|standby| Some(standby) == order.leader || !order.isr.contains(&standby)) {
        bail!(InvalidRequest, "the standby must be a follower in the ISR");
    }
    Ok(())
}

pub fn check_epochs(
    known: Option<&BucketState>,
    leader_epoch: LeaderEpoch,
    bucket_epoch: Option<BucketEpoch>,
) -> Result<()> {
    let Some(known) = known else { return Ok(()) };
    if leader_epoch < known.leader_epoch {
        bail!(FencedLeaderEpoch, "leader epoch {leader_epoch} is older than {}", known.leader_epoch);
    }
    if let Some(bucket_epoch) = bucket_epoch.filter(|epoch| *epoch < known.bucket_epoch) {
        bail!(InvalidUpdateVersion, "bucket epoch {bucket_epoch} is older than {}", known.bucket_epoch);
    }
    Ok(())
}

/// Lets a follower cut its log at `end`. `committed_epoch` is that of the batch which ends at its high
/// watermark. Only a forced election loses committed records, and only those from before it.
pub fn check_cut(order: &BucketState, end: Offset, high_watermark: Offset, committed_epoch: LeaderEpoch) -> Result<()> {
    let is_since_forced = order.forced_epoch.is_some_and(|forced| committed_epoch >= forced);
    if end < high_watermark && is_since_forced && !Safeguard::CompleteLogsOnly.is_off() {
        bail!(
            Storage,
            "the leader lacks offsets {end} to {}, which were committed, so this replica keeps them; \
             stop the other replicas and run `tabletd elect`, or empty this server's directory to give them up",
            high_watermark - 1
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ErrorCode::*;

    #[test]
    fn committed_records_are_cut_only_if_they_are_from_before_a_forced_election() {
        for (forced_epoch, end, committed_epoch, allowed) in [
            (Some(3), 10, 4, true),
            (Some(3), 9, 3, false),
            (Some(3), 9, 2, true),
            (Some(0), 0, 0, false),
            (None, 0, 4, true),
        ] {
            let order = BucketState {
                forced_epoch: forced_epoch.map(LeaderEpoch),
                leader_epoch: LeaderEpoch(7),
                ..Default::default()
            };
            assert_eq!(
                check_cut(&order, end, 10, LeaderEpoch(committed_epoch)).is_ok(),
                allowed,
                "{forced_epoch:?} {end}"
            );
        }
    }

    #[test]
    fn orders_are_fenced() {
        let state = |leader_epoch, bucket_epoch, leader| BucketState {
            replicas: vec![1, 2],
            isr: vec![1, 2],
            leader: Some(leader),
            leader_epoch: LeaderEpoch(leader_epoch),
            bucket_epoch: BucketEpoch(bucket_epoch),
            ..Default::default()
        };
        for (order, server, expected) in [
            (state(4, 9, 1), 1, Some(FencedLeaderEpoch)),
            (state(4, 9, 1), 3, Some(FencedLeaderEpoch)),
            (state(5, 6, 1), 3, Some(UnknownTableOrBucket)),
            (state(5, 6, 1), 1, Some(InvalidUpdateVersion)),
            (state(5, 8, 2), 1, Some(FencedLeaderEpoch)),
            (state(6, 8, 7), 1, Some(InvalidRequest)),
            (state(5, 7, 1), 1, None),
            (state(6, 8, 2), 1, None),
        ] {
            let verdict = check_order(Some(&state(5, 7, 1)), &order, server);
            assert_eq!(verdict.err().map(|error| error.code), expected, "{order:?}");
        }
    }
}
