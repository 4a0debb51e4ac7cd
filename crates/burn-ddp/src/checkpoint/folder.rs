//! The folder of checkpoints. One appears whole, by a rename, or not at all.
//!
//! Ranks write into a draft folder without talking to each other. Each leaves a receipt, and the
//! one that finds all receipts there commits the draft.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use super::manifest::{self, Checksum, Manifest, Run};
use super::pieces::Pieces;

const DRAFT: &str = ".draft-";

#[derive(Debug, Clone)]
pub(crate) struct Folder {
    root: PathBuf,
    keep: usize,
}

/// `step-<step>`, or `step-<step>.<n>` for a later save of the same step.
fn parse_name(name: &str) -> Option<(u64, u64)> {
    let numbers = name.strip_prefix("step-")?;
    let (step, repeat) = numbers.split_once('.').unwrap_or((numbers, "0"));
    Some((step.parse().ok()?, repeat.parse().ok()?))
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

pub(super) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

impl Folder {
    pub(crate) fn new(root: PathBuf, keep: usize) -> Self {
        Self { root, keep }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// The checkpoints' names, oldest first.
    pub(crate) fn list(&self) -> Result<Vec<String>, String> {
        let mut names = names_in(&self.root).map_err(|error| error.to_string())?;
        names.retain(|name| parse_name(name).is_some());
        names.sort_by_key(|name| parse_name(name));
        Ok(names)
    }

    /// Sets damaged checkpoints aside, removes dead drafts, and returns a name for this run.
    pub(crate) fn prepare(&self, damaged: &[&String]) -> Result<String, String> {
        let run =
            format!("{:x}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos());
        let tidy = || {
            fs::create_dir_all(&self.root)?;
            for name in damaged {
                fs::rename(self.path(name), self.path(&format!("damaged-{name}-{run}")))?;
            }
            let drafts = names_in(&self.root)?.into_iter().filter(|name| name.starts_with(DRAFT));
            drafts.map(|name| self.path(&name)).try_for_each(fs::remove_dir_all)?;
            // A folder that cannot be written should fail now, not hours in.
            let trial = self.path(&format!("{DRAFT}{run}"));
            fs::create_dir(&trial).and_then(|()| fs::remove_dir(&trial))
        };
        tidy().map_err(|error: io::Error| error.to_string())?;
        Ok(run)
    }

    pub(crate) fn draft(&self, name: &str, run: Run, writers: usize) -> Draft {
        Draft { path: self.path(&format!("{DRAFT}{name}")), folder: self.clone(), run, writers }
    }
}

/// A checkpoint that is being written.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    folder: Folder,
    path: PathBuf,
    run: Run,
    writers: usize,
}

impl Draft {
    pub(crate) fn step(&self) -> u64 {
        self.run.step
    }

    fn receipt(&self, rank: usize) -> PathBuf {
        self.path.join(format!("rank-{rank}.receipt"))
    }

    /// Writes this rank's file, and commits the draft if that was the last.
    pub(crate) fn contribute(&self, rank: usize, pieces: Pieces) -> Result<(), String> {
        if rank >= self.writers {
            return Ok(());
        }
        let write = || {
            let (file, unfinished) =
                (self.path.join(manifest::file_name(rank)), self.receipt(rank).with_extension("part"));
            fs::create_dir_all(&self.path)?;
            pieces.write(&file)?;
            sync(&file)?;
            fs::write(&unfinished, serde_json::to_vec(&Checksum::of(&file)?)?)?;
            fs::rename(unfinished, self.receipt(rank))?;
            self.commit_if_whole().map(drop)
        };
        write().map_err(|error| error.to_string())
    }

    /// Rank 0's last word, once all ranks have finished writing. A network file system may have
    /// hidden each rank's receipt from the others until now.
    pub(crate) fn conclude(&self, all_wrote: bool) -> Result<(), String> {
        if !self.path.exists() {
            return Ok(());
        }
        let committed = if all_wrote { self.commit_if_whole() } else { Ok(false) };
        if let Ok(true) = committed {
            return Ok(());
        }
        let _ = fs::remove_dir_all(&self.path);
        Err(committed.map_or_else(
            |error| error.to_string(),
            |_| "rank 0 does not see every rank's file: use a folder that all machines share".into(),
        ))
    }

    fn commit_if_whole(&self) -> io::Result<bool> {
        let read = |rank| serde_json::from_slice(&fs::read(self.receipt(rank)).ok()?).ok();
        let Some(files) = (0..self.writers).map(read).collect() else { return Ok(false) };
        // Two ranks may get this far. Only one can remove the receipt.
        match fs::remove_file(self.receipt(0)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            removed => removed?,
        }
        (1..self.writers).try_for_each(|rank| fs::remove_file(self.receipt(rank)))?;
        write_durably(
            &self.path.join(manifest::NAME),
            &serde_json::to_vec_pretty(&Manifest::new(self.run.clone(), files))?,
        )?;
        sync(&self.path)?;

        let (folder, step) = (&self.folder, self.run.step);
        let older = folder.list().map_err(io::Error::other)?;
        let name = match older.iter().flat_map(|name| parse_name(name)).rfind(|(saved, _)| *saved == step) {
            Some((_, repeat)) => format!("step-{step:08}.{}", repeat + 1),
            None => format!("step-{step:08}"),
        };
        fs::rename(&self.path, folder.path(&name))?;
        sync(&folder.root)?;
        for name in older.iter().rev().skip(folder.keep - 1) {
            // Renamed first, so that a kill cannot leave half a checkpoint under its name.
            let doomed = folder.path(&format!("{DRAFT}{name}"));
            fs::rename(folder.path(name), &doomed).and_then(|()| fs::remove_dir_all(&doomed))?;
        }
        Ok(true)
    }
}
