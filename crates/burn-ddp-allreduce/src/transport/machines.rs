//! Collectives of a group that spans machines. Each byte crosses the network once for a machine, however many ranks
//! that has.
//!
//! A machine's lowest rank is its *leader*. A collective has three phases:
//!
//! 1. The ranks of each machine combine their data on the leader, through shared memory.
//! 2. The leaders run the collective over MPI.
//! 3. Each leader gives the result to its machine's ranks.
//!
//! Every phase compares the ranks' calls, even if it moves no data. So no rank gets a result unless all made the call.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Bytes, TensorData};
use burn_ddp_launch::Fault;

use super::mpi::{Mpi, World};
use super::shm::Shm;
use super::widening::Widening;
use super::worker::{HostTransport, Task};
use crate::context::Setup;
use crate::op::{Op, part};
use crate::{GroupError, Reduce};

pub(super) struct Machines {
    rank: usize,
    /// Each machine's ranks. Both the machines and their ranks are in ascending order.
    ranks: Vec<Vec<usize>>,
    /// `None` if this rank is alone on its machine.
    local: Option<Shm>,
    /// Only a leader has it.
    leaders: Option<Mpi>,
}

impl Machines {
    /// `machines` has a number for each rank, which is equal for those that share memory.
    pub(super) fn connect(setup: &Setup, world: &Arc<World>, machines: &[usize]) -> Result<Self, GroupError> {
        let rank = setup.context.rank;
        let mut ranks = Vec::from_iter(0..machines.len());
        ranks.sort_by_key(|rank| machines[*rank]);
        let mut ranks: Vec<_> = ranks.chunk_by(|a, b| machines[*a] == machines[*b]).map(Vec::from).collect();
        ranks.sort();
        let own = ranks.iter().find(|ranks| ranks.contains(&rank)).expect("every rank is on a machine");
        let local = Shm::connect(setup, own)?;
        let leaders = Mpi::connect(setup, world, &Vec::from_iter(ranks.iter().map(|ranks| ranks[0])))?;
        Ok(Self { rank, ranks, local, leaders })
    }

    /// A rank's machine, and its position among that machine's ranks.
    fn place(&self, rank: usize) -> (usize, usize) {
        let find = |(machine, ranks): (usize, &Vec<usize>)| Some((machine, ranks.binary_search(&rank).ok()?));
        self.ranks.iter().enumerate().find_map(find).expect("every rank is on a machine")
    }

    /// Runs `op` among this machine's ranks, on these elements of the buffer.
    fn locally(
        &mut self,
        task: &Task,
        op: Op,
        buffer: &mut [u8],
        elements: Range<usize>,
    ) -> Result<(), Fault> {
        let size = task.dtype.size();
        let bytes = &mut buffer[elements.start * size..elements.end * size];
        self.local.as_mut().map_or(Ok(()), |local| local.run_op(task, &op, bytes).map(drop))
    }

    fn among_leaders(&self, task: &Task, op: Op, buffer: Bytes) -> Result<Bytes, Fault> {
        match &self.leaders {
            Some(leaders) => leaders.run(task, &op, buffer),
            None => Ok(buffer),
        }
    }

    /// The three phases of anything but a mean. The parts of a buffer must be in the order of the machines.
    fn run_phases(&mut self, task: &Task, mut buffer: Bytes) -> Result<Bytes, Fault> {
        let len = buffer.len() / task.dtype.size();
        let (machine, _) = self.place(self.rank);
        let all_on_leader: Vec<_> =
            (0..=self.ranks[machine].len()).map(|cut| if cut == 0 { 0 } else { len }).collect();
        let all_if = |is_wanted: bool| if is_wanted { 0..len } else { 0..0 };

        let (first, first_elements, second, result) = match task.op {
            Op::AllReduce(reduce) => {
                (Op::ReduceScatter(*reduce, all_on_leader), 0..len, task.op.clone(), 0..len)
            }
            Op::ReduceScatter(reduce, cuts) => {
                let cuts = self.cuts_of_machines(cuts);
                let own = part(&cuts, machine);
                (Op::ReduceScatter(*reduce, all_on_leader), 0..len, Op::ReduceScatter(*reduce, cuts), own)
            }
            Op::AllGather(cuts) => {
                let local_cuts = cuts_from(self.ranks[machine].iter().map(|rank| part(cuts, *rank).len()));
                let cuts = self.cuts_of_machines(cuts);
                (Op::AllGather(local_cuts), part(&cuts, machine), Op::AllGather(cuts), 0..len)
            }
            Op::Broadcast(root) => {
                let (source, position) = self.place(*root);
                let root = if source == machine { position } else { 0 };
                (
                    Op::Broadcast(root),
                    all_if(source == machine),
                    Op::Broadcast(source),
                    all_if(source != machine),
                )
            }
            Op::Send { from, to } => {
                let (from, position) = self.place(*from);
                let (to, _) = self.place(*to);
                let root = if from == machine { position } else { 0 };
                (
                    Op::Broadcast(root),
                    all_if(from == machine),
                    Op::Send { from, to },
                    all_if(to == machine && to != from),
                )
            }
        };
        self.locally(task, first, &mut buffer, first_elements)?;
        let mut buffer = self.among_leaders(task, second, buffer)?;
        self.locally(task, Op::Broadcast(0), &mut buffer, result)?;
        Ok(buffer)
    }

    /// Where each machine's parts lie, once they are in the order of the machines.
    fn cuts_of_machines(&self, cuts: &[usize]) -> Vec<usize> {
        cuts_from(self.ranks.iter().map(|ranks| ranks.iter().map(|rank| part(cuts, *rank).len()).sum()))
    }

    /// A launcher may deal ranks to machines in turn. Each machine's parts are then first moved together.
    fn run_in_order(&mut self, task: &Task, buffer: Bytes) -> Result<Bytes, Fault> {
        let order = self.ranks.concat();
        let (Op::ReduceScatter(_, cuts) | Op::AllGather(cuts), false) = (task.op, order.is_sorted()) else {
            return self.run_phases(task, buffer);
        };
        let size = task.dtype.size();
        let places = order.iter().map(|rank| cuts[*rank] * size..cuts[*rank + 1] * size);
        let mut original = buffer;
        let mut ordered = original.clone();
        let mut end = 0;
        let moves: Vec<_> = places
            .map(|place| {
                end += place.len();
                (end - place.len()..end, place)
            })
            .collect();
        moves.iter().cloned().for_each(|(to, from)| ordered[to].copy_from_slice(&original[from]));
        let ordered = self.run_phases(task, ordered)?;
        moves.into_iter().for_each(|(from, to)| original[to].copy_from_slice(&ordered[from]));
        Ok(original)
    }

    /// A mean is a sum in a type that it cannot overflow, and then a division.
    fn run_mean(&mut self, task: &Task, buffer: Bytes) -> Result<Bytes, Fault> {
        let len = buffer.len() / task.dtype.size();
        let widening = Widening { reduce: Reduce::Mean, dtype: task.dtype, world_size: self.world_size() };
        let sum = widening.op(task.op);
        if len == 0 {
            return self.run_in_order(&task.with(&sum, task.dtype), buffer);
        }
        let (wide, shape, dtype) =
            widening.widen(TensorData::from_bytes(buffer, [len], task.dtype)).into_parts();
        let total = self.run_in_order(&task.with(&sum, dtype), wide)?;
        Ok(widening.narrow(TensorData::from_bytes(total, shape, dtype)).into_bytes())
    }

    fn world_size(&self) -> usize {
        self.ranks.iter().map(Vec::len).sum()
    }
}

impl HostTransport for Machines {
    fn run(&mut self, task: &Task, buffer: &mut Bytes) -> Result<usize, Fault> {
        let len = buffer.len() / task.dtype.size();
        let input = std::mem::replace(buffer, Bytes::from_bytes_vec(Vec::new()));
        *buffer = match task.op {
            Op::AllReduce(Reduce::Mean) | Op::ReduceScatter(Reduce::Mean, _) => self.run_mean(task, input),
            _ => self.run_in_order(task, input),
        }?;
        Ok(task.op.nominal_traffic(len, self.rank, self.world_size()) * task.dtype.size())
    }

    fn may_get_stuck(&self) -> bool {
        self.leaders.is_some()
    }
}

/// The cuts between parts of these lengths.
fn cuts_from(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut cuts = vec![0];
    lengths.for_each(|len| cuts.push(cuts[cuts.len() - 1] + len));
    cuts
}
