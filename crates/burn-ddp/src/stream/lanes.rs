//! Feeds a round's micro-batches from an epoch's lanes.
//!
//! A *round* has one micro-batch for each rank, or under a global batch is a whole step. A *lane* is a share of the stream
//! with a buffer of its own. An epoch starts with a lane for each micro-batch, and keeps its lanes to its end.
//!
//! After a resume there may be more or fewer micro-batches. One then draws from several lanes, or several from one. Ranks
//! that share a lane all read it, and each keeps its own items. So a lane's place is all that must be saved.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::shuffler::{Cursor, Shuffler};

/// Cuts the lanes and the micro-batches into equally many bundles. Those of a bundle belong together.
#[derive(Clone, Copy)]
pub(super) struct Wiring {
    pub(super) lanes: usize,
    pub(super) micro_batches: usize,
    /// In a full round.
    pub(super) items: usize,
}

impl Wiring {
    fn bundles(self) -> usize {
        self.lanes.min(self.micro_batches)
    }

    fn bundles_of(self, numbers: &Range<usize>) -> Range<usize> {
        let bundle = |number| number * self.bundles() / self.micro_batches;
        bundle(numbers.start)..bundle(numbers.end - 1) + 1
    }

    /// Those of `count` lanes or micro-batches that are in these `bundles`.
    fn members(self, count: usize, bundles: Range<usize>) -> Range<usize> {
        let first = |bundle: usize| (bundle * count).div_ceil(self.bundles());
        first(bundles.start)..first(bundles.end)
    }

    /// The lanes that the micro-batches with these `numbers` draw from.
    pub(super) fn lanes_for(self, numbers: &Range<usize>) -> Range<usize> {
        self.members(self.lanes, self.bundles_of(numbers))
    }

    /// The lanes and the micro-batches of each bundle that has any of `numbers`.
    fn bundles_for(self, numbers: &Range<usize>) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let members = move |bundle| {
            [self.lanes, self.micro_batches].map(|count| self.members(count, bundle..bundle + 1))
        };
        self.bundles_of(numbers).map(members)
    }

    fn size(self, number: usize) -> usize {
        (self.items - number).div_ceil(self.micro_batches)
    }
}

/// The lanes that this rank's micro-batches draw from.
pub(super) struct Lanes<I> {
    pub(super) wiring: Wiring,
    /// The numbers of those micro-batches.
    pub(super) own: Range<usize>,
    shufflers: BTreeMap<usize, Shuffler<I>>,
}

impl<I: Send + 'static> Lanes<I> {
    /// It has no lane until it is [assigned](Self::assign) some.
    pub(super) fn new(wiring: Wiring) -> Self {
        Self { wiring, own: 0..0, shufflers: BTreeMap::new() }
    }

    /// Goes on with the micro-batches `own`. It calls `start` for each lane that this rank does not have yet.
    pub(super) fn assign(
        &mut self,
        own: Range<usize>,
        mut start: impl FnMut(usize) -> Result<Shuffler<I>, String>,
    ) -> Result<(), String> {
        let lanes = self.wiring.lanes_for(&own);
        self.own = own;
        self.shufflers.retain(|lane, _| lanes.contains(lane));
        for lane in lanes {
            if let Entry::Vacant(place) = self.shufflers.entry(lane) {
                place.insert(start(lane)?);
            }
        }
        Ok(())
    }

    /// This rank's micro-batches of the next round. Those whose lanes have run out are short or empty.
    pub(super) fn take_round(&mut self) -> Result<VecDeque<Vec<I>>, String> {
        let mut round = VecDeque::new();
        for [lanes, numbers] in self.wiring.bundles_for(&self.own) {
            for number in numbers {
                let size = self.wiring.size(number);
                let items = std::iter::from_fn(|| self.take_item(lanes.clone()).transpose()).take(size);
                let items = items.collect::<Result<_, _>>()?;
                round.extend(self.own.contains(&number).then_some(items));
            }
        }
        Ok(round)
    }

    /// From the lane that has given the fewest, and has one left.
    fn take_item(&mut self, lanes: Range<usize>) -> Result<Option<I>, String> {
        let shufflers = self.shufflers.range_mut(lanes).map(|(_, shuffler)| shuffler);
        let next = shufflers.filter(|shuffler| shuffler.known() > 0).min_by_key(|shuffler| shuffler.taken());
        next.map_or(Ok(None), Shuffler::take)
    }

    /// A lower bound on the rounds in which these lanes still have items. It is 0 only if they have none.
    pub(super) fn known_rounds(&self) -> usize {
        let rounds = |[lanes, numbers]: [Range<usize>; 2]| {
            let known: usize = self.shufflers.range(lanes).map(|(_, shuffler)| shuffler.known()).sum();
            known.div_ceil(numbers.map(|number| self.wiring.size(number)).sum())
        };
        self.wiring.bundles_for(&self.own).map(rounds).max().unwrap_or(0)
    }

    pub(super) fn cursors(&self) -> BTreeMap<usize, Cursor> {
        self.shufflers.iter().map(|(lane, shuffler)| (*lane, shuffler.cursor())).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::stream::reader::Assignment;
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
            let lanes = rng.random_range(1..6);
            let capacity = rng.random_range(1..15);
            let seed = rng.random_bool(0.7).then_some(4);
            let mut cursors = BTreeMap::from_iter((0..lanes).map(|lane| (lane, Cursor::default())));
            let mut all = Vec::new();
            loop {
                let micro_batches = rng.random_range(1..7);
                let wiring = Wiring { lanes, micro_batches, items: micro_batches + rng.random_range(0..9) };
                let resume = |own| {
                    let start = |lane| {
                        let share = Assignment { lane, lanes, seed, epoch };
                        Shuffler::start(stream.clone(), share, cursors[&lane].clone(), capacity, 2)
                    };
                    let mut rank = Lanes::new(wiring);
                    rank.assign(own, start).unwrap();
                    rank
                };
                let mut cuts: Vec<_> = (0..micro_batches).filter(|cut| *cut == 0 || rng.random()).collect();
                cuts.push(micro_batches);
                let mut ranks: Vec<_> = cuts.windows(2).map(|cut| resume(cut[0]..cut[1])).collect();
                let mut alone = resume(0..micro_batches);
                let known = ranks.iter().map(Lanes::known_rounds).max().unwrap();
                if known == 0 {
                    break;
                }
                for _ in 0..known.min(2) {
                    let round: Vec<_> =
                        ranks.iter_mut().flat_map(|rank| rank.take_round().unwrap()).collect();
                    assert!(round.iter().any(|items| !items.is_empty()));
                    assert_eq!(alone.take_round().unwrap(), round);
                    all.extend(round.concat());
                }
                cursors = ranks.iter().flat_map(Lanes::cursors).collect();
            }
            all.sort();
            let whole = (0..stream.parts()).flat_map(|part| stream.read(part).unwrap().flatten());
            assert_eq!(all, Vec::from_iter(whole));
        }
    }
}
