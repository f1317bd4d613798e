//! The server-wide limit on snapshot downloads. Promotions go first, even if they became
//! promotions while they were waiting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Clone)]
pub struct Downloads(Arc<Mutex<Queue>>);

struct Queue {
    free: usize,
    waiting: VecDeque<(Arc<AtomicBool>, oneshot::Sender<Turn>)>,
}

pub struct Turn(Downloads);

impl Downloads {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Queue { free: limit, waiting: VecDeque::new() })))
    }

    pub fn turn(&self, urgent: Arc<AtomicBool>) -> oneshot::Receiver<Turn> {
        let (grant, turn) = oneshot::channel();
        self.0.lock().waiting.push_back((urgent, grant));
        self.grant_next();
        turn
    }

    fn grant_next(&self) {
        let mut queue = self.0.lock();
        queue.waiting.retain(|(_, grant)| !grant.is_closed());
        let next = queue.waiting.iter().position(|(urgent, _)| urgent.load(Relaxed)).unwrap_or(0);
        if queue.free > 0
            && let Some((_, grant)) = queue.waiting.remove(next)
        {
            queue.free -= 1;
            drop(queue);
            let _ = grant.send(Turn(self.clone()));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.lock().free += 1;
        self.0.grant_next();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_promotion_overtakes_waiting_standbys() {
        let (downloads, promoted) = (Downloads::new(1), Arc::new(AtomicBool::new(false)));
        let running = downloads.turn(Arc::default()).try_recv().unwrap();
        let (mut standby, mut promotion) = (downloads.turn(Arc::default()), downloads.turn(promoted.clone()));
        promoted.store(true, Relaxed);
        assert!(promotion.try_recv().is_err());
        drop(running);
        let running = promotion.try_recv().unwrap();
        assert!(standby.try_recv().is_err());
        drop(running);
        assert!(standby.try_recv().is_ok());
    }
}
