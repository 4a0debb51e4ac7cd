//! Collectives between the processes of one machine, through a few cache-sized slots.
//!
//! Each rank writes only its own two slots, in alternate rounds. A round is: write, meet, read.
//! A slot is reused two rounds later, after a meeting that every reader has reached since.

mod segment;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use burn::tensor::Bytes;
use burn_ddp_launch::Fault;

use self::segment::Segment;
use super::fold::fold;
use super::worker::{HostTransport, Task};
use crate::context::Setup;
use crate::op::{Op, even_cuts};
use crate::{GroupError, Reduce};

/// Spinning longer than a thread switch costs would take time from backward.
const SPIN_BESIDE_COMPUTE: Duration = Duration::from_micros(30);
const SPIN_WHEN_AWAITED: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_millis(50);

pub(super) struct Shm {
    segment: Segment,
    /// The ranks of the group that take part. `rank` and `world_size` count only these.
    members: Vec<usize>,
    rank: usize,
    world_size: usize,
    meetings: u32,
    round: usize,
    received: usize,
}

impl HostTransport for Shm {
    fn run(&mut self, task: &Task, buffer: &mut Bytes) -> Result<usize, Fault> {
        self.run_op(task, task.op, buffer)
    }
}

impl Shm {
    /// All ranks of the group make this call, each with the `members` that share its machine. A rank that is alone
    /// there gets `None`.
    pub(super) fn connect(setup: &Setup, members: &[usize]) -> Result<Option<Self>, GroupError> {
        let rank = members.partition_point(|member| *member < setup.context.rank);
        let world_size = members.len();
        let new = |segment| Self {
            segment,
            members: members.into(),
            rank,
            world_size,
            meetings: 0,
            round: 0,
            received: 0,
        };
        Ok(Segment::share(setup, members)?.map(new))
    }

    /// Runs `op` among the members, and returns the bytes received.
    pub(super) fn run_op(&mut self, task: &Task, op: &Op, buffer: &mut [u8]) -> Result<usize, Fault> {
        let size = task.dtype.size();
        let in_bytes = |cuts: &[usize]| cuts.iter().map(|cut| cut * size).collect::<Vec<_>>();
        self.received = 0;
        match op {
            Op::AllReduce(reduce) => {
                let cuts = in_bytes(&even_cuts(buffer.len() / size, self.world_size));
                self.reduce(task, buffer, &cuts, *reduce, true)
            }
            Op::ReduceScatter(reduce, cuts) => self.reduce(task, buffer, &in_bytes(cuts), *reduce, false),
            Op::AllGather(cuts) => self.gather(task, buffer, &in_bytes(cuts)),
            Op::Broadcast(root) | Op::Send { from: root, .. } => {
                let cuts: Vec<_> =
                    (0..=self.world_size).map(|rank| buffer.len() * usize::from(rank > *root)).collect();
                self.gather(task, buffer, &cuts)
            }
        }?;
        let is_bystander = matches!(op, Op::Send { to, .. } if *to != self.rank);
        Ok(if is_bystander { 0 } else { self.received })
    }

    /// Each rank reduces its own part, a chunk a round. With `share` the results are gathered in
    /// the same round, while they are still in the cache.
    fn reduce(
        &mut self,
        task: &Task,
        buffer: &mut [u8],
        cuts: &[usize],
        reduce: Reduce,
        share: bool,
    ) -> Result<(), Fault> {
        let rank = self.rank;
        let size = self.segment.chunk_bytes();
        for index in 0..rounds(cuts, size) {
            let chunk = |owner| chunk(cuts, owner, index, size);
            self.round += 1;
            for peer in self.peers() {
                // SAFETY: this is our slot of a new round, which no rank reads before the meeting.
                unsafe { self.segment.write(rank, self.round, peer * size, &buffer[chunk(peer)]) };
            }
            self.meet_and_compare(task)?;

            let own = &mut buffer[chunk(rank)];
            // SAFETY: peers wrote these chunks before the meeting, and leave them for two rounds.
            let read = |peer| unsafe { self.segment.read(peer, self.round, rank * size, own.len()) };
            let parts: Vec<_> = (0..self.world_size).map(|peer| (peer != rank).then(|| read(peer))).collect();
            fold(task.dtype, reduce, &parts, own);
            self.received += own.len() * (self.world_size - 1);
            if !share {
                continue;
            }
            // SAFETY: no rank reads this chunk of our slot before the next meeting.
            unsafe { self.segment.write(rank, self.round, rank * size, own) };
            self.meet(task)?;
            self.copy_from_peers(buffer, chunk, |peer| peer * size);
        }
        Ok(())
    }

    fn gather(&mut self, task: &Task, buffer: &mut [u8], cuts: &[usize]) -> Result<(), Fault> {
        let size = self.segment.chunk_bytes() * self.world_size;
        for index in 0..rounds(cuts, size) {
            let chunk = |owner| chunk(cuts, owner, index, size);
            self.round += 1;
            // SAFETY: this is our slot of a new round, which no rank reads before the meeting.
            unsafe { self.segment.write(self.rank, self.round, 0, &buffer[chunk(self.rank)]) };
            self.meet_and_compare(task)?;
            self.copy_from_peers(buffer, chunk, |_| 0);
        }
        Ok(())
    }

    /// Copies the peers' chunks. It must follow the barrier that comes after they wrote them.
    fn copy_from_peers(
        &mut self,
        buffer: &mut [u8],
        chunk: impl Fn(usize) -> Range<usize>,
        offset: impl Fn(usize) -> usize,
    ) {
        for peer in self.peers() {
            let target = &mut buffer[chunk(peer)];
            // SAFETY: the peer wrote this chunk before the meeting, and leaves it for two rounds.
            target
                .copy_from_slice(unsafe { self.segment.read(peer, self.round, offset(peer), target.len()) });
            self.received += target.len();
        }
    }

    /// Starts after this rank, so that ranks do not all read the same peer at once.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank;
        let size = self.world_size;
        (1..size).map(move |step| (rank + step) % size)
    }

    /// Meets, and makes sure that nothing is read from a rank that is in another call.
    fn meet_and_compare(&mut self, task: &Task) -> Result<(), Fault> {
        let signature = task.signature();
        let slot = self.round % 2;
        self.segment.flags(self.rank).signatures[slot].store(signature, Relaxed);
        self.meet(task)?;
        let differs = |peer: &usize| self.segment.flags(*peer).signatures[slot].load(Relaxed) != signature;
        self.peers()
            .find(differs)
            .map_or(Ok(()), |peer| Err(task.session.mismatch(task.call, Some(self.members[peer]))))
    }

    /// A barrier, after which everything that peers wrote before it is visible.
    fn meet(&mut self, task: &Task) -> Result<(), Fault> {
        self.meetings = self.meetings.wrapping_add(1);
        let own = self.segment.flags(self.rank);
        own.meetings.store(self.meetings, SeqCst);
        if own.sleepers.load(SeqCst) > 0 {
            own.wake();
        }
        for peer in self.peers() {
            let flags = self.segment.flags(peer);
            let behind = || {
                Some(flags.meetings.load(Acquire))
                    .filter(|seen| (seen.wrapping_sub(self.meetings) as i32) < 0)
            };
            let start = Instant::now();
            while let Some(seen) = behind() {
                let waited = start.elapsed();
                if task.is_awaited() && waited < SPIN_WHEN_AWAITED {
                    // Yielding lets a peer run when there are more ranks than cores.
                    std::thread::yield_now();
                } else if waited < SPIN_BESIDE_COMPUTE {
                    std::hint::spin_loop();
                } else {
                    flags.sleep_while(seen, NAP);
                    if behind().is_some() {
                        task.session.watch(task.call)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// How many rounds a call takes. It is at least one, so that even an empty call is compared with the peers'.
fn rounds(cuts: &[usize], size: usize) -> usize {
    cuts.windows(2).map(|part| (part[1] - part[0]).div_ceil(size)).fold(1, usize::max)
}

fn chunk(cuts: &[usize], owner: usize, index: usize, size: usize) -> Range<usize> {
    let at = |index: usize| (cuts[owner] + index * size).min(cuts[owner + 1]);
    at(index)..at(index + 1)
}
