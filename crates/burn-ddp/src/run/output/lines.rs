//! `metrics.jsonl`, which has a line for each step.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::StepMetrics;

/// Any line that has a step.
#[derive(Clone, Deserialize)]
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
}

impl Lines {
    /// Drops the steps after `done`, and a last line that a kill cut short. `replay` sees those that stay.
    pub(super) fn reopen(
        path: &Path,
        done: u64,
        mut replay: impl FnMut(&Line) -> io::Result<()>,
    ) -> io::Result<Self> {
        let draft = path.with_added_extension("draft");
        let (mut kept, mut last) = (BufWriter::new(File::create(&draft)?), None);
        if done > 0 && path.exists() {
            let (mut earlier, mut text) = (BufReader::new(File::open(path)?), String::new());
            while earlier.read_line(&mut text)? > 0 {
                let bare = text.trim_start_matches('\u{feff}').trim();
                let line = serde_json::from_str::<Line>(bare).ok();
                if line.as_ref().map_or(text.ends_with('\n') && !bare.is_empty(), |line| line.step <= done) {
                    writeln!(kept, "{bare}")?;
                    line.iter().try_for_each(&mut replay)?;
                    last = line;
                }
                text.clear();
            }
        }
        let file = kept.into_inner()?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        Ok(Self { file, last })
    }

    pub(super) fn add(&mut self, metrics: &StepMetrics) -> io::Result<Line> {
        let text = serde_json::to_string(metrics)? + "\n";
        self.file.write_all(text.as_bytes())?;
        Ok(self.last.insert(serde_json::from_str(&text)?).clone())
    }

    /// Gives the last line those of `values` that it lacks, if it is of `step`, and returns them.
    pub(super) fn amend(&mut self, step: u64, values: BTreeMap<String, f64>) -> io::Result<Option<Line>> {
        let Some(last) = self.last.as_mut().filter(|last| last.step == step) else { return Ok(None) };
        let new = values.into_iter().filter(|(name, _)| !last.values.contains_key(name));
        let values: Map<_, _> = new.map(|(name, value)| (name, value.into())).collect();
        if values.is_empty() {
            return Ok(None);
        }
        // The new members go over the line's closing brace.
        let object = serde_json::to_string(&values)?;
        self.file.seek(SeekFrom::End(-2))?;
        self.file.write_all(format!(",{}\n", &object[1..]).as_bytes())?;
        last.values.extend(values.clone());
        Ok(Some(Line { values, step, time: last.time }))
    }
}
