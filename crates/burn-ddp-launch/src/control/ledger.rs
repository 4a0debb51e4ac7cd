//! The hub's decisions, as pure functions of what the ranks have reported.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::inquiry::{Inquiry, Witness};
use super::log::Mark;
use super::message::{Departure, FromHub, GroupId, ToHub};
use crate::Fault;

/// How long ranks get to show their logs.
const INQUIRY_BEATS: u32 = 6;

#[derive(Clone)]
enum Seat {
    /// The rank has not arrived. These are the ranks that are waiting for its address.
    Awaited(Vec<usize>),
    Taken(SocketAddr, Vec<(GroupId, Mark)>),
    Left,
}

/// The recipients of a message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum To {
    Rank(usize),
    All,
}

pub(super) struct Ledger {
    seats: Vec<Seat>,
    /// How many heartbeats each rank has sent.
    beats: Vec<u64>,
    /// Any difference in calls shows here in the end, since a rank that is before it can go on.
    last_marks: HashMap<GroupId, Mark>,
    first_departures: HashMap<GroupId, u64>,
    /// The inquiry that is under way, and how many more heartbeats it may take.
    inquiry: Option<(Inquiry, u32)>,
    /// The job has failed or rank 0 has left, so there is nothing more to announce.
    pub(super) has_ended: bool,
    pub(super) news: Vec<(To, FromHub)>,
}

impl Ledger {
    pub(super) fn new(world_size: usize) -> Self {
        Self {
            seats: vec![Seat::Awaited(Vec::new()); world_size],
            beats: vec![0; world_size],
            last_marks: HashMap::new(),
            first_departures: HashMap::new(),
            inquiry: None,
            has_ended: false,
            news: Vec::new(),
        }
    }

    pub(super) fn absentees(&self) -> Vec<usize> {
        let is_awaited = |rank: &usize| !self.has_ended && matches!(self.seats[*rank], Seat::Awaited(_));
        (0..self.seats.len()).filter(is_awaited).collect()
    }

    /// Admits a rank that listens at `address`, or returns the refusal to send it.
    pub(super) fn admit(
        &mut self,
        rank: usize,
        world_size: usize,
        address: SocketAddr,
    ) -> Result<(), FromHub> {
        let size = self.seats.len();
        let (reason, retry) = match self.seats.get(rank) {
            Some(Seat::Awaited(askers)) if !self.has_ended && world_size == size => {
                self.news.push((To::Rank(rank), FromHub::Admitted));
                self.news.extend(askers.iter().map(|asker| (To::Rank(*asker), is_at(rank, address))));
                self.seats[rank] = Seat::Taken(address, Vec::new());
                return Ok(());
            }
            _ if self.has_ended => ("the job there has ended".to_owned(), true),
            Some(_) if world_size == size => return Err(FromHub::Occupied { beats: self.beats[rank] }),
            _ => (format!("its world size is {size}, and this rank's is {world_size}"), false),
        };
        Err(FromHub::Refused { reason, retry })
    }

    pub(super) fn record(&mut self, rank: usize, message: ToHub) {
        match message {
            ToHub::Hello { .. } => {}
            ToHub::Beat(marks) => self.beat(rank, marks),
            ToHub::WhereIs(peer) => match self.seats.get_mut(peer) {
                Some(Seat::Awaited(askers)) => askers.push(rank),
                Some(Seat::Taken(address, _)) => self.news.push((To::Rank(rank), is_at(peer, *address))),
                _ => {}
            },
            ToHub::Complaint(group, complaint) if self.inquiry.is_none() => {
                let witness = |seat: &Seat| match seat {
                    Seat::Awaited(_) => Witness::NotArrived,
                    Seat::Taken(..) => Witness::Asked,
                    Seat::Left => Witness::Outside,
                };
                let ranks = self.seats.iter().map(witness).collect();
                self.inquiry = Some((Inquiry { complaint, ranks }, INQUIRY_BEATS));
                self.announce(FromHub::ShowLog(group));
            }
            ToHub::Complaint(..) => {}
            ToHub::Log(log) => self.hear(rank, log.map_or(Witness::Outside, Witness::Answered)),
            ToHub::Failed(fault) => self.announce(FromHub::Failed(fault)),
            ToHub::Left(group, departure) => self.depart(group, departure),
            ToHub::Bye { hub_stays } => {
                self.seats[rank] = Seat::Left;
                self.news.push((To::Rank(rank), FromHub::Bye));
                self.hear(rank, Witness::Outside);
                if (rank == 0 && !hub_stays) || !self.seats.iter().any(|seat| matches!(seat, Seat::Taken(..)))
                {
                    self.announce(FromHub::Bye);
                }
            }
        }
    }

    /// The connection to `rank` is gone, which is `fault` unless it has said goodbye.
    pub(super) fn lose(&mut self, rank: usize, fault: Fault) {
        if matches!(self.seats[rank], Seat::Taken(..)) {
            self.announce(FromHub::Failed(fault));
        }
    }

    /// Called once in each heartbeat interval.
    pub(super) fn tick(&mut self) {
        self.last_marks.clear();
        for seat in &self.seats {
            let Seat::Taken(_, marks) = seat else { continue };
            for (group, mark) in marks {
                let last = self.last_marks.entry(*group).or_insert(*mark);
                if mark.calls < last.calls {
                    *last = *mark;
                }
            }
        }
        if let Some((_, beats)) = &mut self.inquiry {
            *beats = beats.saturating_sub(1);
            self.conclude_if_due();
        }
    }

    fn beat(&mut self, rank: usize, new: Vec<(GroupId, Mark)>) {
        self.beats[rank] += 1;
        let last = new.iter().filter_map(|(group, _)| Some((*group, *self.last_marks.get(group)?)));
        self.news.push((To::Rank(rank), FromHub::Beat(last.collect())));
        if let Seat::Taken(_, marks) = &mut self.seats[rank] {
            *marks = new;
        }
    }

    /// Records that a rank has left a group. Only the rank that made the fewest calls matters, since the others
    /// cannot get past that call.
    fn depart(&mut self, group: GroupId, departure: Departure) {
        if self.first_departures.get(&group).is_none_or(|calls| departure.calls < *calls) {
            self.first_departures.insert(group, departure.calls);
            self.announce(FromHub::Left(group, departure));
        }
    }

    fn hear(&mut self, rank: usize, witness: Witness) {
        if let Some((inquiry, _)) = &mut self.inquiry
            && inquiry.ranks[rank] == Witness::Asked
        {
            inquiry.ranks[rank] = witness;
            self.conclude_if_due();
        }
    }

    fn conclude_if_due(&mut self) {
        let is_due =
            |(inquiry, beats): &mut (Inquiry, u32)| *beats == 0 || !inquiry.ranks.contains(&Witness::Asked);
        if let Some((inquiry, _)) = self.inquiry.take_if(is_due) {
            self.announce(FromHub::Failed(inquiry.conclude()));
        }
    }

    fn announce(&mut self, news: FromHub) {
        if !self.has_ended {
            self.has_ended = matches!(news, FromHub::Failed(_) | FromHub::Bye);
            self.news.push((To::All, news));
        }
    }
}

fn is_at(rank: usize, address: SocketAddr) -> FromHub {
    let ip = Some(address.ip().to_canonical()).filter(|ip| !ip.is_loopback());
    FromHub::IsAt { rank, ip, port: address.port() }
}
