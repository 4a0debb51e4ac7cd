//! Settles which machines take part in an attempt. Machine 0 calls the roll through its store, and decides.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{FIRST_NODE_WAIT, Launch, STORE_POLL};
use crate::job::Meeting;
use crate::notices::Notices;
use crate::reminder::Reminder;
use crate::signals::StopSignal;
use crate::{LaunchError, gate, say};

const ROLL: &str = "roll";

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Muster {
    /// With the machines in it in ascending order, and those that an earlier attempt had.
    Start { attempt: usize, nodes: Vec<usize>, earlier: BTreeSet<usize> },
    /// With the launcher's exit code.
    End { code: i32 },
}

/// What machine 0 has last said.
#[derive(Serialize, Deserialize)]
enum Word {
    Calling { attempt: usize },
    Settled(Muster),
}

pub(super) struct Roll<'a> {
    launch: &'a Launch,
    signal: &'a StopSignal,
    address: String,
    notices: Notices,
    /// On machine 0, the machines that have been in an attempt.
    earlier: BTreeSet<usize>,
}

impl<'a> Roll<'a> {
    pub(super) fn new(launch: &'a Launch, meeting: &Meeting, signal: &'a StopSignal) -> Self {
        Self {
            launch,
            signal,
            address: meeting.address(),
            notices: Notices::new(meeting, 0),
            earlier: BTreeSet::new(),
        }
    }

    /// Waits for an attempt that this machine is in, numbered `first_new` or later.
    pub(super) fn call(&mut self, first_new: usize) -> Result<Muster, LaunchError> {
        match (self.launch.is_elastic(), self.launch.node_rank) {
            (false, _) => Ok(Muster::Start {
                attempt: first_new,
                nodes: (0..self.launch.nodes).collect(),
                earlier: BTreeSet::new(),
            }),
            (true, 0) => self.lead(first_new),
            (true, _) => self.answer(),
        }
    }

    /// Tells the machines that are waiting for a restart that the job has ended.
    pub(super) fn close(&mut self, code: i32) {
        if self.launch.is_elastic() && self.launch.node_rank == 0 {
            self.notices.write(ROLL, &Word::Settled(Muster::End { code }));
            std::thread::sleep(4 * STORE_POLL);
        }
    }

    fn lead(&mut self, attempt: usize) -> Result<Muster, LaunchError> {
        let Launch { nodes: all, min_nodes, node_wait, .. } = *self.launch;
        self.notices.write(ROLL, &Word::Calling { attempt });
        let line = format!("machine 0 is waiting for the others: it needs {min_nodes} of {all}");
        let _reminder = Reminder::start(move || Some(line.clone()));
        let start = Instant::now();
        loop {
            let is_here = |node: &usize| {
                *node == 0
                    || matches!(self.notices.read(&here(*node)), Ok(Some::<usize>(at)) if at == attempt)
            };
            let (nodes, absent): (Vec<_>, Vec<_>) = (0..all).partition(is_here);
            if let Some(end) = self.stopped() {
                return Ok(end);
            }
            if absent.is_empty() || (nodes.len() >= min_nodes && start.elapsed() >= node_wait) {
                if !absent.is_empty() {
                    say::warn(format!(
                        "going on with {} of {all} machines, without {}",
                        nodes.len(),
                        name(&absent)
                    ));
                }
                let earlier = self.earlier.clone();
                self.earlier.extend(&nodes);
                let muster = Muster::Start { attempt, nodes, earlier };
                self.notices.write(ROLL, &Word::Settled(muster.clone()));
                return Ok(muster);
            }
            if nodes.len() < min_nodes
                && let Some(reason) = gate::overdue_refusal()
            {
                return Err(LaunchError::system("gather enough machines", reason));
            }
            if start.elapsed() > FIRST_NODE_WAIT.max(node_wait) {
                let reason = format!("{} did not come, and --min-nodes is {min_nodes}", name(&absent));
                return Err(LaunchError::system("gather enough machines", reason));
            }
            std::thread::sleep(STORE_POLL);
        }
    }

    fn answer(&mut self) -> Result<Muster, LaunchError> {
        let own = self.launch.node_rank;
        let line = format!("machine {own} is waiting for the job's next restart, which will take it in");
        let _reminder = Reminder::start(move || Some(line.clone()));
        let mut answered = None;
        loop {
            let gone = |error: std::io::Error| LaunchError::Rendezvous {
                address: self.address.clone(),
                reason: error.to_string(),
            };
            match self.notices.read(ROLL).map_err(gone)? {
                Some(Word::Calling { attempt }) => self.notices.write(&here(own), answered.insert(attempt)),
                // Only a job that has lost a machine has shown that it can resume on another number of them.
                Some(Word::Settled(Muster::Start { attempt, nodes, earlier }))
                    if earlier.contains(&own) && !nodes.contains(&own) =>
                {
                    self.notices.record_return(attempt, own);
                }
                // An attempt that this launcher did not answer for has this machine's earlier ranks, if any.
                Some(Word::Settled(Muster::Start { attempt, nodes, .. }))
                    if answered != Some(attempt) || !nodes.contains(&own) => {}
                Some(Word::Settled(muster)) => return Ok(muster),
                None => {}
            }
            if let Some(end) = self.stopped() {
                return Ok(end);
            }
            std::thread::sleep(STORE_POLL);
        }
    }

    fn stopped(&self) -> Option<Muster> {
        self.signal.received().map(|signal| Muster::End { code: 128 + signal })
    }
}

fn here(node: usize) -> String {
    format!("here/{node}")
}

fn name(nodes: &[usize]) -> String {
    let numbers: Vec<_> = nodes.iter().map(usize::to_string).collect();
    format!("machine{} {}", if nodes.len() == 1 { "" } else { "s" }, numbers.join(", "))
}
