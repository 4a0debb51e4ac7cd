//! TensorBoard's event files: TFRecord frames around protobuf messages, of which only scalars' fields are here.
//!
//! Each start writes one file with the whole history, and empties the one before. No reader can then find a step twice.
//!
//! Appending would need a marker to purge by, which not every reader honours. Deleting the old file would stall a
//! TensorBoard that is running.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use prost::Message;

use super::lines::Line;
use super::log_file::LogFile;
use crate::run::metrics::now;

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".burn-ddp";

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// The status that has a running TensorBoard forget what it has read from that step on.
const START: i32 = 1;

pub(super) struct Events {
    path: PathBuf,
    file: LogFile,
}

impl Events {
    pub(super) fn start(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // Readers take files in the order of their names.
        let path = folder.join(format!("{PREFIX}{:.3}{SUFFIX}", now()));
        let mut events = Self { file: LogFile::new(File::create(&path)?)?, path };
        let event = || Event { wall_time: now(), ..Event::default() };
        events.write(&Event { file_version: Some("brain.Event:2".into()), ..event() });
        events.write(&Event { session_log: Some(SessionLog { status: START }), ..event() });
        Ok(events)
    }

    pub(super) fn add(&mut self, line: &Line) {
        let scalar =
            |(name, value): (&str, f64)| Scalar { tag: name.into(), simple_value: Some(value as f32) };
        let summary = Some(Summary { values: line.numbers().map(scalar).collect() });
        let wall_time = if line.time > 0.0 { line.time } else { now() };
        self.write(&Event { wall_time, step: line.step as i64, summary, ..Event::default() });
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    /// Empties the other files that a run wrote here. A running TensorBoard would never get past one that is gone.
    pub(super) fn supersede_earlier(&mut self) -> io::Result<()> {
        self.flush()?;
        for entry in fs::read_dir(self.path.parent().expect("it was joined to a folder"))? {
            let entry = entry?;
            let is_ours = entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX));
            if is_ours && entry.path() != self.path {
                File::create(entry.path())?;
            }
        }
        Ok(())
    }

    fn write(&mut self, event: &Event) {
        let message = event.encode_to_vec();
        for part in [&(message.len() as u64).to_le_bytes()[..], &message] {
            let masked_crc = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
            self.file.add(part);
            self.file.add(&masked_crc.to_le_bytes());
        }
    }
}
