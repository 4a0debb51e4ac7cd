//! A connection between two ranks. The lower is called the parent, as it is in any tree.

use std::io::{self, BufReader, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::message::{self, Traffic};
use super::tree::CallId;
use crate::lock;

/// What a frame starts with. The rest of it is a value.
#[derive(Serialize, Deserialize)]
pub(super) enum Head {
    /// A child's first frame, with its rank.
    Hello(usize),
    /// A subtree's values, and the hash of its calls.
    Up(CallId, u64),
    Down(CallId),
    /// A value for the peer alone.
    Across(CallId),
}

/// It has no timeouts. The hub notices a lost rank, and links are closed then.
pub(super) struct Link {
    stream: TcpStream,
    turn: Mutex<()>,
    traffic: Traffic,
}

impl Link {
    pub(super) fn new(stream: TcpStream, traffic: &Traffic) -> io::Result<Self> {
        stream.set_read_timeout(None)?;
        Ok(Self { stream, turn: Mutex::new(()), traffic: traffic.clone() })
    }

    /// If the write fails, the peer has left or is lost, and the hub says which.
    pub(super) fn send(&self, head: &Head, value: &[u8]) {
        let frame = message::frame_with(head, value);
        let _turn = lock(&self.turn);
        let _ = message::write(&self.stream, &frame, &self.traffic);
    }

    /// The frames that come, until it is closed.
    pub(super) fn frames(&self) -> impl Iterator<Item = (Head, Vec<u8>)> {
        let mut reader = BufReader::new(&self.stream);
        let mut next = move || -> io::Result<_> {
            let mut body = message::read_body(&mut reader, &self.traffic)?;
            let (head, value) = postcard::take_from_bytes(&body).map_err(|_| ErrorKind::InvalidData)?;
            body.drain(..body.len() - value.len());
            Ok((head, body))
        };
        std::iter::from_fn(move || next().ok())
    }

    pub(super) fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
