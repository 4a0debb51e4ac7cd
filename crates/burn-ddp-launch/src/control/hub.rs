//! The server on rank 0 that hears from every rank and tells them all the same thing.

use std::io;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::ledger::Ledger;
use super::message::{self, FromHub, Inbox, ToHub};
use crate::gate::Gate;
use crate::{LaunchError, lock};

const LINGER: Duration = Duration::from_secs(1);

enum Connection {
    Awaited,
    Open(TcpStream),
    Closed,
}

struct State {
    ledger: Ledger,
    connections: Vec<Connection>,
    /// The job has failed or rank 0 has left, so there is nothing more to announce.
    ended: bool,
}

pub(super) struct Hub {
    gate: Gate,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub(super) fn open(
        loopback_only: bool,
        secret: &str,
        world_size: usize,
        patience: Duration,
    ) -> Result<Self, LaunchError> {
        let state = Arc::new(Mutex::new(State {
            ledger: Ledger::new(world_size),
            connections: (0..world_size).map(|_| Connection::Awaited).collect(),
            ended: false,
        }));
        let shared = state.clone();
        // An error here is from a connection that never became a rank.
        let serve = move |stream| drop(serve(&stream, &shared, patience));
        Ok(Self { gate: Gate::open(loopback_only, 0, secret, serve)?, state })
    }

    pub(super) fn port(&self) -> u16 {
        self.gate.port()
    }

    /// A way to ask which ranks have yet to arrive.
    pub(super) fn absentees(&self) -> impl Fn() -> Vec<usize> + Send + use<> {
        let state = self.state.clone();
        move || {
            let state = lock(&state);
            (0..state.connections.len())
                .filter(|rank| !state.ended && matches!(state.connections[*rank], Connection::Awaited))
                .collect()
        }
    }
}

impl Drop for Hub {
    /// Ranks hang up once they have read the last word. Exiting sooner could reset it away.
    fn drop(&mut self) {
        let start = Instant::now();
        let connected = || {
            lock(&self.state).connections.iter().any(|connection| matches!(connection, Connection::Open(_)))
        };
        while connected() && start.elapsed() < LINGER {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl State {
    fn refusal(&self, rank: usize, world_size: usize) -> Option<FromHub> {
        let size = self.connections.len();
        let (reason, retry) = match self.connections.get(rank) {
            Some(Connection::Awaited) if !self.ended && world_size == size => return None,
            _ if self.ended => ("the job there has ended".to_owned(), true),
            Some(_) if world_size == size => (format!("the job there has a rank {rank} already"), true),
            _ => (format!("its world size is {size}, and this rank's is {world_size}"), false),
        };
        Some(FromHub::Refused { reason, retry })
    }

    fn announce(&mut self, news: &FromHub, patience: Duration) {
        if self.ended {
            return;
        }
        self.ended = matches!(news, FromHub::Failed(_));
        let frame = message::frame(news);
        let mut stuck = None;
        // Rank 0 hears last, since its exit would end the hub.
        for (rank, connection) in self.connections.iter_mut().enumerate().rev() {
            // A closed connection is for its reader to judge: it may hold a goodbye yet.
            if let Connection::Open(stream) = connection
                && let Err(error) = message::write(stream, &frame)
                && error.kind() == io::ErrorKind::WouldBlock
            {
                *connection = Connection::Closed;
                stuck = Some(message::lost(rank, &error, patience / 2));
            }
        }
        if let Some(fault) = stuck {
            self.announce(&FromHub::Failed(fault), patience);
        }
    }
}

fn serve(stream: &TcpStream, state: &Mutex<State>, patience: Duration) -> io::Result<()> {
    let mut inbox = Inbox::new(stream, patience)?;
    let ToHub::Hello { rank, world_size } = inbox.receive()? else {
        return Ok(());
    };
    {
        let mut state = lock(state);
        if let Some(refusal) = state.refusal(rank, world_size) {
            return message::send(stream, &refusal);
        }
        message::send(stream, &FromHub::Admitted)?;
        state.connections[rank] = Connection::Open(stream.try_clone()?);
    }
    let mut over = false;
    loop {
        let received = inbox.receive();
        let mut state = lock(state);
        match received {
            Ok(message) => {
                if matches!(message, ToHub::Calls { value: None, .. }) {
                    let _ = message::send(stream, &FromHub::Beat);
                }
                over |= matches!(message, ToHub::Bye);
                if let Some(news) = state.ledger.record(rank, message) {
                    state.announce(&news, patience);
                }
            }
            Err(error) => {
                state.connections[rank] = Connection::Closed;
                if !over {
                    state.announce(&FromHub::Failed(message::lost(rank, &error, patience)), patience);
                }
                return Ok(());
            }
        }
        state.ended |= over && rank == 0;
    }
}
