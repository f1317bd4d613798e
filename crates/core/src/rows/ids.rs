//! The auto-increment values that a leader has reserved and not used yet.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Default)]
pub struct Ids(VecDeque<Range<i64>>);

impl Ids {
    pub fn add(&mut self, block: Range<i64>) {
        self.0.push_back(block);
    }

    pub(super) fn take(&mut self) -> Option<i64> {
        self.0.pop_front_if(|block| block.is_empty());
        self.0.front_mut()?.next()
    }
}
