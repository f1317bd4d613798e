//! The checks can fail: with a safeguard switched off in the servers, they do.

use super::*;

/// Inflicts the fault on one server after another, and gives the first violation.
async fn caught(safeguard: &str, fault: fn(u32) -> Fault) -> String {
    let sabotage = |cluster: &mut Cluster| _ = cluster.node_env.insert("SABOTAGE", safeguard.into());
    let mut run = Run::start(&[Kind::Sums, Kind::Registers], &mut StdRng::seed_from_u64(1), sabotage).await;
    for server in [1, 2, 3].repeat(3) {
        run.wait_for_writes(20);
        fault(server).begin(&mut run.cluster);
        run.wait_for_writes(60);
        run.heal(&[fault(server)]);
        // It may never be green again.
        run.cluster.cli("status --wait-green 10s");
        run.wait_for_writes(20);
        if let Some(violation) = run.violation() {
            return violation;
        }
    }
    panic!("nothing was noticed with {safeguard} off");
}

#[tokio::test(flavor = "multi_thread")]
async fn without_epoch_truncation_the_logs_fork() {
    let violation = caught("EpochTruncation", Fault::Isolate).await;
    assert!(violation.contains("differ at offset") || violation.contains("not linearizable"), "{violation}");
}

#[tokio::test(flavor = "multi_thread")]
async fn without_read_confirmation_a_deposed_leader_is_caught_answering() {
    let violation = caught("ReadConfirmation", Fault::Isolate).await;
    assert!(violation.contains("not linearizable"), "{violation}");
}

#[tokio::test(flavor = "multi_thread")]
async fn without_duplicate_detection_a_resent_write_is_caught_counting_twice() {
    let violation = caught("DuplicateDetection", Fault::LoseReplies).await;
    assert!(violation.contains("not linearizable"), "{violation}");
}
