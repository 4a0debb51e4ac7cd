//! `metrics.jsonl`, which has a line for each step.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::log_file::LogFile;

/// Any line that has a step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Line {
    pub(super) step: u64,
    #[serde(default)]
    pub(super) time: f64,
    #[serde(flatten)]
    values: Map<String, Value>,
}

impl Line {
    pub(super) fn numbers(&self) -> impl Iterator<Item = (&str, f64)> {
        self.values.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
    }
}

pub(super) struct Lines {
    file: LogFile,
    /// The file's last line, if that is a step's.
    last: Option<Line>,
    /// Its length, with its line feed.
    last_bytes: usize,
}

impl Lines {
    /// Drops the steps after `done`, and a last line that a kill cut short. `replay` sees those that stay.
    pub(super) fn reopen(path: &Path, done: u64, mut replay: impl FnMut(&Line)) -> io::Result<Self> {
        crate::whole_file::write_with(path, |draft| {
            let mut kept = BufWriter::new(File::create(draft)?);
            let mut last = None;
            let mut last_bytes = 0;
            if done > 0 && path.exists() {
                let mut earlier = BufReader::new(File::open(path)?);
                let mut bytes = Vec::new();
                while earlier.read_until(b'\n', &mut bytes)? > 0 {
                    let line = burn_ddp_common::text::decode(&bytes).ok();
                    let line = line.and_then(|text| serde_json::from_str::<Line>(text).ok());
                    let bare = bytes.trim_ascii();
                    let stays = match &line {
                        Some(line) => line.step <= done,
                        None => bytes.ends_with(b"\n") && !bare.is_empty(),
                    };
                    if stays {
                        let bare = burn_ddp_common::text::decode(bare).map_or(bare, str::as_bytes);
                        kept.write_all(bare)?;
                        kept.write_all(b"\n")?;
                        line.iter().for_each(&mut replay);
                        last = line;
                        last_bytes = bare.len() + 1;
                    }
                    bytes.clear();
                }
            }
            Ok(Self { file: LogFile::new(kept.into_inner()?)?, last, last_bytes })
        })
    }

    pub(super) fn last_step(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.step)
    }

    /// `line` is a step's metrics, or a `Line`.
    pub(super) fn add(&mut self, line: &impl Serialize) -> Line {
        let text = serde_json::to_string(line).expect("plain data") + "\n";
        self.file.add(text.as_bytes());
        self.last_bytes = text.len();
        self.last.insert(serde_json::from_str(&text).expect("it has a step")).clone()
    }

    /// Gives the last line these `values`, if it is of `step`, and returns those that are new to it.
    pub(super) fn amend(&mut self, step: u64, values: BTreeMap<String, f64>) -> Option<Line> {
        // A score from before the first step gets a line of its own.
        if step == 0 && self.last.is_none() && !values.is_empty() {
            self.add(&Line { step, time: crate::run::metrics::now(), values: Map::new() });
        }
        let mut last = self.last.clone().filter(|last| last.step == step)?;
        let new = values.into_iter().filter(|(name, value)| last.values.get(name) != Some(&(*value).into()));
        let values: Map<_, _> = new.map(|(name, value)| (name, value.into())).collect();
        if values.is_empty() {
            return None;
        }
        let time = last.time;
        last.values.extend(values.clone());
        self.file.take_back(self.last_bytes);
        self.add(&last);
        Some(Line { values, step, time })
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
