//! The files that rank 0 writes. `metrics.jsonl` is the record, and the events and the curves follow from it.

mod chart;
mod curve;
mod events;
mod lines;
mod page;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;

use self::curve::Curve;
use self::events::Events;
use self::lines::{Line, Lines};
pub(super) use self::page::Overview;
use super::StepMetrics;
use crate::error::Result;
use crate::{DdpError, whole_file};

pub(super) const SUMMARY: &str = "summary.json";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "tensorboard";
const REPORT: &str = "report.html";
/// The steps that the run has been resumed at.
const RESUMES: &str = "resumes.json";
/// What a run writes beside its models and checkpoints.
pub(super) const RECORDS: [&str; 6] = [SUMMARY, METRICS, EVENTS, REPORT, RESUMES, super::models::RECORD];
const REPORT_LASTS: Duration = Duration::from_secs(10);

pub(super) struct Output {
    folder: PathBuf,
    lines: Lines,
    events: Events,
    curves: BTreeMap<String, Curve>,
    resumes: Vec<u64>,
    reported_at: Option<Instant>,
}

impl Output {
    /// Keeps the first `done` steps of an earlier run. The later ones are about to be taken again.
    pub(super) fn open(folder: &Path, done: u64) -> Result<Self> {
        for file in [METRICS, SUMMARY, REPORT, "model.bpk"].map(|name| folder.join(name)) {
            if file.is_dir() {
                return Err(DdpError::checkpoint(
                    file,
                    "the run writes a file of this name, but it is a folder",
                ));
            }
        }
        let mut events = Events::start(&folder.join(EVENTS)).map_err(in_file(folder, EVENTS))?;
        let mut curves = BTreeMap::new();
        let replay = |line: &Line| {
            plot(&mut curves, line);
            events.add(line)
        };
        let lines = Lines::reopen(&folder.join(METRICS), done, replay).map_err(in_file(folder, METRICS))?;
        events.supersede_earlier().map_err(in_file(folder, EVENTS))?;
        let resumes = note_resume(&folder.join(RESUMES), done).map_err(in_file(folder, RESUMES))?;
        Ok(Self { folder: folder.into(), lines, events, curves, resumes, reported_at: None })
    }

    pub(super) fn add(&mut self, metrics: &StepMetrics) -> Result<()> {
        let line = self.lines.add(metrics).map_err(in_file(&self.folder, METRICS))?;
        self.spread(&line)
    }

    /// Gives the last line those of `values` that it lacks, if it is of `step`.
    pub(super) fn amend(&mut self, step: u64, mut values: BTreeMap<String, f64>) -> Result<()> {
        values.retain(|name, _| !self.lines.last_has(name));
        self.change(step, values)
    }

    /// Gives the last line this value, if it is of `step`.
    pub(super) fn set(&mut self, step: u64, name: &str, value: f64) -> Result<()> {
        self.change(step, BTreeMap::from([(name.into(), value)]))
    }

    fn change(&mut self, step: u64, values: BTreeMap<String, f64>) -> Result<()> {
        let added = self.lines.amend(step, values).map_err(in_file(&self.folder, METRICS))?;
        added.map_or(Ok(()), |line| self.spread(&line))
    }

    fn spread(&mut self, line: &Line) -> Result<()> {
        plot(&mut self.curves, line);
        self.events.add(line).and_then(|()| self.events.flush()).map_err(in_file(&self.folder, EVENTS))
    }

    pub(super) fn is_report_fresh(&self) -> bool {
        self.reported_at.is_some_and(|at| at.elapsed() < REPORT_LASTS)
    }

    pub(super) fn report(&mut self, overview: &Overview) -> Result<()> {
        let title = self.folder.file_name().unwrap_or(self.folder.as_os_str()).to_string_lossy();
        let page = page::render(&title, overview, &self.curves, &self.resumes);
        self.reported_at = Some(Instant::now());
        whole_file::write(&self.folder.join(REPORT), page).map_err(in_file(&self.folder, REPORT))
    }

    pub(super) fn summary(&self, summary: &Value) -> Result<()> {
        whole_file::write(&self.folder.join(SUMMARY), format!("{summary:#}\n"))
            .map_err(in_file(&self.folder, SUMMARY))
    }
}

fn plot(curves: &mut BTreeMap<String, Curve>, line: &Line) {
    line.numbers().for_each(|(name, value)| curves.entry(name.into()).or_default().add(line.step, value));
}

/// Adds a resume at `step` to the file, in place of any later ones. A start at step 0 is no resume.
fn note_resume(file: &Path, step: u64) -> io::Result<Vec<u64>> {
    let mut resumes: Vec<u64> = super::models::read(file).unwrap_or_default();
    resumes.retain(|earlier| *earlier < step);
    resumes.extend((step > 0).then_some(step));
    if step > 0 || file.exists() {
        whole_file::write(file, format!("{resumes:?}\n"))?;
    }
    Ok(resumes)
}

fn in_file(folder: &Path, name: &str) -> impl FnOnce(io::Error) -> DdpError {
    move |error| DdpError::checkpoint(folder.join(name), error)
}
