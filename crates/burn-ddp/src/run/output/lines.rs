//! `metrics.jsonl`, which has a line for each step.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::StepMetrics;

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
    file: File,
    /// The file's last line, if that is a step's.
    last: Option<Line>,
    /// Its length, with its line feed.
    last_bytes: u64,
}

impl Lines {
    /// Drops the steps after `done`, and a last line that a kill cut short. `replay` sees those that stay.
    pub(super) fn reopen(
        path: &Path,
        done: u64,
        mut replay: impl FnMut(&Line) -> io::Result<()>,
    ) -> io::Result<Self> {
        crate::whole_file::write_with(path, |draft| {
            let mut kept = BufWriter::new(File::create(draft)?);
            let mut last = None;
            let mut last_bytes = 0;
            if done > 0 && path.exists() {
                let mut earlier = BufReader::new(File::open(path)?);
                let mut bytes = Vec::new();
                while earlier.read_until(b'\n', &mut bytes)? > 0 {
                    let line = burn_ddp_os::text::decode(&bytes).ok();
                    let line = line.and_then(|text| serde_json::from_str::<Line>(text).ok());
                    let bare = bytes.trim_ascii();
                    let stays = match &line {
                        Some(line) => line.step <= done,
                        None => bytes.ends_with(b"\n") && !bare.is_empty(),
                    };
                    if stays {
                        let bare = burn_ddp_os::text::decode(bare).map_or(bare, str::as_bytes);
                        kept.write_all(bare)?;
                        kept.write_all(b"\n")?;
                        line.iter().try_for_each(&mut replay)?;
                        last = line;
                        last_bytes = bare.len() as u64 + 1;
                    }
                    bytes.clear();
                }
            }
            Ok(Self { file: kept.into_inner()?, last, last_bytes })
        })
    }

    pub(super) fn add(&mut self, metrics: &StepMetrics) -> io::Result<Line> {
        let text = serde_json::to_string(metrics)? + "\n";
        self.file.write_all(text.as_bytes())?;
        self.last_bytes = text.len() as u64;
        Ok(self.last.insert(serde_json::from_str(&text)?).clone())
    }

    pub(super) fn last_has(&self, name: &str) -> bool {
        self.last.as_ref().is_some_and(|last| last.values.contains_key(name))
    }

    /// Gives the last line these `values`, if it is of `step`, and returns those that are new to it.
    pub(super) fn amend(&mut self, step: u64, values: BTreeMap<String, f64>) -> io::Result<Option<Line>> {
        let Some(last) = self.last.as_mut().filter(|last| last.step == step) else { return Ok(None) };
        let new = values.into_iter().filter(|(name, value)| last.values.get(name) != Some(&(*value).into()));
        let values: Map<_, _> = new.map(|(name, value)| (name, value.into())).collect();
        if values.is_empty() {
            return Ok(None);
        }
        last.values.extend(values.clone());
        let text = serde_json::to_string(last)? + "\n";
        let start = self.file.seek(SeekFrom::End(-(self.last_bytes as i64)))?;
        self.file.write_all(text.as_bytes())?;
        self.last_bytes = text.len() as u64;
        self.file.set_len(start + self.last_bytes)?;
        Ok(Some(Line { values, step, time: last.time }))
    }
}
