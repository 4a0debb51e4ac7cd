//! Where a loader stands, and the form in which a checkpoint keeps that.

use serde::{Deserialize, Serialize};

use super::order::Shuffle;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) epoch: u64,
    /// What all ranks together have been handed of this epoch: samples, or under a token budget batches.
    pub(super) offset: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) at: Position,
    pub(super) samples: usize,
    pub(super) shuffle: Option<Shuffle>,
    /// The digest of the batches under a token budget.
    pub(super) packing: Option<String>,
}

/// The forms share no key for the position, so a reader that knows only the first refuses the second.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Plain { position: Position, samples: usize, shuffle: Option<u64> },
    Extended(Saved),
}

impl Saved {
    pub(super) fn into_bytes(self) -> Vec<u8> {
        let plain = |shuffle| Stored::Plain { position: self.at, samples: self.samples, shuffle };
        let stored = match (self.shuffle, &self.packing) {
            (None, None) => plain(None),
            (Some(Shuffle::Listed(seed)), None) => plain(Some(seed)),
            _ => Stored::Extended(self),
        };
        serde_json::to_vec(&stored).expect("plain data")
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        Ok(match serde_json::from_slice(bytes).map_err(|_| "it is not a loader's position")? {
            Stored::Plain { position, samples, shuffle } => {
                Self { at: position, samples, shuffle: shuffle.map(Shuffle::Listed), packing: None }
            }
            Stored::Extended(saved) => saved,
        })
    }
}
