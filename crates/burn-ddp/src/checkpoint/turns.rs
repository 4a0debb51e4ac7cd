//! Decides which survivor writes a segment, with only the folder to talk through.
//!
//! Those that hold the segment queue up, and each shows that it lives by changing a file. The first that lives writes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use burn_ddp_launch::internal::spawn;

/// The longest queue. Each rank in it keeps a copy of its state in host memory.
const TURNS: usize = 4;
const BEAT: Duration = Duration::from_millis(200);

/// A place in the queue for one segment of one step.
pub(crate) struct Turn {
    pub(crate) segment: usize,
    pub(super) number: usize,
    /// Dropping it ends the heartbeat.
    _beating: Sender<()>,
}

pub(super) struct Queues {
    folder: PathBuf,
    step: u64,
    /// How long a file may stay as it is.
    patience: Duration,
    /// What each file last held, and since when.
    seen: HashMap<PathBuf, (Vec<u8>, Instant)>,
}

impl Queues {
    pub(super) fn new(folder: &Path, step: u64, patience: Duration) -> Self {
        Self { folder: folder.into(), step, patience, seen: HashMap::new() }
    }

    /// `None` if the queue is full.
    pub(super) fn join(&self, segment: usize) -> io::Result<Option<Turn>> {
        for number in 0..TURNS {
            let file = self.file(segment, number);
            match File::create_new(&file) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                created => drop(created?),
            }
            let (_beating, end) = channel();
            spawn(move || {
                let beats = (0u64..).take_while(|_| end.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout));
                // The next beat may get through.
                beats.for_each(|beat| _ = fs::write(&file, beat.to_string()));
            });
            return Ok(Some(Turn { segment, number, _beating }));
        }
        Ok(None)
    }

    /// The first turn for `segment` whose holder lives.
    pub(super) fn first_alive(&mut self, segment: usize) -> Option<usize> {
        // All are looked at, so that two that die together cost one wait.
        let alive: Vec<_> = (0..TURNS).map(|number| self.is_alive(self.file(segment, number))).collect();
        alive.iter().position(|is_alive| *is_alive)
    }

    fn is_alive(&mut self, file: PathBuf) -> bool {
        let Ok(beat) = fs::read(&file) else { return false };
        let (last, since) = self.seen.entry(file).or_insert_with(|| (beat.clone(), Instant::now()));
        if *last != beat {
            *last = beat;
            *since = Instant::now();
        }
        since.elapsed() < self.patience
    }

    fn file(&self, segment: usize, number: usize) -> PathBuf {
        self.folder.join(format!("writer-{}-{segment}-{number}", self.step))
    }
}
