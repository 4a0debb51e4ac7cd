//! The reports on one setup, in a file of their own.

use std::any::TypeId;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Report, Reports, Subject};
use crate::family::Finding;

/// A busy GPU can make a trial crash or hang, so those findings count only once this many jobs have had them.
const TRIES: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Entry {
    subject: Subject,
    /// `None` if the GPU lacks the dtype.
    report: Option<Report>,
    tries: u32,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    setup: String,
    entries: Vec<Entry>,
}

pub(super) struct Cache {
    file: PathBuf,
    contents: Contents,
    /// They say nothing of the kernels, and so are not written.
    untried: Reports,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Cache {
    /// A file that cannot be read counts as none.
    pub(super) fn open(folder: &Path, setup: &str) -> Self {
        // A type's id changes with the compiler, and with the version and the features of each crate that this one
        // is built on. So it stands for Burn and CubeCL.
        let build = hash((env!("KERNELS_HASH"), TypeId::of::<Self>()));
        let setup = format!("{setup}, burn-ddp {} ({build:016x})", env!("CARGO_PKG_VERSION"));
        let file = folder.join(format!("burn-ddp-trial-{:016x}.json", hash(&setup)));
        let stored =
            std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice::<Contents>(&bytes).ok());
        let stored = stored.filter(|stored| stored.setup == setup);
        Self {
            file,
            contents: stored.unwrap_or(Contents { setup, entries: Vec::new() }),
            untried: Reports::new(),
        }
    }

    fn entry(&self, subject: Subject) -> Option<&Entry> {
        self.contents.entries.iter().find(|entry| entry.subject == subject)
    }

    pub(super) fn is_settled(&self, subject: Subject) -> bool {
        self.entry(subject).is_some_and(|entry| match entry.report.as_ref().map(|report| report.finding) {
            Some(Finding::Crashed | Finding::Hung) => entry.tries >= TRIES,
            // Installing what cuDNN lacked, such as NVRTC, does not change the setup.
            Some(Finding::NoKernel) => false,
            _ => true,
        })
    }

    /// The report is held even if it cannot be written.
    pub(super) fn add(&mut self, subject: Subject, report: Option<Report>) -> std::io::Result<()> {
        if let Some(report) = report.as_ref().filter(|report| report.finding == Finding::Untried) {
            self.untried.insert(subject, report.clone());
            return Ok(());
        }
        let tries = self.entry(subject).map_or(0, |entry| entry.tries) + 1;
        self.contents.entries.retain(|entry| entry.subject != subject);
        self.contents.entries.push(Entry { subject, report, tries });
        let folder = self.file.parent().expect("it is in a folder");
        std::fs::create_dir_all(folder)?;
        // Other jobs may be reading it.
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer_pretty(&draft, &self.contents)?;
        Ok(draft.persist(&self.file).map(drop)?)
    }

    pub(super) fn reports(&self, subjects: &[Subject]) -> Reports {
        let report = |subject: &Subject| {
            let report = self.untried.get(subject).or_else(|| self.entry(*subject)?.report.as_ref());
            Some((*subject, report?.clone()))
        };
        subjects.iter().filter_map(report).collect()
    }
}
