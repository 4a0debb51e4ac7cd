//! What ranks and the hub say to each other, and its framing.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::log::{Log, Mark};
use crate::Fault;

/// How often a rank reports in.
pub(super) const BEAT: Duration = Duration::from_millis(250);
const MAX_FRAME: usize = 256 << 20;

/// A number that is the same on all ranks of a group, and differs from every other group's.
pub(super) type GroupId = u64;
pub(super) const WHOLE_JOB: GroupId = 0;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToHub {
    /// `port` is where the rank listens for its children.
    Hello {
        rank: usize,
        world_size: usize,
        port: u16,
    },
    /// How far the rank is in each of its groups.
    Beat(Vec<(GroupId, Mark)>),
    WhereIs(usize),
    Complaint(GroupId, Complaint),
    /// The answer to `ShowLog`, which is `None` outside that group.
    Log(Option<Log>),
    Failed(Fault),
    Left(GroupId, Departure),
    /// From rank 0 this ends the hub, unless it is to stay for the others.
    Bye {
        hub_stays: bool,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum FromHub {
    Admitted,
    /// `retry` is set if the refusing hub may belong to an earlier attempt.
    Refused {
        reason: String,
        retry: bool,
    },
    /// How far the last rank is, in each of this one's groups.
    Beat(Vec<(GroupId, Mark)>),
    /// No `ip` means the hub's machine.
    IsAt {
        rank: usize,
        ip: Option<IpAddr>,
        port: u16,
    },
    ShowLog(GroupId),
    Left(GroupId, Departure),
    Failed(Fault),
    Bye,
    /// A refusal, because another process is that rank. It has sent this many heartbeats.
    Occupied {
        beats: u64,
    },
}

/// What makes the hub ask for the ranks' logs.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Complaint {
    /// With a report for the case that the logs no longer show the difference.
    Mismatch(String),
    Overdue {
        number: u64,
        call: String,
        seconds: f64,
    },
}

/// A rank has left a group. Departures are ordered by how many calls the rank had made.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Departure {
    pub(super) calls: u64,
    pub(super) rank: usize,
    pub(super) last_call: String,
}

/// The bytes that a process has sent and received on the control plane.
#[derive(Clone, Default)]
pub(super) struct Traffic(Arc<AtomicU64>);

impl Traffic {
    pub(super) fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn total(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    frame_with(message, &[])
}

pub(super) fn frame_with(message: &impl Serialize, tail: &[u8]) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("messages are plain data");
    bytes.extend_from_slice(tail);
    let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

/// The length of a frame's body, from its first bytes.
pub(super) fn body_length(head: [u8; 4]) -> io::Result<usize> {
    let length = u32::from_le_bytes(head) as usize;
    if length > MAX_FRAME { Err(ErrorKind::InvalidData.into()) } else { Ok(length) }
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|_| ErrorKind::InvalidData.into())
}

pub(super) fn read_body(from: &mut impl Read, traffic: &Traffic) -> io::Result<Vec<u8>> {
    let mut head = [0; 4];
    from.read_exact(&mut head)?;
    let mut body = vec![0; body_length(head)?];
    from.read_exact(&mut body)?;
    traffic.add(head.len() + body.len());
    Ok(body)
}

/// It gives up at the second timeout in a row, since one may have passed while the job was suspended.
pub(super) fn write(mut stream: &TcpStream, mut frame: &[u8], traffic: &Traffic) -> io::Result<()> {
    traffic.add(frame.len());
    let mut has_timed_out = false;
    while !frame.is_empty() {
        match stream.write(frame) {
            Ok(count) => (frame, has_timed_out) = (&frame[count..], false),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock && !has_timed_out => has_timed_out = true,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The reading end of the connection to the hub, which gives up after a stretch of silence.
pub(super) struct Inbox {
    stream: TcpStream,
    patience: Duration,
}

impl Inbox {
    pub(super) fn new(stream: &TcpStream, patience: Duration) -> io::Result<Self> {
        stream.set_read_timeout(Some(BEAT))?;
        stream.set_write_timeout(Some(patience / 4))?;
        Ok(Self { stream: stream.try_clone()?, patience })
    }

    pub(super) fn receive(&mut self, traffic: &Traffic) -> io::Result<FromHub> {
        decode(&read_body(self, traffic)?)
    }
}

/// How many heartbeat intervals fit in `patience`. Counting these instead of reading the clock keeps a job alive
/// that was suspended as a whole.
pub(super) fn beats_in(patience: Duration) -> u128 {
    patience.as_millis().div_ceil(BEAT.as_millis())
}

impl Read for Inbox {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        for _ in 0..beats_in(self.patience) {
            match self.stream.read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

/// The fault for losing the connection to `rank`.
pub(super) fn lost(rank: usize, error: &io::Error, patience: Duration) -> Fault {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => {
            Fault::Silent { rank, seconds: patience.as_secs_f64() }
        }
        _ => Fault::Died { rank },
    }
}
