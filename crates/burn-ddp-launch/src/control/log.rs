//! One rank's record of its calls in one group.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

/// How many calls a rank remembers. If it is further ahead of another than this, their calls cannot be compared, and
/// a deadline ends the job instead.
const CALLS_KEPT: usize = 256;

/// Equal on two ranks exactly if they have made the same calls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    pub(super) calls: u64,
    pub(super) hash: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Log(VecDeque<(Mark, String)>);

impl Log {
    pub(super) fn push(&mut self, call: String) -> Mark {
        let last = self.mark();
        let mut hasher = DefaultHasher::new();
        (last.hash, &call).hash(&mut hasher);
        let mark = Mark { calls: last.calls + 1, hash: hasher.finish() };
        if self.0.len() == CALLS_KEPT {
            self.0.pop_front();
        }
        self.0.push_back((mark, call));
        mark
    }

    pub(super) fn mark(&self) -> Mark {
        self.0.back().map(|(mark, _)| *mark).unwrap_or_default()
    }

    /// Whether the rank at `theirs` has made other calls than this one had by then.
    pub(super) fn contradicts(&self, theirs: Mark) -> bool {
        self.0.iter().any(|(own, _)| own.calls == theirs.calls && *own != theirs)
    }

    /// The latest calls, with their numbers.
    pub(super) fn recent(&self) -> impl DoubleEndedIterator<Item = (u64, &str)> {
        self.0.iter().map(|(mark, call)| (mark.calls, call.as_str()))
    }

    pub(super) fn last(&self) -> Option<String> {
        self.recent().next_back().map(|(number, call)| format!("{call} #{number}"))
    }
}
