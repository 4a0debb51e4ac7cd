//! What only some runs have to save. Without it a checkpoint means the defaults.

use std::collections::BTreeMap;

use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};

use super::pieces::{Index, NOTES, Pieces};
use crate::params::{Adam, Catalog, Draws, ReplicaState, Scales, Switches};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Notes {
    pub(super) draws: Draws,
    pub(super) fewer_uses: BTreeMap<String, u32>,
    /// What `freeze` and `unfreeze` have done.
    pub(super) trains: Switches,
    pub(super) lora_scales: Scales,
    pub(super) adam: Option<Adam>,
    /// How many copies have saved an error memory for PowerSGD.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) power_sgd_copies: Option<usize>,
}

impl Notes {
    /// `None` if there is nothing to note.
    pub(super) fn of(state: &ReplicaState, catalog: &Catalog) -> Option<Self> {
        let by_path = |(index, uses): (&usize, &u32)| (catalog[*index].path.clone(), *uses);
        let fewer_uses = state.progress.fewer_uses.iter().map(by_path).collect();
        let notes = Self {
            draws: state.draws,
            fewer_uses,
            trains: catalog.switches(),
            lora_scales: catalog.scales.clone(),
            adam: state.adam,
            power_sgd_copies: state.compression.as_ref().map(|compression| compression.copies),
        };
        (notes != Self::default()).then_some(notes)
    }

    pub(super) fn add_to(&self, pieces: &mut Pieces) {
        let json = serde_json::to_vec(self).expect("plain data");
        let shape = [json.len()];
        pieces.add(NOTES, None, "", TensorData::new(json, shape));
    }

    pub(super) fn read(index: &Index) -> Result<Self, String> {
        if !index.has(NOTES, "") {
            return Ok(Self::default());
        }
        let json = index.read(NOTES, "", 0..0, &[])?;
        serde_json::from_slice(json.as_bytes()).map_err(|error| format!("its notes do not parse: {error}"))
    }
}
