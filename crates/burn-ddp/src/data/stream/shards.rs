//! Feeds a round's micro-batches from an epoch's shards.
//!
//! A *round* has one micro-batch for each rank, or under a global batch is a whole step. A *shard* is a slice of the stream
//! with a buffer of its own. An epoch starts with a shard for each micro-batch, and keeps its shards to its end.
//!
//! After a resume there may be more or fewer micro-batches. One then draws from several shards, or several from one. Ranks
//! that share a shard all read it, and each keeps its own items. So a shard's cursor is all that must be saved.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::buffer::{Cursor, ShuffleBuffer};

/// Cuts the shards and the micro-batches into equally many bundles. Those of a bundle belong together.
#[derive(Clone, Copy)]
pub(super) struct ShardMap {
    pub(super) shards: usize,
    pub(super) micro_batches: usize,
    /// In a full round.
    pub(super) items: usize,
}

impl ShardMap {
    fn bundles(self) -> usize {
        self.shards.min(self.micro_batches)
    }

    /// A spare micro-batch is in none.
    fn bundles_of(self, numbers: &Range<usize>) -> Range<usize> {
        if numbers.start >= self.micro_batches {
            return 0..0;
        }
        let bundle = |number| number * self.bundles() / self.micro_batches;
        bundle(numbers.start)..bundle(numbers.end - 1) + 1
    }

    /// Those of `count` shards or micro-batches that are in these `bundles`.
    fn members(self, count: usize, bundles: Range<usize>) -> Range<usize> {
        let first = |bundle: usize| (bundle * count).div_ceil(self.bundles());
        first(bundles.start)..first(bundles.end)
    }

    /// The shards that the micro-batches with these `numbers` draw from.
    pub(super) fn shards_for(self, numbers: &Range<usize>) -> Range<usize> {
        self.members(self.shards, self.bundles_of(numbers))
    }

    /// The shards and the micro-batches of each bundle that has any of `numbers`.
    fn bundles_for(self, numbers: &Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let members = move |bundle| {
            [self.shards, self.micro_batches].map(|count| self.members(count, bundle..bundle + 1))
        };
        self.bundles_of(numbers).map(members)
    }

    fn size(self, number: usize) -> usize {
        (self.items - number).div_ceil(self.micro_batches)
    }
}

/// The shards that this rank's micro-batches draw from.
pub(super) struct Shards<I> {
    pub(super) map: ShardMap,
    /// The numbers of those micro-batches.
    pub(super) own: Range<usize>,
    buffers: BTreeMap<usize, ShuffleBuffer<I>>,
    /// The rounds that have been handed out since reading began.
    pub(super) rounds: usize,
    /// For each further round that has been read, the [known rounds](Self::known_rounds) after it, or why it failed.
    ahead: VecDeque<Result<usize, String>>,
}

impl<I: Send + 'static> Shards<I> {
    /// There is no shard until this rank is [assigned](Self::assign) some.
    pub(super) fn new(map: ShardMap) -> Self {
        Self { map, own: 0..0, buffers: BTreeMap::new(), rounds: 0, ahead: VecDeque::new() }
    }

    /// Continues with the micro-batches `own`, after the last round that was handed out. It calls `start` for each shard
    /// that this rank does not have yet, or has read ahead in.
    pub(super) fn assign(
        &mut self,
        own: Range<usize>,
        mut start: impl FnMut(usize) -> Result<ShuffleBuffer<I>, String>,
    ) -> Result<(), String> {
        let shards = self.map.shards_for(&own);
        self.own = own;
        if !std::mem::take(&mut self.ahead).is_empty() {
            self.buffers.clear();
        }
        self.buffers.retain(|shard, _| shards.contains(shard));
        for shard in shards {
            if let Entry::Vacant(entry) = self.buffers.entry(shard) {
                entry.insert(start(shard)?);
            }
        }
        Ok(())
    }

    /// This rank's micro-batches of the next round that has not been read. Those whose shards have run out are short or
    /// empty. After a failure it gives `None`, and the error waits until its round is handed out.
    pub(super) fn read_round(&mut self) -> Option<Vec<Vec<I>>> {
        if let Some(Err(_)) = self.ahead.back() {
            return None;
        }
        let round = self.take_round();
        self.ahead.push_back(round.as_ref().map(|_| self.known_rounds()).map_err(String::clone));
        round.ok()
    }

    /// Moves the cursors past the oldest round that has been read, and gives the known rounds after it.
    pub(super) fn hand_out_round(&mut self) -> Result<usize, String> {
        self.buffers.values_mut().for_each(|buffer| buffer.hand_out(self.rounds));
        self.rounds += 1;
        self.ahead.pop_front().expect("a round has been read")
    }

    fn take_round(&mut self) -> Result<Vec<Vec<I>>, String> {
        let mut round = Vec::new();
        for [shards, numbers] in self.map.bundles_for(&self.own) {
            for number in numbers {
                let size = self.map.size(number);
                let items = std::iter::from_fn(|| self.take_item(shards.clone()).transpose()).take(size);
                let items = items.collect::<Result<_, _>>()?;
                round.extend(self.own.contains(&number).then_some(items));
            }
        }
        // A spare micro-batch has no items.
        round.resize_with(self.own.len(), Vec::new);
        Ok(round)
    }

    /// From the shard that has given the fewest, and has one left.
    fn take_item(&mut self, shards: Range<usize>) -> Result<Option<I>, String> {
        let buffers = self.buffers.range_mut(shards).map(|(_, buffer)| buffer);
        let next = buffers.filter(|buffer| buffer.known() > 0).min_by_key(|buffer| buffer.taken());
        next.map_or(Ok(None), |buffer| buffer.take(self.rounds + self.ahead.len()))
    }

    /// A lower bound on the rounds in which these shards still have items. It is 0 only if they have none.
    pub(super) fn known_rounds(&self) -> usize {
        let rounds = |[shards, numbers]: [Range<usize>; 2]| {
            let known: usize = self.buffers.range(shards).map(|(_, buffer)| buffer.known()).sum();
            known.div_ceil(numbers.map(|number| self.map.size(number)).sum())
        };
        self.map.bundles_for(&self.own).map(rounds).max().unwrap_or(0)
    }

    pub(super) fn cursors(&self) -> BTreeMap<usize, Cursor> {
        self.buffers.iter().map(|(shard, buffer)| (*shard, buffer.cursor())).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::data::stream::buffer::ShardId;
    use crate::{Items, Stream};

    /// Parts of these lengths.
    struct Pairs(Vec<usize>);

    impl Stream for Pairs {
        type Item = (usize, usize);

        fn parts(&self) -> usize {
            self.0.len()
        }

        fn read(&self, part: usize) -> std::io::Result<Items<'_, Self::Item>> {
            Ok(Box::new((0..self.0[part]).map(move |number| Ok((part, number)))))
        }
    }

    #[test]
    fn ranks_get_what_one_would_and_every_item_once_however_often_they_change() {
        let mut rng = ChaCha8Rng::seed_from_u64(8);
        for epoch in 0..100 {
            let stream =
                Arc::new(Pairs((0..rng.random_range(1..9)).map(|_| rng.random_range(0..20)).collect()));
            let shards = rng.random_range(1..6);
            let capacity = rng.random_range(1..15);
            let seed = rng.random_bool(0.7).then_some(4);
            let mut cursors = BTreeMap::from_iter((0..shards).map(|shard| (shard, Cursor::default())));
            let mut all = Vec::new();
            loop {
                let micro_batches = rng.random_range(1..7);
                let map = ShardMap { shards, micro_batches, items: micro_batches + rng.random_range(0..9) };
                let resume = |own| {
                    let start = |shard| {
                        let id = ShardId { shard, shards, seed, epoch };
                        ShuffleBuffer::start(stream.clone(), id, cursors[&shard].clone(), capacity, 2)
                    };
                    let mut rank = Shards::new(map);
                    rank.assign(own, start).unwrap();
                    rank
                };
                let mut cuts: Vec<_> = (0..micro_batches).filter(|cut| *cut == 0 || rng.random()).collect();
                cuts.push(micro_batches);
                let mut ranks: Vec<_> = cuts.windows(2).map(|cut| resume(cut[0]..cut[1])).collect();
                let mut alone = resume(0..micro_batches);
                let known = ranks.iter().map(Shards::known_rounds).max().unwrap();
                if known == 0 {
                    break;
                }
                for _ in 0..known.min(2) {
                    let round: Vec<_> =
                        ranks.iter_mut().flat_map(|rank| rank.read_round().unwrap()).collect();
                    assert!(round.iter().any(|items| !items.is_empty()));
                    assert_eq!(alone.read_round().unwrap(), round);
                    all.extend(round.concat());
                    ranks.iter_mut().for_each(|rank| _ = rank.hand_out_round().unwrap());
                    alone.hand_out_round().unwrap();
                }
                // Reading ahead must not move the cursors.
                (0..3).for_each(|_| ranks.iter_mut().for_each(|rank| _ = rank.read_round()));
                cursors = ranks.iter().flat_map(Shards::cursors).collect();
                assert_eq!(serde_json::json!(cursors), serde_json::json!(alone.cursors()));
            }
            all.sort();
            let whole = (0..stream.parts()).flat_map(|part| stream.read(part).unwrap().flatten());
            assert_eq!(all, Vec::from_iter(whole));
        }
    }
}
