//! Removes the historical entries that the lake has caught up with, a page at a time. Pages are
//! found off the actor; each key is then checked again, since it may have been written meanwhile.

use actix::Context;
use bytes::Bytes;

use super::Bucket;
use crate::kv::historical;
use crate::model::Offset;

const PAGE_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Cleanup {
    /// No entry below this offset is left.
    clean_below: Offset,
    /// The offset of the pass under way, and the last key that it has seen.
    pass: Option<(Offset, Bytes)>,
    reading: bool,
    /// After a failure, until the next tick.
    pub resting: bool,
}

impl Cleanup {
    /// Another tablet has been opened.
    pub fn start_over(&mut self) {
        (self.clean_below, self.pass) = (0, None);
    }
}

impl Bucket {
    pub(super) fn step_cleanup(&mut self, ctx: &mut Context<Self>) {
        let lifecycle = self.standing_order().map(|order| order.lifecycle).filter(|lifecycle| lifecycle.historical);
        let (Some(lifecycle), Some(tablet), cleanup) = (lifecycle, self.rows.usable(), &mut self.cleanup) else {
            return;
        };
        let tiered = lifecycle.tiered_offset.min(tablet.applied().offset);
        if tiered < cleanup.clean_below {
            cleanup.start_over();
        }
        if cleanup.reading || cleanup.resting || tiered == cleanup.clean_below {
            return;
        }
        let (below, after) = cleanup.pass.get_or_insert((tiered, Bytes::new())).clone();
        let reader = tablet.reader().clone();
        cleanup.reading = true;
        let page = self.host.readers.run(move || reader.entries(&[], &after, PAGE_BYTES));
        self.after(ctx, page, move |this, page, _| {
            this.cleanup.reading = false;
            // A loss of log voids what the pass began with.
            let below = below.min(this.order.as_ref().map_or(0, |order| order.lifecycle.tiered_offset));
            let (Some(tablet), Some((_, after))) = (&mut this.rows.tablet, &mut this.cleanup.pass) else { return };
            let removed = page.and_then(|page| {
                let tiered = page.iter().filter(|(_, tagged)| historical::offset(tagged) < below);
                tablet.remove_tiered(&Vec::from_iter(tiered.map(|(key, _)| key.clone())), below)?;
                Ok(page.last().map(|(key, _)| key.clone()))
            });
            match removed {
                Ok(Some(last)) => *after = last,
                Ok(None) => {
                    (this.cleanup.clean_below, this.cleanup.pass) = (below, None);
                    // Nothing else would make an idle bucket give its space back.
                    if below == tablet.applied().offset {
                        let reader = tablet.reader().clone();
                        tokio::spawn(this.host.loaders.run(move || reader.compact()));
                    }
                }
                Err(_) => this.cleanup.resting = true,
            }
        });
    }
}
