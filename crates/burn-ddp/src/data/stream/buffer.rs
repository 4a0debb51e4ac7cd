//! One shard of an epoch: a thread reads it into a buffer, which items leave at random.
//!
//! A cursor names the buffered items by their places, so a checkpoint holds none of the data.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use serde::{Deserialize, Serialize};

use super::Stream;
use crate::data::order::{Permutation, below};
use crate::seed::{self, Purpose};

/// Where an item is: the turn in which this shard reads its part, and its number among the shard's items there.
type Place = (usize, usize);
type Read<I> = Result<Option<(Place, I)>, String>;

/// Which parts a shard reads in an epoch, and which of their items it keeps.
#[derive(Clone, Copy)]
pub(super) struct ShardId {
    pub(super) shard: usize,
    pub(super) shards: usize,
    pub(super) seed: Option<u64>,
    pub(super) epoch: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    buffered: VecDeque<Place>,
    /// The place of the first item that has not been read.
    next: Place,
    taken: u64,
}

/// An item that has left the buffer, with what puts a cursor back before that.
struct Taken {
    round: usize,
    place: Place,
    slot: usize,
    /// How many items stayed in the buffer.
    left: usize,
    next: Place,
}

pub(super) struct ShuffleBuffer<I> {
    id: ShardId,
    /// `None` once this shard's parts have all been read. Dropping it ends the reader's thread.
    reader: Option<Receiver<Read<I>>>,
    capacity: usize,
    items: VecDeque<(Place, I)>,
    next: Place,
    taken: u64,
    /// The items that have been taken for batches that are not yet handed out.
    ahead: VecDeque<Taken>,
}

impl<I: Send + 'static> ShuffleBuffer<I> {
    /// The buffer holds `capacity` items, and its reader up to `read_ahead` more.
    pub(super) fn start(
        stream: Arc<dyn Stream<Item = I>>,
        id: ShardId,
        Cursor { buffered, next, taken }: Cursor,
        capacity: usize,
        read_ahead: usize,
    ) -> Result<Self, String> {
        let (sender, reader) = sync_channel(read_ahead);
        let again = buffered.iter().copied().collect();
        std::thread::spawn(move || {
            let end = read(&*stream, id, &again, next, &sender);
            let _ = sender.send(end.map(|()| None));
        });
        let changed = "the stream no longer has the items that it had at the checkpoint";
        let mut found = BTreeMap::new();
        while found.len() < buffered.len() {
            let (place, item) = receive(&reader)?.ok_or(changed)?;
            found.insert(place, item);
        }
        let items =
            buffered.iter().map(|place| found.remove_entry(place)).collect::<Option<_>>().ok_or(changed)?;
        let mut buffer =
            Self { id, reader: Some(reader), capacity, items, next, taken, ahead: VecDeque::new() };
        buffer.fill()?;
        Ok(buffer)
    }

    /// A lower bound on the items that are left. It is 0 only if none is.
    pub(super) fn known(&self) -> usize {
        self.items.len()
    }

    /// How many items it has given in this epoch.
    pub(super) fn taken(&self) -> u64 {
        self.taken
    }

    /// The next item, unless none is left. The cursor stays before it until its `round` is [handed out](Self::hand_out).
    pub(super) fn take(&mut self, round: usize) -> Result<Option<I>, String> {
        let ShardId { shard, seed, epoch, .. } = self.id;
        let seed = seed.map(|seed| seed::derive(seed, Purpose::Buffer, [epoch, shard as u64]));
        let draw = |seed| below(seed::derive(seed, Purpose::Buffer, [self.taken, 0]), self.items.len());
        let slot = seed.map_or(0, draw);
        let Some((place, item)) = self.items.swap_remove_front(slot) else { return Ok(None) };
        self.ahead.push_back(Taken { round, place, slot, left: self.items.len(), next: self.next });
        self.taken += 1;
        self.fill()?;
        Ok(Some(item))
    }

    /// Moves the cursor past the items of `round`.
    pub(super) fn hand_out(&mut self, round: usize) {
        self.ahead.drain(..self.ahead.partition_point(|taken| taken.round <= round));
    }

    fn fill(&mut self) -> Result<(), String> {
        while self.items.len() < self.capacity
            && let Some(reader) = &self.reader
        {
            match receive(reader)? {
                Some((place, item)) => {
                    self.next = (place.0, place.1 + 1);
                    self.items.push_back((place, item));
                }
                None => self.reader = None,
            }
        }
        Ok(())
    }

    /// The state after the last round that was handed out.
    pub(super) fn cursor(&self) -> Cursor {
        let buffered = self.items.iter().map(|(place, _)| *place).collect();
        let mut cursor = Cursor { buffered, next: self.next, taken: self.taken };
        for taken in self.ahead.iter().rev() {
            cursor.buffered.truncate(taken.left);
            cursor.buffered.push_front(taken.place);
            cursor.buffered.swap(0, taken.slot);
            cursor.next = taken.next;
            cursor.taken -= 1;
        }
        cursor
    }
}

/// The reader's next item. It must not be called again after the end or an error.
fn receive<I>(reader: &Receiver<Read<I>>) -> Read<I> {
    reader.recv().map_err(|_| "the stream panicked")?
}

/// Sends the items at the places in `again`, and then everything from `next` on. `next` comes after all of `again`.
fn read<I: Send + 'static>(
    stream: &dyn Stream<Item = I>,
    ShardId { shard, shards, seed, epoch }: ShardId,
    again: &BTreeSet<Place>,
    next: Place,
    sender: &SyncSender<Read<I>>,
) -> Result<(), String> {
    let parts = stream.parts();
    let order = seed.map(|seed| Permutation::new(parts, seed, epoch));
    // Several shards read one part only if there are fewer parts than shards.
    let sharers = (shard % parts..shards).step_by(parts).len();
    let first = shard / parts;
    for (turn, slot) in (shard % parts..parts).step_by(shards).enumerate() {
        let last_again = again.range((turn, 0)..(turn + 1, 0)).next_back();
        let wanted = match last_again {
            _ if turn >= next.0 => usize::MAX,
            Some((_, number)) => number + 1,
            None => continue,
        };
        let part = order.as_ref().map_or(slot, |order| order.at(slot));
        let unreadable = |error| format!("could not read part {part} of the stream: {error}");
        let is_kept =
            |(number, item): &(usize, std::io::Result<I>)| number % sharers == first || item.is_err();
        let items = stream.read(part).map_err(unreadable)?.enumerate().filter(is_kept);
        for (number, (_, item)) in items.take(wanted).enumerate() {
            let place = (turn, number);
            let item = item.map_err(unreadable)?;
            if (place >= next || again.contains(&place)) && sender.send(Ok(Some((place, item)))).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}
