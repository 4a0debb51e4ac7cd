//! A stream's place, as each rank saves it, and how ranks find their lanes among all that were saved.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::shuffler::Cursor;
use crate::data::{Source, StepSize};
use crate::extra::ReadRank;

/// A place within an epoch.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Partway {
    /// How many lanes the epoch has.
    pub(super) lanes: usize,
    /// The places of those that this rank reads.
    pub(super) cursors: BTreeMap<usize, Cursor>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) stream: String,
    pub(super) shuffle: Option<u64>,
    pub(super) epoch: u64,
    #[serde(default)]
    pub(super) within: Option<Partway>,
    #[serde(default)]
    pub(super) sources: Vec<Source>,
    #[serde(default)]
    pub(super) step: Option<StepSize>,
}

/// Checkpoints up to format 4 have a lane for each rank. Within an epoch, they have their number and the writer's place.
#[derive(Deserialize)]
struct Earlier {
    partway: Option<(usize, Cursor)>,
}

impl Saved {
    pub(super) fn of_rank(rank: usize, read: ReadRank) -> Result<Self, String> {
        let bytes = read(rank)?;
        let unknown = |_| "it is not a stream's position";
        let saved: Self = serde_json::from_slice(&bytes).map_err(unknown)?;
        let Earlier { partway } = serde_json::from_slice(&bytes).map_err(unknown)?;
        let earlier = partway.map(|(lanes, cursor)| Partway { lanes, cursors: [(rank, cursor)].into() });
        Ok(Self { within: saved.within.or(earlier), ..saved })
    }
}

impl Partway {
    /// The places of the `wanted` lanes. It reads what the other `writers` have saved until it has them all.
    pub(super) fn of_lanes(
        mut self,
        wanted: Range<usize>,
        writers: usize,
        read: ReadRank,
    ) -> Result<Self, String> {
        let mut ranks = 0..writers.max(self.lanes);
        while !wanted.clone().all(|lane| self.cursors.contains_key(&lane)) {
            let rank = ranks.next().ok_or("a part of its place in the stream is missing")?;
            let other = Saved::of_rank(rank, read)?.within.ok_or("its ranks were in different epochs")?;
            self.cursors.extend(other.cursors.into_iter().filter(|(lane, _)| wanted.contains(lane)));
        }
        self.cursors.retain(|lane, _| wanted.contains(lane));
        Ok(self)
    }
}
