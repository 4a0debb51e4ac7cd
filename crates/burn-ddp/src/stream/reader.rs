//! Reads one lane's share of an epoch ahead, on a thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::Stream;
use crate::data::Permutation;

/// Where an item is: the turn in which this lane reads its part, and its number among the lane's items there.
pub(super) type Place = (usize, usize);
type Read<I> = Result<Option<(Place, I)>, String>;

/// Which parts a lane reads in an epoch, and which of their items it keeps.
#[derive(Clone, Copy)]
pub(super) struct Assignment {
    pub(super) lane: usize,
    pub(super) lanes: usize,
    pub(super) seed: Option<u64>,
    pub(super) epoch: u64,
}

pub(super) struct Reader<I>(Receiver<Read<I>>);

impl<I: Send + 'static> Reader<I> {
    /// Starts a thread that reads the items at the places in `again`, and then everything from `next` on. `next`
    /// comes after all of `again`. Dropping the reader ends the thread.
    pub(super) fn start(
        stream: Arc<dyn Stream<Item = I>>,
        share: Assignment,
        again: BTreeSet<Place>,
        next: Place,
        ahead: usize,
    ) -> Self {
        let (sender, receiver) = sync_channel(ahead);
        std::thread::spawn(move || {
            let end = read(&*stream, share, &again, next, &sender);
            let _ = sender.send(end.map(|()| None));
        });
        Self(receiver)
    }

    /// It must not be called again after the end or an error.
    pub(super) fn next(&self) -> Read<I> {
        self.0.recv().map_err(|_| "the stream panicked")?
    }
}

fn read<I: Send + 'static>(
    stream: &dyn Stream<Item = I>,
    Assignment { lane, lanes, seed, epoch }: Assignment,
    again: &BTreeSet<Place>,
    next: Place,
    sender: &SyncSender<Read<I>>,
) -> Result<(), String> {
    let parts = stream.parts();
    let order = seed.map(|seed| Permutation::new(parts, seed, epoch));
    // Several lanes read one part only if there are fewer parts than lanes.
    let sharers = (lane % parts..lanes).step_by(parts).len();
    let first = lane / parts;
    for (turn, slot) in (lane % parts..parts).step_by(lanes).enumerate() {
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
