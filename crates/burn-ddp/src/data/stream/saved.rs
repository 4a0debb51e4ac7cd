//! A stream's position, as each rank saves it, and how ranks find their shards among all that were saved.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::buffer::Cursor;
use crate::data::common::{Source, StepSize};
use crate::extra::ReadRank;

/// A position within an epoch.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct MidEpoch {
    /// How many shards the epoch has.
    #[serde(rename = "lanes")]
    pub(super) shards: usize,
    /// The cursors of those that this rank reads.
    pub(super) cursors: BTreeMap<usize, Cursor>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) stream: String,
    pub(super) shuffle: Option<u64>,
    pub(super) epoch: u64,
    #[serde(default)]
    pub(super) within: Option<MidEpoch>,
    #[serde(default)]
    pub(super) sources: Vec<Source>,
    #[serde(default)]
    pub(super) step: Option<StepSize>,
    /// Under a batch that grows, the steps of its first size that have been handed out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) base_steps: Option<u64>,
}

/// Checkpoints up to format 4 have a shard for each rank. Within an epoch, they have their number and the writer's cursor.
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
        let earlier = partway.map(|(shards, cursor)| MidEpoch { shards, cursors: [(rank, cursor)].into() });
        Ok(Self { within: saved.within.or(earlier), ..saved })
    }
}

impl MidEpoch {
    /// The cursors of the `wanted` shards. It reads what the other `writers` have saved until it has them all.
    pub(super) fn of_shards(
        mut self,
        wanted: Range<usize>,
        writers: usize,
        read: ReadRank,
    ) -> Result<Self, String> {
        let mut ranks = 0..writers.max(self.shards);
        while !wanted.clone().all(|shard| self.cursors.contains_key(&shard)) {
            let rank = ranks.next().ok_or("a part of its position in the stream is missing")?;
            let other = Saved::of_rank(rank, read)?.within.ok_or("its ranks were in different epochs")?;
            self.cursors.extend(other.cursors.into_iter().filter(|(shard, _)| wanted.contains(shard)));
        }
        self.cursors.retain(|shard, _| wanted.contains(shard));
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many items the shards 1 and 2 had given, if each rank has saved its entry of `places`.
    fn taken(places: &[&str]) -> Vec<u64> {
        let read = |rank: usize| {
            let place = places[rank % places.len()];
            Ok(format!(r#"{{"stream":"3 parts","shuffle":null,"epoch":0,{place}}}"#).into_bytes())
        };
        let first = Saved::of_rank(0, &read).unwrap().within.unwrap();
        let cursors = first.of_shards(1..3, places.len(), &read).unwrap().cursors;
        cursors.values().map(|cursor| serde_json::json!(cursor)["taken"].as_u64().unwrap()).collect()
    }

    /// These are stored forms, and must never be rewritten.
    #[test]
    fn shards_are_found_in_both_forms_also_if_all_ranks_saved_the_same() {
        let cursor = |taken: u64| format!(r#"{{"buffered":[[0,9]],"next":[0,10],"taken":{taken}}}"#);
        let [a, b, c] = [7, 8, 9].map(|taken| format!(r#""partway":[3,{}]"#, cursor(taken)));
        assert_eq!(taken(&[&a, &b, &c]), [8, 9]);
        assert_eq!(taken(&[&a]), [7, 7]);

        let within = |cursors: String| format!(r#""within":{{"lanes":3,"cursors":{{{cursors}}}}}"#);
        let first = within(format!(r#""0":{},"1":{}"#, cursor(4), cursor(5)));
        let second = within(format!(r#""2":{}"#, cursor(6)));
        assert_eq!(taken(&[&first, &second]), [5, 6]);
    }
}
