//! The hub's decisions, as pure functions of what the ranks have reported.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;

use super::message::{FromHub, ToHub};
use crate::Fault;

const CALLS_KEPT: usize = 64;
const CALLS_SHOWN: usize = 4;
const RANKS_SHOWN: usize = 8;

#[derive(Default, Clone)]
struct History {
    count: u64,
    recent: VecDeque<(u64, String)>,
}

impl History {
    fn last(&self) -> Option<String> {
        self.recent.back().map(|(number, call)| format!("{call} #{number}"))
    }
}

/// A call that some ranks have made and others have not yet.
struct Open {
    call: String,
    first_rank: usize,
    joined: usize,
    values: Vec<(usize, Vec<u8>)>,
}

pub(super) struct Ledger {
    ranks: Vec<History>,
    open: HashMap<u64, Open>,
}

impl Ledger {
    pub(super) fn new(world_size: usize) -> Self {
        Self { ranks: vec![History::default(); world_size], open: HashMap::new() }
    }

    /// Takes in one message from `rank`, and returns what every rank must hear of it.
    pub(super) fn record(&mut self, rank: usize, message: ToHub) -> Option<FromHub> {
        match message {
            ToHub::Hello { .. } => None,
            ToHub::Calls { new, value } => {
                self.log(rank, new, value).unwrap_or_else(|fault| Some(FromHub::Failed(fault)))
            }
            ToHub::Overdue { number, call, seconds } => {
                Some(FromHub::Failed(self.timeout(number, &call, seconds)))
            }
            ToHub::Abort(reason) => Some(FromHub::Failed(Fault::Aborted { rank, reason })),
            ToHub::Bye => Some(FromHub::Left {
                rank,
                calls: self.ranks[rank].count,
                last_call: self.ranks[rank].last().unwrap_or_default(),
            }),
        }
    }

    fn log(
        &mut self,
        rank: usize,
        new: Vec<String>,
        mut value: Option<Vec<u8>>,
    ) -> Result<Option<FromHub>, Fault> {
        let last = self.ranks[rank].count + new.len() as u64;
        let mut gathered = None;
        for call in new {
            let history = &mut self.ranks[rank];
            history.count += 1;
            let number = history.count;
            history.recent.push_back((number, call.clone()));
            if history.recent.len() > CALLS_KEPT {
                history.recent.pop_front();
            }
            let first = || Open { call: call.clone(), first_rank: rank, joined: 0, values: vec![] };
            let open = self.open.entry(number).or_insert_with(first);
            if open.call != call {
                let mut sides = [(open.first_rank, open.call.clone()), (rank, call)];
                sides.sort();
                return Err(self.mismatch(number, sides));
            }
            open.joined += 1;
            open.values.extend(value.take_if(|_| number == last).map(|value| (rank, value)));
            if open.joined == self.ranks.len() {
                let mut values = std::mem::take(&mut open.values);
                self.open.remove(&number);
                values.sort_by_key(|(rank, _)| *rank);
                let values: Vec<_> = values.into_iter().map(|(_, value)| value).collect();
                gathered = (!values.is_empty()).then_some(FromHub::Gathered { number, values });
            }
        }
        Ok(gathered)
    }

    fn mismatch(&self, number: u64, [(a, first), (b, second)]: [(usize, String); 2]) -> Fault {
        let mut report = format!(
            "ranks made different collective calls at #{number}: rank {a} called {first}, rank {b} called {second}"
        );
        for (rank, history) in self.ranks.iter().enumerate() {
            if rank < RANKS_SHOWN || rank == a || rank == b {
                let calls = history.recent.iter().filter(|(at, _)| *at <= number);
                let calls: Vec<_> = calls.map(|(at, call)| format!("{call} #{at}")).collect();
                let shown = calls[calls.len().saturating_sub(CALLS_SHOWN)..].join(", ");
                let _ = write!(report, "\n  last calls of rank {rank}: {shown}");
            }
        }
        Fault::Mismatch { report }
    }

    fn timeout(&self, number: u64, call: &str, seconds: f64) -> Fault {
        let behind = |rank: &usize| self.ranks[*rank].count < number;
        let missing: Vec<_> = (0..self.ranks.len()).filter(behind).collect();
        let describe = |rank: &usize| match self.ranks[*rank].last() {
            Some(last) => format!(
                "rank {rank} did not join {call} #{number} within {seconds} s; its last call was {last}"
            ),
            None => format!("rank {rank} did not arrive within {seconds} s"),
        };
        let mut lines: Vec<_> = missing.iter().take(RANKS_SHOWN).map(describe).collect();
        if missing.len() > RANKS_SHOWN {
            lines.push(format!("and {} more ranks", missing.len() - RANKS_SHOWN));
        }
        if missing.is_empty() {
            lines.push(format!(
                "every rank joined {call} #{number}, but it did not finish within {seconds} s: a device or the link between them is stuck"
            ));
        }
        Fault::Timeout { missing, report: lines.join("\n") }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn call(name: &str, value: Option<u8>) -> ToHub {
        ToHub::Calls { new: vec![name.into()], value: value.map(|value| vec![value]) }
    }

    #[test]
    fn values_are_gathered_once_in_rank_order_however_ranks_interleave() {
        let mut rng = ChaCha8Rng::seed_from_u64(3);
        for _ in 0..200 {
            let world = rng.random_range(1..6);
            let (mut ledger, mut made, mut heard) = (Ledger::new(world), vec![0; world], vec![]);
            while made.iter().any(|count| *count < 5) {
                let rank = rng.random_range(0..world);
                if made[rank] < 5 {
                    made[rank] += 1;
                    heard.extend(ledger.record(rank, call("exchange", Some(rank as u8))));
                }
            }
            let values: Vec<_> = (0..world as u8).map(|rank| vec![rank]).collect();
            let expected = (1..=5).map(|number| FromHub::Gathered { number, values: values.clone() });
            assert_eq!(heard, expected.collect::<Vec<_>>());
            assert!(ledger.open.is_empty());
        }
    }

    #[test]
    fn a_timeout_names_the_ranks_that_are_behind() {
        let mut ledger = Ledger::new(3);
        for (rank, name) in [(0, "barrier"), (1, "barrier"), (0, "all_reduce")] {
            ledger.record(rank, call(name, None));
        }
        assert_eq!(
            ledger.timeout(2, "all_reduce", 9.0).to_string(),
            "rank 1 did not join all_reduce #2 within 9 s; its last call was barrier #1\n\
             rank 2 did not arrive within 9 s"
        );
    }
}
