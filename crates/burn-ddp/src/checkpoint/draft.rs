//! A checkpoint appears whole, by a rename, or not at all.
//!
//! Ranks write into a draft folder without talking to each other. Each leaves a receipt, and the
//! one that finds all receipts there commits the draft. Rank 0 does the part of each rank that does not see the folder.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_common::disk::sync;
use serde::{Deserialize, Serialize};

use super::access::Access;
use super::folder::Folder;
use super::frozen::FrozenWeights;
use super::manifest::{self, Checksum, Manifest, Run};
use super::pack::Pack;
use super::pieces::Pieces;
use super::transfer;

/// A checkpoint that is being written.
#[derive(Debug, Clone)]
pub(crate) struct Draft {
    folder: Folder,
    name: String,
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
        Self {
            name: name.into(),
            path: folder.draft_path(name),
            folder: folder.clone(),
            run,
            writers,
            writes_frozen,
        }
    }

    pub(crate) fn step(&self) -> u64 {
        self.run.step
    }

    fn receipt(&self, rank: usize) -> PathBuf {
        self.path.join(format!("rank-{rank}.receipt"))
    }

    /// Brings the remote ranks' files into the draft, and returns the rest of this rank's work, which needs no other
    /// rank. Collective.
    pub(crate) fn start(
        &self,
        access: &Access,
        pieces: Pieces,
    ) -> Result<impl FnOnce() -> Contribution + use<>, GroupError> {
        let rank = access.group.rank();
        let mut files = self.files(rank, pieces);
        let remote = Vec::from_iter((0..self.writers).filter(|writer| access.is_remote(*writer)));
        let mut received = Ok(Vec::new());
        if !remote.is_empty() {
            if rank == 0 {
                received = self.receive(&access.group, &remote).map(|()| remote);
            }
            transfer::serve(&access.group, |file| Ok(files.remove(file).expect("ranks agree on the files")))?;
        }
        let writes = rank < self.writers && !access.is_remote(rank);
        let draft = self.clone();
        Ok(move || {
            let claimed = if writes {
                received.and_then(|received| draft.write(rank, files, received))
            } else {
                Ok(None)
            };
            let is_committer = matches!(claimed, Ok(Some(_)));
            let outcome =
                claimed.and_then(|receipts| receipts.map_or(Ok(()), |receipts| draft.commit(receipts)));
            Contribution { is_committer, outcome: outcome.map_err(|error| error.to_string()) }
        })
    }

    /// A rank's own file, and then any of frozen weights.
    fn file_names(&self, rank: usize) -> impl Iterator<Item = String> + use<> {
        [manifest::file_name(rank)].into_iter().chain(self.writes_frozen.then(|| manifest::frozen_name(rank)))
    }

    fn files(&self, rank: usize, pieces: Pieces) -> BTreeMap<String, Pack> {
        self.file_names(rank).zip(pieces.into_packs()).collect()
    }

    fn receive(&self, group: &Group, remote: &[usize]) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        for rank in remote.iter().copied() {
            for name in self.file_names(rank) {
                transfer::open(group, rank, &name).map_err(io::Error::other)?.write(&self.path.join(name))?;
            }
        }
        Ok(())
    }

    /// Writes this rank's files, and leaves its receipt and those of the ranks whose files it has `received`. If these
    /// were the last, it [claims](Self::claim) the draft.
    fn write(
        &self,
        rank: usize,
        files: BTreeMap<String, Pack>,
        received: Vec<usize>,
    ) -> io::Result<Option<Vec<Receipt>>> {
        write_files(&self.path, files)?;
        for writer in received.into_iter().chain([rank]) {
            let file = self.receipt(writer);
            self.sync_files(&self.path, writer)?.leave(&file.with_extension("part"), &file)?;
        }
        // Each rank checks the others starting with its next neighbour, so all but the last to finish soon find
        // a receipt missing.
        let mut others = (1..self.writers).map(|further| (rank + further) % self.writers);
        if others.all(|other| self.receipt(other).exists()) { self.claim() } else { Ok(None) }
    }

    fn sync_files(&self, folder: &Path, rank: usize) -> io::Result<Receipt> {
        let checksum = |name: String| {
            let file = folder.join(name);
            sync(&file).and_then(|()| Checksum::of(&file))
        };
        let frozen = self.writes_frozen.then(|| checksum(manifest::frozen_name(rank))).transpose()?;
        Ok(Receipt { file: checksum(manifest::file_name(rank))?, frozen })
    }

    /// Rank 0 calls this if all ranks have finished writing and none has committed. A network file system may have
    /// hidden each rank's receipt from the others until now.
    ///
    /// After a commit it must not be called: such a system may still show the checkpoint under the draft's name.
    pub(crate) fn conclude(&self, all_wrote: bool) -> Result<(), String> {
        let unseen = "rank 0 does not see every rank's file, although all saw its folder at the start";
        let claimed = if all_wrote { self.claim() } else { Ok(None) };
        let receipts = claimed.and_then(|claimed| claimed.ok_or_else(|| io::Error::other(unseen)));
        let committed = receipts.inspect_err(|_| self.discard()).and_then(|receipts| self.commit(receipts));
        committed.map_err(|error| error.to_string())
    }

    fn discard(&self) {
        self.folder.discard(&self.name);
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
        let admit = || {
            (1..self.writers).try_for_each(|rank| fs::remove_file(self.receipt(rank)))?;
            self.write_manifest(&self.path, receipts)?;
            self.folder.admit(&self.path, self.run.step)
        };
        self.folder.prune(admit().inspect_err(|_| self.discard())?)
    }

    fn write_manifest(&self, folder: &Path, receipts: Vec<Receipt>) -> io::Result<()> {
        let mut run = self.run.clone();
        run.frozen_files.extend(receipts.iter().filter_map(|receipt| receipt.frozen.clone()));
        let files = receipts.into_iter().map(|receipt| receipt.file).collect();
        write_durably(&folder.join(manifest::NAME), &serde_json::to_vec_pretty(&Manifest::new(run, files))?)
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
        [&desk.receipts, &self.path].into_iter().try_for_each(fs::create_dir_all)?;
        write_files(&desk.own, self.files(rank, pieces))?;
        let receipt = self.sync_files(&desk.own, rank)?;
        for name in self.file_names(rank) {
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
        self.folder.prune(self.folder.admit(&self.path, self.run.step)?)
    }
}

fn write_files(folder: &Path, files: BTreeMap<String, Pack>) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    files.into_iter().try_for_each(|(name, pack)| pack.write(&folder.join(name)))
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes)?;
    sync(path)
}
