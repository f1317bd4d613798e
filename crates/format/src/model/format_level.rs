use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Result, bail};

/// The newest format that a cluster may store and send. It is raised only once every node reads it,
/// so that two adjacent releases can run together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// Release 0.1.
    pub const FIRST: Self = Self(1);
    /// Release 0.2.
    pub const SECOND: Self = Self(2);
    pub const NEWEST: Self = Self::SECOND;

    /// Refuses a feature that a cluster at this level cannot have yet.
    pub fn require(self, needed: Self, feature: &str) -> Result<()> {
        if self < needed {
            bail!(
                UnsupportedVersion,
                "{feature} needs format level {needed}, and the cluster is at {self}; \
                 upgrade every node, then run `tabletd format-level --raise-to {needed}`"
            );
        }
        Ok(())
    }
}

impl Default for FormatLevel {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
