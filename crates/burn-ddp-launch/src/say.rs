//! Messages for the user. They go to the program's logger if it has one, and otherwise to stderr.

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use log::{Level, LevelFilter};

static RANK: AtomicUsize = AtomicUsize::new(0);

/// Tells [`warn_for_job`] which rank this process is.
pub fn set_rank(rank: usize) {
    RANK.store(rank, Relaxed);
}

/// A warning that every rank would give, from code that has no group. Only rank 0 gives it.
pub fn warn_for_job(message: impl Display) {
    if RANK.load(Relaxed) == 0 {
        warn(message);
    }
}

/// Something that happened as it should.
pub fn info(message: impl Display) {
    say(Level::Info, message);
}

/// Something that may not be what the user wants.
pub fn warn(message: impl Display) {
    say(Level::Warn, message);
}

/// A failure that has no caller to be returned to.
pub fn error(message: impl Display) {
    say(Level::Error, message);
}

fn say(level: Level, message: impl Display) {
    // The level is `Off` until a logger is installed.
    if log::max_level() != LevelFilter::Off {
        return log::log!(target: "burn_ddp", level, "{message}");
    }
    // Unlike `eprintln!`, this survives a closed pipe.
    let _ = std::io::stderr().write_all(format!("burn-ddp: {message}\n").as_bytes());
}
