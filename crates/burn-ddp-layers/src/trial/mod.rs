//! The trial that decides which kernels a kind of GPU gets by default.
//!
//! Each family is compared with Burn's operations in a process of its own, which can crash or hang without harm.
//! [`Trial`] starts and watches those processes, and [`serve_if_asked`] is what they run.
//!
//! Those processes are the program itself, started again. So users add one dependency, and ship one file.

mod cache;
mod case;
mod cases;
mod compare;
mod judge;
mod processes;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

pub use self::judge::{Method, serve_if_asked};
use crate::family::Finding;
pub use crate::family::{Family, Float, Libraries, Report, Reports, Subject, adopt, summarize, worst};

/// The trial of one GPU.
pub struct Trial<'a> {
    /// Gives a program that calls [`serve_if_asked`].
    pub program: &'a dyn Fn() -> std::io::Result<Command>,
    /// The GPU's index.
    pub gpu: usize,
    /// Those that the kernels will use.
    pub libraries: Libraries,
    /// The GPU's model, and the versions of its driver and libraries. Equal setups share their reports.
    pub setup: String,
    /// Where reports are kept.
    pub folder: PathBuf,
    /// How many processes may run at once.
    pub at_once: usize,
    /// How long the program may take to reach [`serve_if_asked`].
    pub start_limit: Duration,
    /// How long a process may take to open the GPU, and again for each dtype.
    pub limit: Duration,
    /// Shows a line of progress.
    pub say: &'a dyn Fn(String),
}

impl Trial<'_> {
    /// Tries those of `families` that have no report yet. Each report is kept as soon as it is known.
    pub fn run(&self, families: &[Family]) -> Reports {
        let mut cache = cache::Cache::open(&self.folder, &self.setup);
        let subjects = Vec::from_iter(families.iter().copied().flat_map(Subject::all_of));
        let open = Vec::from_iter(subjects.iter().copied().filter(|subject| !cache.is_settled(*subject)));
        if !open.is_empty() {
            (self.say)(format!(
                "trying the fused kernels on {}, which is done once. BURN_DDP_LAYERS=burn or =fused skips it",
                self.setup
            ));
        }
        let mut done = 0;
        processes::run(self, &open, |subject, report| {
            done += 1;
            if let Some(report) = report.as_ref().filter(|report| report.finding != Finding::Untried) {
                let dtype = subject.float.dtype();
                (self.say)(format!(
                    "[{done}/{}] {} in {}: {report}",
                    open.len(),
                    subject.family,
                    dtype.name()
                ));
            }
            if let Err(error) = cache.add(subject, report) {
                (self.say)(format!("could not keep that in {}: {error}", self.folder.display()));
            }
        });
        cache.reports(&subjects)
    }
}
