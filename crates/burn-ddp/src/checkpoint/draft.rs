//! A checkpoint appears whole, by a rename, or not at all.
//!
//! Ranks write into a draft folder without talking to each other. Each leaves a receipt, and the
//! one that finds all receipts there commits the draft.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::{Folder, sync};
use super::frozen::FrozenWeights;
use super::manifest::{self, Checksum, Manifest, Run};
use super::pieces::Pieces;

/// A checkpoint that is being written.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    folder: Folder,
    path: PathBuf,
    run: Run,
    writers: usize,
    writes_frozen: bool,
}

/// What one rank has written.
#[derive(Serialize, Deserialize)]
struct Receipt {
    file: Checksum,
    frozen: Option<Checksum>,
}

impl Receipt {
    /// Writes the receipt to `file`, whole or not at all.
    fn leave(&self, unfinished: &Path, file: &Path) -> io::Result<()> {
        let json = serde_json::to_vec(self)?;
        crate::whole_file::write_through(unfinished, file, |draft| fs::write(draft, json))
    }

    fn read(file: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }
}

/// How a rank's part of a save went.
#[derive(Debug)]
pub(crate) struct Contribution {
    pub(crate) is_committer: bool,
    pub(crate) outcome: Result<(), String>,
}

impl Draft {
    pub(crate) fn new(folder: &Folder, name: &str, run: Run, writers: usize, frozen: FrozenWeights) -> Self {
        let writes_frozen = frozen.must_be_written();
        let run = Run { frozen_files: frozen.linked, ..run };
        Self { path: folder.draft_path(name), folder: folder.clone(), run, writers, writes_frozen }
    }

    pub(crate) fn step(&self) -> u64 {
        self.run.step
    }

    fn receipt(&self, rank: usize) -> PathBuf {
        self.path.join(format!("rank-{rank}.receipt"))
    }

    /// Writes this rank's file, and commits the draft if that was the last.
    pub(crate) fn contribute(&self, rank: usize, pieces: Pieces) -> Contribution {
        let write = || {
            fs::create_dir_all(&self.path)?;
            let receipt = self.write_files(&self.path, rank, pieces)?;
            receipt.leave(&self.receipt(rank).with_extension("part"), &self.receipt(rank))?;
            // Each rank checks the others starting with its next neighbour, so all but the last to finish soon find
            // a receipt missing.
            let mut others = (1..self.writers).map(|further| (rank + further) % self.writers);
            if others.all(|other| self.receipt(other).exists()) { self.claim() } else { Ok(None) }
        };
        let claimed = if rank < self.writers { write() } else { Ok(None) };
        let is_committer = matches!(claimed, Ok(Some(_)));
        let outcome = claimed.and_then(|receipts| receipts.map_or(Ok(()), |receipts| self.commit(receipts)));
        Contribution { is_committer, outcome: outcome.map_err(|error| error.to_string()) }
    }

    fn write_files(&self, folder: &Path, rank: usize, mut pieces: Pieces) -> io::Result<Receipt> {
        let frozen = self
            .writes_frozen
            .then(|| add(folder.join(manifest::frozen_name(rank)), |file| pieces.write_frozen(file)));
        let frozen = frozen.transpose()?;
        Ok(Receipt { file: add(folder.join(manifest::file_name(rank)), |file| pieces.write(file))?, frozen })
    }

    /// Rank 0 calls this if all ranks have finished writing and none has committed. A network file system may have
    /// hidden each rank's receipt from the others until now.
    ///
    /// After a commit it must not be called: such a system may still show the checkpoint under the draft's name.
    pub(crate) fn conclude(&self, all_wrote: bool) -> Result<(), String> {
        let claimed = if all_wrote { self.claim().map_err(|error| error.to_string())? } else { None };
        let Some(receipts) = claimed else {
            let _ = fs::remove_dir_all(&self.path);
            return Err("rank 0 does not see every rank's file: use a folder that all machines share".into());
        };
        self.commit(receipts).map_err(|error| error.to_string())
    }

    /// Returns all the receipts to exactly one rank, which must then commit.
    fn claim(&self) -> io::Result<Option<Vec<Receipt>>> {
        let read = |rank| Receipt::read(&self.receipt(rank));
        let Some(receipts) = (0..self.writers).map(read).collect() else { return Ok(None) };
        // Two ranks may get this far. Only one can remove the receipt.
        match fs::remove_file(self.receipt(0)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            removed => removed.map(|()| Some(receipts)),
        }
    }

    fn commit(&self, receipts: Vec<Receipt>) -> io::Result<()> {
        (1..self.writers).try_for_each(|rank| fs::remove_file(self.receipt(rank)))?;
        self.write_manifest(&self.path, receipts)?;
        self.admit()
    }

    fn write_manifest(&self, folder: &Path, receipts: Vec<Receipt>) -> io::Result<()> {
        let mut run = self.run.clone();
        run.frozen_files.extend(receipts.iter().filter_map(|receipt| receipt.frozen.clone()));
        let files = receipts.into_iter().map(|receipt| receipt.file).collect();
        write_durably(&folder.join(manifest::NAME), &serde_json::to_vec_pretty(&Manifest::new(run, files))?)
    }

    fn admit(&self) -> io::Result<()> {
        sync(&self.path)?;
        self.folder.admit(&self.path, self.run.step)
    }
}

/// Where a survivor of a fault works.
pub(super) struct Desk {
    /// Its own folder.
    pub(super) own: PathBuf,
    /// The folder of all survivors' receipts for the step.
    pub(super) receipts: PathBuf,
}

impl Desk {
    fn receipt(&self, rank: usize) -> PathBuf {
        self.receipts.join(rank.to_string())
    }

    pub(super) fn is_written(&self, rank: usize) -> bool {
        self.receipt(rank).exists()
    }
}

/// Saving after a fault. Any survivor may die or freeze while another repeats its work. So files enter the draft
/// only whole, receipts are not removed, and any number of ranks may try to commit.
impl Draft {
    pub(super) fn contribute_from(&self, desk: &Desk, rank: usize, pieces: Pieces) -> io::Result<()> {
        if desk.is_written(rank) {
            return Ok(());
        }
        [&desk.own, &desk.receipts, &self.path].into_iter().try_for_each(fs::create_dir_all)?;
        let receipt = self.write_files(&desk.own, rank, pieces)?;
        let frozen = receipt.frozen.is_some().then(|| manifest::frozen_name(rank));
        for name in frozen.into_iter().chain([manifest::file_name(rank)]) {
            fs::rename(desk.own.join(&name), self.path.join(&name))?;
        }
        receipt.leave(&desk.own.join("receipt"), &desk.receipt(rank))
    }

    pub(super) fn commit_if_complete(&self, desk: &Desk) -> io::Result<()> {
        let receipts = (0..self.writers).map(|rank| Receipt::read(&desk.receipt(rank)));
        let Some(receipts) = receipts.collect() else { return Ok(()) };
        fs::create_dir_all(&desk.own)?;
        self.write_manifest(&desk.own, receipts)?;
        fs::rename(desk.own.join(manifest::NAME), self.path.join(manifest::NAME))?;
        self.admit()
    }
}

fn add(file: PathBuf, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<Checksum> {
    write(&file)?;
    sync(&file)?;
    Checksum::of(&file)
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}
