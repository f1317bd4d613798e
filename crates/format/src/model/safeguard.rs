//! Safeguards that a test can switch off, to show that its checks notice. Only builds with the
//! `sabotage` feature can; in any other, [`Safeguard::is_off`] is a constant.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// Without it, a follower's log is compared with its leader's by length alone.
    EpochTruncation,
    /// Without it, a leader answers reads with neither a lease nor its followers' word.
    ReadConfirmation,
    /// Without it, a session ends as soon as its server's port refuses a connection.
    LeaseAwaited,
    /// Without it, every batch counts as new.
    DuplicateDetection,
    /// Without it, an operator's acceptance of loss stands until the ISR changes or a snapshot is taken.
    PermissionUsedOnce,
    /// Without it, a bucket that is tiered again has its rows copied, but not the deletes in its retained log.
    RetainedLogRetiered,
    /// Without it, a restore takes the newest log of any replica, and followers cut whatever that lacks.
    CompleteLogsOnly,
    /// Without it, a restore takes a removed replica's last word for the newest order.
    RemovedReplicasIgnored,
}

#[cfg(feature = "sabotage")]
thread_local! {
    static OFF: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

#[cfg(feature = "sabotage")]
impl Safeguard {
    /// For the rest of this thread's life. The variable `SABOTAGE` does it for a whole process.
    pub fn switch_off(self) {
        OFF.set(Some(self));
    }

    pub fn is_off(self) -> bool {
        static NAMED: std::sync::LazyLock<Option<String>> = std::sync::LazyLock::new(|| std::env::var("SABOTAGE").ok());
        OFF.get() == Some(self) || NAMED.as_ref().is_some_and(|name| *name == format!("{self:?}"))
    }
}

#[cfg(not(feature = "sabotage"))]
impl Safeguard {
    #[inline]
    pub const fn is_off(self) -> bool {
        false
    }
}
