//! The reports on one setup, in a file of their own.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Family, Report, Reports};
use crate::family::Finding;

/// A busy GPU can make a trial crash or hang, so those findings count only once this many jobs have had them.
const TRIES: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Entry {
    report: Report,
    tries: u32,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    setup: String,
    families: BTreeMap<Family, Entry>,
}

pub(super) struct Cache {
    file: PathBuf,
    contents: Contents,
}

impl Cache {
    /// A file that cannot be read counts as none.
    pub(super) fn open(folder: &Path, setup: &str) -> Self {
        let setup = format!("{setup}, burn-ddp {} ({})", env!("CARGO_PKG_VERSION"), env!("KERNELS_HASH"));
        let mut hasher = DefaultHasher::new();
        setup.hash(&mut hasher);
        let file = folder.join(format!("burn-ddp-trial-{:016x}.json", hasher.finish()));
        let stored =
            std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice::<Contents>(&bytes).ok());
        let stored = stored.filter(|stored| stored.setup == setup);
        Self { file, contents: stored.unwrap_or(Contents { setup, families: BTreeMap::new() }) }
    }

    pub(super) fn is_settled(&self, family: Family) -> bool {
        self.contents.families.get(&family).is_some_and(|entry| {
            entry.tries >= TRIES || !matches!(entry.report.finding, Finding::Crashed | Finding::Hung)
        })
    }

    /// The report is held even if it cannot be written.
    pub(super) fn add(&mut self, family: Family, report: Report) -> std::io::Result<()> {
        let tries = self.contents.families.get(&family).map_or(0, |entry| entry.tries) + 1;
        self.contents.families.insert(family, Entry { report, tries });
        let folder = self.file.parent().expect("it is in a folder");
        std::fs::create_dir_all(folder)?;
        // Other jobs may be reading it.
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer_pretty(&draft, &self.contents)?;
        Ok(draft.persist(&self.file).map(drop)?)
    }

    pub(super) fn reports(&self, families: &[Family]) -> Reports {
        let entry = |family: &Family| Some((*family, self.contents.families.get(family)?.report.clone()));
        families.iter().filter_map(entry).collect()
    }
}
