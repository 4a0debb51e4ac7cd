//! A checkpoint appears whole, by a rename, or not at all.
//!
//! Ranks write into a draft folder without talking to each other. Each leaves a receipt, and the
//! one that finds all receipts there commits the draft.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::folder::{Folder, sync};
use super::manifest::{self, Checksum, Manifest, Run};
use super::pieces::Pieces;

/// A checkpoint that is being written.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    folder: Folder,
    path: PathBuf,
    run: Run,
    writers: usize,
}

impl Draft {
    pub(crate) fn new(folder: &Folder, name: &str, run: Run, writers: usize) -> Self {
        Self { path: folder.draft_path(name), folder: folder.clone(), run, writers }
    }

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

        self.folder.admit(&self.path, self.run.step)?;
        Ok(true)
    }
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}
