//! Our store, served by the launcher or else by rank 0.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::wire::{self, READY, Request};
use crate::gate::{Door, Gate};
use crate::{LaunchError, lock};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
const MAX_KEYS: usize = 4096;

/// A store's contents, for the process that serves it.
#[derive(Clone, Default)]
pub(crate) struct Keys(Arc<Mutex<HashMap<Vec<u8>, Vec<u8>>>>);

impl Keys {
    pub(crate) fn get(&self, key: impl AsRef<[u8]>) -> Option<Vec<u8>> {
        lock(&self.0).get(key.as_ref()).cloned()
    }

    /// Returns false if the store is full.
    pub(crate) fn set(&self, key: impl Into<Vec<u8>>, value: Vec<u8>) -> bool {
        let (mut keys, key) = (lock(&self.0), key.into());
        let has_room = keys.len() < MAX_KEYS || keys.contains_key(&key);
        if has_room {
            keys.insert(key, value);
        }
        has_room
    }
}

/// Serves until dropped.
pub struct StoreServer(Gate);

impl StoreServer {
    /// Listens on `port`, or on a free one if it is 0, for holders of `secret`.
    pub fn open(loopback_only: bool, port: u16, secret: &str) -> Result<Self, LaunchError> {
        Ok(Self::of_keys(Door::bind(loopback_only, port)?, secret, Keys::default()))
    }

    /// A store whose answer to any launcher is empty.
    pub(crate) fn of_keys(door: Door, secret: &str, keys: Keys) -> Self {
        Self::answering(door, secret, keys, |_| Vec::new())
    }

    /// A store that also has an `answer` to launchers' reports.
    pub(crate) fn answering(
        door: Door,
        secret: &str,
        keys: Keys,
        answer: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        // A connection that breaks the protocol is dropped, and concerns nobody else.
        Self(door.open(secret, move |stream| drop(serve(stream, &keys, &answer))))
    }

    /// The port it listens on.
    pub fn port(&self) -> u16 {
        self.0.port()
    }
}

fn serve(mut stream: TcpStream, keys: &Keys, answer: impl Fn(&[u8]) -> Vec<u8>) -> io::Result<()> {
    stream.set_read_timeout(Some(IDLE_LIMIT))?;
    stream.set_write_timeout(Some(IDLE_LIMIT))?;
    loop {
        let reply = match Request::decode(&mut stream)? {
            Request::Validate => continue,
            Request::Set(key, value) => {
                keys.set(key, value).then_some(()).ok_or(ErrorKind::QuotaExceeded)?;
                continue;
            }
            Request::Get(key) => wire::string(&keys.get(key).ok_or(ErrorKind::NotFound)?),
            Request::Check(key) => vec![READY + u8::from(keys.get(key).is_none())],
            Request::Report(report) => wire::string(&answer(&report)),
        };
        stream.write_all(&reply)?;
    }
}
