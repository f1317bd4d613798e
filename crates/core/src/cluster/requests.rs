//! The catalogue changes that have been answered lately, so that one which is sent again is not applied again.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ClusterState, Command, Outcome};
use crate::model::{Error, Result};

const REMEMBERED_MS: i64 = 24 * 3600 * 1000;
const REMEMBERED_MAX: usize = 10_000;

/// Oldest first.
pub type Answers = VecDeque<Arc<Answer>>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    request: String,
    at_ms: i64,
    /// A refusal is kept too: a copy that was held up must not succeed after its sender has been told no.
    refusal: Option<Error>,
}

impl ClusterState {
    /// `None` for a request that is new.
    pub fn answer_to(&self, request: &str) -> Option<Result<()>> {
        let answer = self.answers.iter().rfind(|answer| answer.request == request)?;
        Some(answer.refusal.clone().map_or(Ok(()), Err))
    }

    /// A time that ages no answer, for a coordinator whose clock may be wrong.
    pub fn last_answer_ms(&self) -> Option<i64> {
        self.answers.back().map(|answer| answer.at_ms)
    }

    pub(super) fn perform_once(&mut self, request: String, now_ms: i64, command: Command) -> Result<Outcome> {
        if let Some(answer) = self.answer_to(&request) {
            return answer.map(|()| Outcome::Done);
        }
        let outcome = self.perform(command);
        let answers = Arc::make_mut(&mut self.answers);
        while answers.len() >= REMEMBERED_MAX || answers.front().is_some_and(|old| old.at_ms < now_ms - REMEMBERED_MS) {
            answers.pop_front();
        }
        answers.push_back(Arc::new(Answer { request, at_ms: now_ms, refusal: outcome.as_ref().err().cloned() }));
        outcome
    }
}
