//! A follower's stream carries large batches in pieces, since both of its ends keep a buffer as large as its largest
//! message for as long as it lasts.

use crate::proto::FollowResponse;
use crate::proto::follow_response::Update;
use crate::proto::follow_response::update::Kind;

pub const PIECE_BYTES: usize = 1 << 20;

/// The messages that carry these updates, in their order.
pub fn split(updates: Vec<Update>, piece_bytes: usize) -> Vec<FollowResponse> {
    let mut messages = Vec::<FollowResponse>::new();
    for mut update in updates {
        while let Some(Kind::Batches(batches)) = &mut update.kind
            && batches.len() > piece_bytes
        {
            messages.push(FollowResponse { piece: batches.split_to(piece_bytes), updates: Vec::new() });
        }
        match messages.last_mut().filter(|last| last.piece.is_empty()) {
            Some(last) => last.updates.push(update),
            None => messages.push(FollowResponse { updates: vec![update], ..Default::default() }),
        }
    }
    messages
}

#[derive(Default)]
pub struct Joiner(Vec<u8>);

impl Joiner {
    /// The updates that are whole with this message.
    pub fn take(&mut self, FollowResponse { mut updates, piece }: FollowResponse) -> Vec<Update> {
        self.0.extend_from_slice(&piece);
        if let Some(Update { kind: Some(Kind::Batches(last)), .. }) = updates.first_mut().filter(|_| !self.0.is_empty())
        {
            self.0.extend_from_slice(last);
            *last = std::mem::take(&mut self.0).into();
        }
        updates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_arrive_whole_and_in_order_in_small_messages() {
        let update = |size: u8| Update { kind: Some(Kind::Batches((0..size).collect())), ..Default::default() };
        let updates = Vec::from([3, 0, 25, 20, 10, 11].map(update));
        assert_eq!(split(updates.clone(), usize::MAX), [FollowResponse { updates: updates.clone(), piece: "".into() }]);
        let (messages, mut joiner) = (split(updates.clone(), 10), Joiner::default());
        assert_eq!(Vec::from_iter(messages.iter().map(|message| message.piece.len())), [0, 10, 10, 0, 10, 0, 10, 0]);
        assert_eq!(Vec::from_iter(messages.into_iter().flat_map(|message| joiner.take(message))), updates);
    }
}
