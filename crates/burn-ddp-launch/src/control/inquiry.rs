//! Finds the fault behind a complaint, from the ranks' logs.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::log::Log;
use super::message::Complaint;
use crate::Fault;

const CALLS_SHOWN: usize = 4;
const RANKS_SHOWN: usize = 8;

/// What is known of one rank.
#[derive(Clone, PartialEq)]
pub(super) enum Witness {
    NotArrived,
    Asked,
    /// It is not in the group, or no longer.
    Outside,
    Answered(Log),
}

pub(super) struct Inquiry {
    pub(super) complaint: Complaint,
    pub(super) ranks: Vec<Witness>,
}

impl Inquiry {
    pub(super) fn conclude(&self) -> Fault {
        self.mismatch().unwrap_or_else(|| match &self.complaint {
            Complaint::Mismatch(report) => Fault::Mismatch { report: report.clone() },
            Complaint::Overdue { number, call, seconds } => self.timeout(*number, call, *seconds),
        })
    }

    fn logs(&self) -> impl Iterator<Item = (usize, &Log)> {
        self.ranks.iter().enumerate().filter_map(|(rank, witness)| match witness {
            Witness::Answered(log) => Some((rank, log)),
            _ => None,
        })
    }

    fn mismatch(&self) -> Option<Fault> {
        let mut first_seen = BTreeMap::new();
        let calls =
            self.logs().flat_map(|(rank, log)| log.recent().map(move |(at, call)| (at, (rank, call))));
        let compared = calls.map(|(at, theirs)| (at, *first_seen.entry(at).or_insert(theirs), theirs));
        let (number, (a, first), (b, second)) = compared.filter(|(_, a, b)| a.1 != b.1).min()?;
        let mut report = format!(
            "ranks made different collective calls at #{number}: rank {a} called {first}, rank {b} called {second}"
        );
        for (position, (rank, log)) in self.logs().enumerate() {
            if position < RANKS_SHOWN || rank == a || rank == b {
                let calls = log.recent().filter(|(at, _)| *at <= number);
                let calls: Vec<_> = calls.map(|(at, call)| format!("{call} #{at}")).collect();
                let shown = calls[calls.len().saturating_sub(CALLS_SHOWN)..].join(", ");
                let _ = write!(report, "\n  last calls of rank {rank}: {shown}");
            }
        }
        Some(Fault::Mismatch { report })
    }

    fn timeout(&self, number: u64, call: &str, seconds: f64) -> Fault {
        let describe = |(rank, witness): (usize, &Witness)| {
            let late = format!("rank {rank} did not join {call} #{number} within {seconds} s");
            let line = match witness {
                Witness::NotArrived => format!("rank {rank} did not arrive within {seconds} s"),
                Witness::Asked => format!("{late}, and does not answer: it is frozen or cut off"),
                Witness::Answered(log) if log.mark().calls < number => match log.last() {
                    Some(last) => format!("{late}; its last call was {last}"),
                    None => late,
                },
                Witness::Answered(_) | Witness::Outside => return None,
            };
            Some((rank, line))
        };
        let (missing, mut lines): (Vec<_>, Vec<_>) =
            self.ranks.iter().enumerate().filter_map(describe).unzip();
        if missing.len() > RANKS_SHOWN {
            lines.truncate(RANKS_SHOWN);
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
    use super::*;

    fn made(calls: &[&str]) -> Witness {
        let mut log = Log::default();
        for call in calls {
            log.push(call.to_string());
        }
        Witness::Answered(log)
    }

    fn overdue(ranks: Vec<Witness>) -> String {
        let complaint = Complaint::Overdue { number: 2, call: "all_reduce".into(), seconds: 9.0 };
        Inquiry { complaint, ranks }.conclude().to_string()
    }

    #[test]
    fn a_timeout_names_the_ranks_that_are_behind() {
        let ahead = made(&["barrier", "all_reduce"]);
        let behind = made(&["barrier"]);
        assert_eq!(
            overdue(vec![ahead, behind, Witness::NotArrived, Witness::Outside, Witness::Asked]),
            "rank 1 did not join all_reduce #2 within 9 s; its last call was barrier #1\n\
             rank 2 did not arrive within 9 s\n\
             rank 4 did not join all_reduce #2 within 9 s, and does not answer: it is frozen or cut off"
        );
    }

    #[test]
    fn the_earliest_difference_is_reported_whatever_the_complaint() {
        let report = overdue(vec![made(&["a", "b", "c"]), made(&["a", "b", "x"]), made(&["a", "y"])]);
        assert!(report.contains("at #2: rank 0 called b, rank 2 called y"), "{report}");
    }
}
