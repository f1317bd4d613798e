//! Safeguards that a test can switch off, to show that its checks notice. Only unit tests and
//! builds with the `sabotage` feature can; in any other, [`Safeguard::is_off`] is a constant.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Safeguard {
    /// Without it, a follower's log is compared with its leader's by length alone.
    EpochTruncation,
    /// Without it, a leader answers reads with neither a lease nor its followers' word.
    ReadConfirmation,
    /// Without it, every batch counts as new.
    DuplicateDetection,
}

#[cfg(test)]
thread_local! {
    static OFF: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}

impl Safeguard {
    /// For the rest of this thread's life.
    #[cfg(test)]
    pub fn switch_off(self) {
        OFF.set(Some(self));
    }

    #[cfg(test)]
    pub fn is_off(self) -> bool {
        OFF.get() == Some(self)
    }

    #[cfg(not(test))]
    pub fn is_off(self) -> bool {
        cfg!(feature = "sabotage") && std::env::var("SABOTAGE").is_ok_and(|name| name == format!("{self:?}"))
    }
}
