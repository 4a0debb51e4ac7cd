//! Messages for the user. They go to the program's logger if it has one, and otherwise to stderr.

use std::fmt::Display;
use std::io::Write;

use log::{Level, LevelFilter};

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
