//! The time of day: this machine's, unless that is far from the last that the cluster agreed on.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use tabletd_core::cluster::clocks::TOLERANCE_MS;

const UNCONFIRMED: i64 = i64::MIN;
const UNCONTESTED: i64 = i64::MAX;

/// The agreed time at [`START`], or one of the two above. Setting the machine's clock changes neither.
static START_MS: AtomicI64 = AtomicI64::new(UNCONTESTED);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn own_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
}

pub fn now_ms() -> i64 {
    let own_ms = own_ms();
    match START_MS.load(Relaxed) {
        UNCONFIRMED | UNCONTESTED => own_ms,
        start_ms => {
            let agreed_ms = start_ms.saturating_add(START.elapsed().as_millis() as i64);
            if agreed_ms.abs_diff(own_ms) > TOLERANCE_MS { agreed_ms } else { own_ms }
        }
    }
}

/// Whatever expires goes by this.
pub fn confirmed_ms() -> Option<i64> {
    (START_MS.load(Relaxed) != UNCONFIRMED).then(now_ms)
}

/// For a node that is about to join a cluster.
pub fn await_agreement() {
    let _ = START_MS.compare_exchange(UNCONTESTED, UNCONFIRMED, Relaxed, Relaxed);
}

pub fn follow(agreed_ms: i64) {
    START_MS.store(agreed_ms.saturating_sub(START.elapsed().as_millis() as i64), Relaxed);
}

/// For a node whose coordinator keeps no time. An earlier agreement stands.
pub fn trust_own() {
    let _ = START_MS.compare_exchange(UNCONFIRMED, UNCONTESTED, Relaxed, Relaxed);
}
