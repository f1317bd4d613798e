//! The numbers that fence. Each kind has its own type, since they travel side by side and all look alike.
//!
//! The high 32 bits of each are the cluster's generation, which a restore raises.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! fencing_numbers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl $name {
            pub const ZERO: Self = Self(0);

            pub fn first_of(generation: u32) -> Self {
                Self(u64::from(generation) << 32)
            }

            pub fn last_of(generation: u32) -> Self {
                Self(Self::first_of(generation).0 | u64::from(u32::MAX))
            }

            pub fn generation(self) -> u32 {
                (self.0 >> 32) as u32
            }

            pub fn next(self) -> Self {
                Self(self.0 + 1)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }
    )*};
}

fencing_numbers! {
    /// Rises whenever a bucket's leader, or that leader's session, changes.
    LeaderEpoch,
    /// Rises with every change to a bucket's order.
    BucketEpoch,
    /// Rises whenever a coordinator takes office.
    CoordinatorEpoch,
    /// Rises whenever a table's tiering goes to another server.
    TieringEpoch,
    /// One registration of one server. Zero is none.
    SessionId,
}
