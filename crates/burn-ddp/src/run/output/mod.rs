//! The files that rank 0 writes. `metrics.jsonl` is the record, and the events and the curves follow from it.
//!
//! Once training has begun, a file that cannot be written is named, and catches up later.

mod chart;
mod events;
mod lines;
mod log_file;
mod page;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use burn_ddp_launch::internal::say;
use serde::Serialize;
use serde_json::{Value, json};

use self::chart::Curve;
use self::events::Events;
use self::lines::{Line, Lines};
pub(super) use self::page::Overview;
use super::StepMetrics;
use super::models::read;
use super::records::Notes;
use crate::error::Result;
use crate::{DdpError, whole_file};

pub(super) const SUMMARY: &str = "summary.json";
/// The summary's key for a run that has saved only because that is the default.
pub(super) const AUTOMATIC: &str = "checkpoints_are_automatic";
const METRICS: &str = "metrics.jsonl";
const EVENTS: &str = "tensorboard";
const REPORT: &str = "report.html";
/// The steps that the run has been resumed at.
const RESUMES: &str = "resumes.json";
/// The newest scores and the notes, for the summary of a run that is resumed.
const NOTES: &str = "notes.json";
/// The step at which the program has ended the run for good.
pub(super) const EARLY_END: &str = "ended-early.json";
/// Begins the name of a file in which the survivor of a fault has left the last lines.
const LEFT_LINES: &str = "metrics-after-fault-";
/// What a run writes beside its models and checkpoints.
pub(super) const RECORDS: [&str; 8] =
    [METRICS, EVENTS, REPORT, RESUMES, NOTES, EARLY_END, super::models::RECORD, SUMMARY];
const REPORT_LASTS: Duration = Duration::from_secs(10);

pub(super) struct Output {
    folder: PathBuf,
    lines: Lines,
    events: Events,
    curves: BTreeMap<String, Curve>,
    resumes: Vec<u64>,
    reported_at: Option<Instant>,
    /// The small files that have yet to be written, with their texts.
    unwritten: BTreeMap<&'static str, String>,
    /// The files whose last write has failed.
    behind: BTreeSet<&'static str>,
}

impl Output {
    /// Keeps the first `done` steps of an earlier run. The later ones are about to be taken again.
    pub(super) fn open(folder: &Path, done: u64, has_ended_early: bool) -> Result<Self> {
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
            events.add(line);
        };
        let lines = Lines::reopen(&folder.join(METRICS), done, replay).map_err(in_file(folder, METRICS))?;
        let resumes = note_resume(&folder.join(RESUMES), done).map_err(in_file(folder, RESUMES))?;
        let mut output = Self {
            folder: folder.into(),
            lines,
            events,
            curves,
            resumes,
            reported_at: None,
            unwritten: BTreeMap::new(),
            behind: BTreeSet::new(),
        };
        output.take_left_lines(done).map_err(in_file(folder, METRICS))?;
        output.events.supersede_earlier().map_err(in_file(folder, EVENTS))?;
        let stale = [(EARLY_END, !has_ended_early), (NOTES, done == 0)];
        for (name, _) in stale.into_iter().filter(|(name, is_stale)| *is_stale && folder.join(name).exists())
        {
            fs::remove_file(folder.join(name)).map_err(in_file(folder, name))?;
        }
        Ok(output)
    }

    /// Adds the lines up to `done` that a fault has kept from the file.
    fn take_left_lines(&mut self, done: u64) -> io::Result<()> {
        let left: Vec<Line> = read(&self.folder.join(format!("{LEFT_LINES}{done}.json"))).unwrap_or_default();
        let missing = self.lines.last_step() + 1..=done;
        left.iter().filter(|line| missing.contains(&line.step)).for_each(|line| self.add_line(line));
        self.lines.flush()?;
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with(LEFT_LINES) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Those of an earlier start that are from no later than `step`.
    pub(super) fn notes_until(&self, step: u64) -> Notes {
        let mut notes: Notes = read(&self.folder.join(NOTES)).unwrap_or_default();
        notes.retain(|_, note| note.step <= step);
        notes
    }

    pub(super) fn add(&mut self, metrics: &StepMetrics) {
        self.add_line(metrics);
        self.catch_up();
    }

    fn add_line(&mut self, line: &impl Serialize) {
        let line = self.lines.add(line);
        self.spread(&line);
    }

    /// Gives the last line these values, if it is of `step`.
    pub(super) fn set(&mut self, step: u64, values: BTreeMap<String, f64>) {
        self.lines.amend(step, values).iter().for_each(|added| self.spread(added));
        self.catch_up();
    }

    fn spread(&mut self, line: &Line) {
        plot(&mut self.curves, line);
        self.events.add(line);
    }

    pub(super) fn notes(&mut self, notes: &Notes) {
        if !notes.is_empty() {
            self.replace(NOTES, format!("{:#}\n", json!(notes)));
        }
    }

    pub(super) fn end_early(&mut self, step: u64) {
        self.replace(EARLY_END, format!("{}\n", json!({"step": step})));
    }

    pub(super) fn is_report_fresh(&self) -> bool {
        self.reported_at.is_some_and(|at| at.elapsed() < REPORT_LASTS)
    }

    pub(super) fn report(&mut self, overview: &Overview) {
        let title = self.folder.file_name().unwrap_or(self.folder.as_os_str()).to_string_lossy();
        let page = page::render(&title, overview, &self.curves, &self.resumes);
        self.reported_at = Some(Instant::now());
        self.replace(REPORT, page);
    }

    pub(super) fn summary(&mut self, summary: &Value) -> io::Result<()> {
        self.catch_up();
        whole_file::write(&self.folder.join(SUMMARY), format!("{summary:#}\n"))
    }

    fn replace(&mut self, name: &'static str, text: String) {
        self.unwritten.insert(name, text);
        self.catch_up();
    }

    /// Writes all that has yet to be written, as far as the disk allows.
    fn catch_up(&mut self) {
        let mut outcomes = vec![(METRICS, self.lines.flush()), (EVENTS, self.events.flush())];
        self.unwritten.retain(|name, text| {
            let written = whole_file::write(&self.folder.join(name), text);
            let has_failed = written.is_err();
            outcomes.push((name, written));
            has_failed
        });
        for (name, outcome) in outcomes {
            let file = || self.folder.join(name).display().to_string();
            match outcome {
                Err(error) if self.behind.insert(name) => {
                    say::warn(format!(
                        "{} cannot be written, and will catch up when it can: {error}",
                        file()
                    ));
                }
                Ok(()) if self.behind.remove(name) => say::info(format!("{} has caught up", file())),
                _ => {}
            }
        }
    }
}

/// The step at which the run in `folder` was ended early.
pub(super) fn early_end(folder: &Path) -> Option<u64> {
    read::<Value>(&folder.join(EARLY_END))?["step"].as_u64()
}

/// Leaves the last lines for the run that resumes at `step`. Rank 0, which has `metrics.jsonl`, may be the rank that is
/// lost.
pub(super) fn leave_lines(folder: &Path, rank: usize, step: u64, lines: &[StepMetrics]) {
    let file = folder.join(format!("{LEFT_LINES}{step}.json"));
    let write = |draft: &Path| fs::write(draft, json!(lines).to_string());
    if let Err(error) = whole_file::write_through(&file.with_extension(format!("{rank}.draft")), &file, write)
    {
        say::warn(format!("the metrics of the last steps are lost: {}: {error}", file.display()));
    }
}

fn plot(curves: &mut BTreeMap<String, Curve>, line: &Line) {
    line.numbers().for_each(|(name, value)| curves.entry(name.into()).or_default().add(line.step, value));
}

/// Adds a resume at `step` to the file, in place of any later ones. A start at step 0 is no resume.
fn note_resume(file: &Path, step: u64) -> io::Result<Vec<u64>> {
    let mut resumes: Vec<u64> = read(file).unwrap_or_default();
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
