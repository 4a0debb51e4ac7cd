//! What only some runs have to save. Without it a checkpoint means the defaults.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::pieces::{Index, NOTES, Pieces};
use crate::params::{Draws, Switches};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Notes {
    pub(super) draws: Draws,
    pub(super) fewer_uses: BTreeMap<String, u32>,
    /// What `freeze` and `unfreeze` have done.
    pub(super) trains: Switches,
}

impl Notes {
    pub(super) fn add_to(&self, pieces: &mut Pieces) {
        if *self != Self::default() {
            let json = serde_json::to_vec(self).expect("plain data");
            pieces.add(NOTES, None, "", TensorData::new(json.clone(), [json.len()]));
        }
    }

    pub(super) fn read(index: &Index) -> Result<Self, String> {
        if !index.has(NOTES, "") {
            return Ok(Self::default());
        }
        let json = index.read(NOTES, "", 0..0, &[])?;
        serde_json::from_slice(json.as_bytes()).map_err(|error| format!("its notes do not parse: {error}"))
    }
}
