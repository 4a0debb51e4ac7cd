//! One rank's way through an epoch: a buffer that the reader fills, and that items leave at random.
//!
//! Its state names the buffered items by their places, so a checkpoint holds none of the data.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Stream;
use super::reader::{Assignment, Place, Reader};
use crate::data::below;
use crate::seed::{self, Purpose};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    buffered: Vec<Place>,
    /// The place of the first item that has not been read.
    next: Place,
    taken: u64,
}

pub(super) struct Shuffler<I> {
    share: Assignment,
    /// `None` once this rank's parts have all been read.
    reader: Option<Reader<I>>,
    capacity: usize,
    buffer: VecDeque<(Place, I)>,
    next: Place,
    taken: u64,
}

impl<I: Send + 'static> Shuffler<I> {
    pub(super) fn start(
        stream: Arc<dyn Stream<Item = I>>,
        share: Assignment,
        Cursor { buffered, next, taken }: Cursor,
        capacity: usize,
        ahead: usize,
    ) -> Result<Self, String> {
        let reader = Reader::start(stream, share, buffered.iter().copied().collect(), next, ahead);
        let changed = "the stream no longer has the items that it had at the checkpoint";
        let mut found = BTreeMap::new();
        while found.len() < buffered.len() {
            let (place, item) = reader.next()?.ok_or(changed)?;
            found.insert(place, item);
        }
        let buffer = buffered.iter().map(|place| found.remove_entry(place)).collect::<Option<_>>();
        let mut shuffler =
            Self { share, reader: Some(reader), capacity, buffer: buffer.ok_or(changed)?, next, taken };
        shuffler.fill()?;
        Ok(shuffler)
    }

    /// A lower bound on the items that are left. It is 0 only if none is.
    pub(super) fn known(&self) -> usize {
        self.buffer.len()
    }

    /// Up to `count` items.
    pub(super) fn take(&mut self, count: usize) -> Result<Vec<I>, String> {
        let Assignment { rank, seed, epoch, .. } = self.share;
        let seed = seed.map(|seed| seed::derive(seed, Purpose::Buffer, [epoch, rank as u64]));
        let mut items = Vec::new();
        while items.len() < count && !self.buffer.is_empty() {
            let draw = |seed| below(seed::derive(seed, Purpose::Buffer, [self.taken, 0]), self.buffer.len());
            items.extend(self.buffer.swap_remove_front(seed.map_or(0, draw)).map(|(_, item)| item));
            self.taken += 1;
            self.fill()?;
        }
        Ok(items)
    }

    fn fill(&mut self) -> Result<(), String> {
        while self.buffer.len() < self.capacity
            && let Some(reader) = &self.reader
        {
            match reader.next()? {
                Some((place, item)) => {
                    self.next = (place.0, place.1 + 1);
                    self.buffer.push_back((place, item));
                }
                None => self.reader = None,
            }
        }
        Ok(())
    }

    pub(super) fn cursor(&self) -> Cursor {
        let buffered = self.buffer.iter().map(|(place, _)| *place).collect();
        Cursor { buffered, next: self.next, taken: self.taken }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;
    use crate::Items;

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
    fn ranks_get_every_item_once_and_a_cursor_gives_the_same_rest() {
        let mut rng = ChaCha8Rng::seed_from_u64(8);
        for epoch in 0..150 {
            let stream =
                Arc::new(Pairs((0..rng.random_range(1..9)).map(|_| rng.random_range(0..12)).collect()));
            let world_size = rng.random_range(1..6);
            let capacity = rng.random_range(1..15);
            let seed = rng.random_bool(0.7).then_some(4);
            let mut all = Vec::new();
            for rank in 0..world_size {
                let share = Assignment { rank, world_size, seed, epoch };
                let start = |cursor| Shuffler::start(stream.clone(), share, cursor, capacity, 2).unwrap();
                let mut first = start(Cursor::default());
                let mut own = first.take(rng.random_range(0..25)).unwrap();
                let cursor = first.cursor();
                assert!(first.known() <= capacity);
                let rest = first.take(usize::MAX).unwrap();
                assert_eq!(start(cursor).take(usize::MAX).unwrap(), rest);
                own.extend(rest);
                assert!(seed.is_some() || own.is_sorted());
                all.extend(own);
            }
            all.sort();
            let whole = (0..stream.parts()).flat_map(|part| stream.read(part).unwrap().flatten());
            assert_eq!(all, Vec::from_iter(whole));
        }
    }
}
