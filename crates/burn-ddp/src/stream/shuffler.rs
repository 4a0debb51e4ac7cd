//! One lane's way through an epoch: a buffer that the reader fills, and that items leave at random.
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
    /// `None` once this lane's parts have all been read.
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

    /// How many items it has given in this epoch.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// The next item, unless none is left.
    pub(super) fn take(&mut self) -> Result<Option<I>, String> {
        let Assignment { lane, seed, epoch, .. } = self.share;
        let seed = seed.map(|seed| seed::derive(seed, Purpose::Buffer, [epoch, lane as u64]));
        let draw = |seed| below(seed::derive(seed, Purpose::Buffer, [self.taken, 0]), self.buffer.len());
        let Some((_, item)) = self.buffer.swap_remove_front(seed.map_or(0, draw)) else { return Ok(None) };
        self.taken += 1;
        self.fill()?;
        Ok(Some(item))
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
