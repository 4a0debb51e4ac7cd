//! Where a loader stands, and the form in which a checkpoint keeps that.

use serde::{Deserialize, Serialize};

use super::order::Shuffle;
use super::source::Source;
use super::step_size::StepSize;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) epoch: u64,
    /// How many samples of this epoch all ranks together have had. Under a token budget it counts batches.
    pub(super) offset: usize,
    /// The offset at which this epoch ends early, if the program has asked for only its first batches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<usize>,
}

impl Position {
    pub(super) fn start_of(epoch: u64) -> Self {
        Self { epoch, offset: 0, end: None }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) at: Position,
    pub(super) samples: usize,
    pub(super) shuffle: Option<Shuffle>,
    /// The digest of the batches under a token budget.
    pub(super) packing: Option<String>,
    #[serde(default)]
    pub(super) sources: Vec<Source>,
    #[serde(default)]
    pub(super) step: Option<StepSize>,
    /// The digest of the sampling weights, which is empty without any. Earlier releases did not save it.
    #[serde(default)]
    pub(super) weights: Option<String>,
}

/// Checkpoints up to format 4 can have the first form.
#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Plain { position: Position, samples: usize, shuffle: Option<u64> },
    Extended(Saved),
}

impl Saved {
    pub(super) fn into_bytes(self) -> Vec<u8> {
        serde_json::to_vec(&self).expect("plain data")
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, String> {
        Ok(match serde_json::from_slice(bytes).map_err(|_| "it is not a loader's position")? {
            Stored::Plain { position, samples, shuffle } => Self {
                at: position,
                samples,
                shuffle: shuffle.map(Shuffle::Listed),
                packing: None,
                sources: Vec::new(),
                step: None,
                weights: None,
            },
            Stored::Extended(saved) => saved,
        })
    }
}
