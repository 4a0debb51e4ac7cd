//! Our store, served by the launcher or else by rank 0.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use super::wire::{self, READY, Request};
use crate::gate::{Door, Gate};
use crate::{LaunchError, lock};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
const MAX_KEYS: usize = 4096;

/// Serves until dropped.
pub struct StoreServer(Gate);

impl StoreServer {
    /// Listens on `port`, or on a free one if it is 0, for holders of `secret`.
    pub fn open(loopback_only: bool, port: u16, secret: &str) -> Result<Self, LaunchError> {
        let keys = Mutex::new(HashMap::new());
        // A connection that breaks the protocol is dropped, and concerns nobody else.
        Ok(Self(Door::bind(loopback_only, port)?.open(secret, move |stream| drop(serve(stream, &keys)))))
    }

    /// The port it listens on.
    pub fn port(&self) -> u16 {
        self.0.port()
    }
}

fn serve(mut stream: TcpStream, keys: &Mutex<HashMap<Vec<u8>, Vec<u8>>>) -> io::Result<()> {
    stream.set_read_timeout(Some(IDLE_LIMIT))?;
    stream.set_write_timeout(Some(IDLE_LIMIT))?;
    loop {
        let request = Request::decode(&mut stream)?;
        let mut keys = lock(keys);
        let reply = match request {
            Request::Validate => continue,
            Request::Set(key, _) if keys.len() >= MAX_KEYS && !keys.contains_key(&key) => {
                return Err(ErrorKind::QuotaExceeded.into());
            }
            Request::Set(key, value) => {
                keys.insert(key, value);
                continue;
            }
            Request::Get(key) => wire::string(keys.get(&key).ok_or(ErrorKind::NotFound)?),
            Request::Check(key) => vec![READY + u8::from(!keys.contains_key(&key))],
        };
        drop(keys);
        stream.write_all(&reply)?;
    }
}
