//! What ranks and the hub say to each other, and its framing.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Fault;

/// How often a rank reports in.
pub(super) const BEAT: Duration = Duration::from_millis(250);
const MAX_FRAME: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToHub {
    Hello {
        rank: usize,
        world_size: usize,
    },
    /// The calls made since the last message, and perhaps this rank's value for the last of them.
    Calls {
        new: Vec<String>,
        value: Option<Vec<u8>>,
    },
    Overdue {
        number: u64,
        call: String,
        seconds: f64,
    },
    Abort(String),
    Bye,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum FromHub {
    Admitted,
    /// `retry` is set if the refusing hub may belong to an earlier attempt.
    Refused {
        reason: String,
        retry: bool,
    },
    Beat,
    Gathered {
        number: u64,
        values: Vec<Vec<u8>>,
    },
    Left {
        rank: usize,
        calls: u64,
        last_call: String,
    },
    Failed(Fault),
}

pub(super) fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).expect("messages are plain data");
    let length = u32::try_from(bytes.len() - 4).unwrap_or(u32::MAX);
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    bytes
}

pub(super) fn send(stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    write(stream, &frame(message))
}

/// It gives up at the second timeout in a row, since one may have passed while the job was suspended.
pub(super) fn write(mut stream: &TcpStream, mut frame: &[u8]) -> io::Result<()> {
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

/// The reading end of a connection, which gives up after a stretch of silence.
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

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut length = [0; 4];
        self.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        self.read_exact(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|_| ErrorKind::InvalidData.into())
    }
}

impl Read for Inbox {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // Counting short waits, not the clock, keeps a job that was suspended as a whole alive.
        for _ in 0..self.patience.as_millis().div_ceil(BEAT.as_millis()) {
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
