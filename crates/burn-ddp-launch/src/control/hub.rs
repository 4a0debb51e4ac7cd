//! The server on rank 0 that hears from every rank and tells them all the same thing, from one thread.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token, Waker};

use super::ledger::{Ledger, To};
use super::message::{self, BEAT, FromHub, ToHub, Traffic};
use crate::gate::{self, Door, Gate};
use crate::job::Job;
use crate::notices::Notices;
use crate::{Fault, LaunchError, lock};

/// How long the hub waits for ranks to hang up after its last message. Exiting sooner could reset a connection
/// before that message is read.
const LINGER: Duration = Duration::from_secs(1);
const WAKE: Token = Token(usize::MAX);

pub(super) struct Hub {
    gate: Gate,
    ledger: Arc<Mutex<Ledger>>,
    is_closing: Arc<AtomicBool>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<()>>,
}

impl Hub {
    pub(super) fn open(
        job: &Job,
        secret: &str,
        patience: Duration,
        traffic: &Traffic,
    ) -> Result<Self, LaunchError> {
        let refused = |error| LaunchError::system("start the hub", error);
        let poll = Poll::new().map_err(refused)?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKE).map_err(refused)?);
        let (sender, arrivals) = mpsc::channel();
        let bell = waker.clone();
        let gate = Door::bind(job.one_machine, 0)?.open(secret, move |stream| {
            let _ = sender.send(stream);
            let _ = bell.wake();
        });
        let ledger = Arc::new(Mutex::new(Ledger::new(job.world_size)));
        let is_closing = Arc::default();
        let server = Server {
            poll,
            arrivals,
            ledger: ledger.clone(),
            is_closing: Arc::clone(&is_closing),
            connections: HashMap::new(),
            tokens: vec![None; job.world_size],
            next_token: 0,
            patience,
            notices: Notices::of_job(job),
            traffic: traffic.clone(),
        };
        Ok(Self { gate, ledger, is_closing, waker, thread: Some(crate::threads::spawn(|| server.run())) })
    }

    pub(super) fn port(&self) -> u16 {
        self.gate.port()
    }

    /// A way to ask which ranks have yet to arrive.
    pub(super) fn absentees(&self) -> impl Fn() -> Vec<usize> + Send + use<> {
        let ledger = self.ledger.clone();
        move || lock(&ledger).absentees()
    }

    pub(super) fn wait_for_end(&self) {
        while !lock(&self.ledger).has_ended {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.is_closing.store(true, SeqCst);
        let _ = self.waker.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Connection {
    stream: TcpStream,
    /// The peer's rank, once it has been admitted.
    rank: Option<usize>,
    received: Vec<u8>,
    unsent: Vec<u8>,
    silent_beats: u128,
}

impl Connection {
    /// Reads all that has come, and says whether more can.
    fn fill(&mut self, traffic: &Traffic) -> io::Result<()> {
        let before = self.received.len();
        let outcome = self.stream.read_to_end(&mut self.received);
        traffic.add(self.received.len() - before);
        match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            outcome => outcome.and(Err(ErrorKind::UnexpectedEof.into())),
        }
    }

    fn next_message(&mut self) -> io::Result<Option<ToHub>> {
        let Some((head, rest)) = self.received.split_first_chunk() else { return Ok(None) };
        let Some(body) = rest.get(..message::body_length(*head)?) else { return Ok(None) };
        let message = message::decode(body)?;
        let end = head.len() + body.len();
        self.received.drain(..end);
        self.silent_beats = 0;
        Ok(Some(message))
    }

    /// A failed write is ignored. The reader decides what a closed connection means, since it may still have a
    /// goodbye to read.
    fn send(&mut self, frame: &[u8], traffic: &Traffic) {
        traffic.add(frame.len());
        self.unsent.extend_from_slice(frame);
        while !self.unsent.is_empty()
            && let Ok(count @ 1..) = self.stream.write(&self.unsent)
        {
            self.unsent.drain(..count);
        }
    }
}

struct Server {
    poll: Poll,
    /// Connections that have proved the secret.
    arrivals: mpsc::Receiver<std::net::TcpStream>,
    ledger: Arc<Mutex<Ledger>>,
    is_closing: Arc<AtomicBool>,
    connections: HashMap<Token, Connection>,
    /// Each rank's connection.
    tokens: Vec<Option<Token>>,
    next_token: usize,
    patience: Duration,
    notices: Option<Notices>,
    traffic: Traffic,
}

impl Server {
    fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut ticked = Instant::now();
        let mut closing = None;
        loop {
            // Only a signal makes it fail.
            let _ = self.poll.poll(&mut events, Some(BEAT.saturating_sub(ticked.elapsed())));
            while let Ok(stream) = self.arrivals.try_recv() {
                // A rank that is dropped here tries again.
                let _ = self.add(stream);
            }
            for event in &events {
                if let Err(error) = self.serve(event.token()) {
                    self.remove(event.token(), &error);
                }
                self.deliver();
            }
            if ticked.elapsed() >= BEAT {
                ticked = Instant::now();
                self.tick();
                self.deliver();
            }
            if self.is_closing.load(SeqCst)
                && (self.connections.is_empty()
                    || closing.get_or_insert_with(Instant::now).elapsed() > LINGER)
            {
                return;
            }
        }
    }

    fn add(&mut self, stream: std::net::TcpStream) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let mut stream = TcpStream::from_std(stream);
        let token = Token(self.next_token);
        self.next_token += 1;
        self.poll.registry().register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        let received = Vec::new();
        let unsent = Vec::new();
        self.connections.insert(token, Connection { stream, rank: None, received, unsent, silent_beats: 0 });
        Ok(())
    }

    fn serve(&mut self, token: Token) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&token) else { return Ok(()) };
        connection.send(&[], &self.traffic);
        let outcome = connection.fill(&self.traffic);
        let mut ledger = lock(&self.ledger);
        while let Some(message) = connection.next_message()? {
            match (connection.rank, message) {
                (Some(rank), message) => ledger.record(rank, message),
                (None, ToHub::Hello { rank, world_size, port }) => {
                    match ledger.admit(
                        rank,
                        world_size,
                        SocketAddr::new(connection.stream.peer_addr()?.ip(), port),
                    ) {
                        Ok(()) => (connection.rank, self.tokens[rank]) = (Some(rank), Some(token)),
                        Err(refusal) => connection.send(&message::frame(&refusal), &self.traffic),
                    }
                }
                (None, _) => return Err(ErrorKind::InvalidData.into()),
            }
        }
        outcome
    }

    fn remove(&mut self, token: Token, error: &io::Error) {
        if let Some(Connection { rank: Some(rank), .. }) = self.connections.remove(&token) {
            lock(&self.ledger).lose(rank, message::lost(rank, error, self.patience));
        }
    }

    fn tick(&mut self) {
        let mut ledger = lock(&self.ledger);
        ledger.tick();
        // Our launchers have proved the secret for their ranks, so under them a wrong one is a stranger's.
        if ledger.absentees().is_empty() || self.notices.is_some() {
            gate::forget_refusals();
        } else if let Some(reason) = gate::overdue_refusal() {
            ledger.record(0, ToHub::Failed(Fault::Aborted { rank: 0, reason }));
        }
        drop(ledger);
        let mut silent = Vec::new();
        for (token, connection) in &mut self.connections {
            connection.silent_beats += 1;
            silent.extend((connection.silent_beats > message::beats_in(self.patience)).then_some(*token));
        }
        silent.into_iter().for_each(|token| self.remove(token, &ErrorKind::TimedOut.into()));
    }

    fn deliver(&mut self) {
        let news = std::mem::take(&mut lock(&self.ledger).news);
        for (to, news) in news {
            // The launcher must know the cause before any rank can exit.
            if let (FromHub::Failed(fault), Some(notices)) = (&news, &self.notices) {
                notices.record_fault(fault);
            }
            let frame = message::frame(&news);
            let ranks = match to {
                To::Rank(rank) => rank..rank + 1,
                To::All => 0..self.tokens.len(),
            };
            // Rank 0 is told last, since its exit would end the hub.
            for token in self.tokens[ranks].iter().rev().flatten() {
                if let Some(connection) = self.connections.get_mut(token) {
                    connection.send(&frame, &self.traffic);
                }
            }
        }
    }
}
