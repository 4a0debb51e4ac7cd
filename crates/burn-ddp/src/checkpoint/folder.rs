//! The folder of checkpoints: their names, and which are kept. What the user keeps there is left alone.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use burn_ddp_common::disk::sync;

use super::manifest::{self, Flaw, Manifest};

const DRAFT: &str = ".draft-";

#[derive(Debug, Clone)]
pub(crate) struct Folder {
    root: PathBuf,
    keep: usize,
}

/// `step-<step>`, or `step-<step>.<n>` for a later save of the same step.
pub(super) fn parse_name(name: &str) -> Option<(u64, u64)> {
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

fn name_of((step, repeat): (u64, u64)) -> String {
    if repeat == 0 { format!("step-{step:08}") } else { format!("step-{step:08}.{repeat}") }
}

/// Whether a save gives such a name.
fn is_our_name(name: &str) -> bool {
    parse_name(name).is_some_and(|numbers| name_of(numbers) == name)
}

/// A name for a draft that no earlier run has used.
pub(super) fn unique_name() -> String {
    format!("{:x}", SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos())
}

fn is_draft_name(name: &str) -> bool {
    let is_a_runs =
        |rest: &str| rest.len() > 12 && rest.chars().all(|sign| sign.is_ascii_hexdigit() || sign == '-');
    name.strip_prefix(DRAFT).is_some_and(|rest| is_a_runs(rest) || is_our_name(rest))
}

/// Whether `path` has a manifest of any release.
fn is_checkpoint(path: &Path) -> bool {
    matches!(Manifest::read(path), Ok(_) | Err(Flaw::Newer(_)))
}

impl Folder {
    pub(crate) fn new(root: PathBuf, keep: usize) -> Self {
        Self { root, keep }
    }

    pub(super) fn keeping_at_least(&self, keep: usize) -> Self {
        Self::new(self.root.clone(), self.keep.max(keep))
    }

    pub(crate) fn newest_step(&self) -> Option<u64> {
        Some(parse_name(self.list().ok()?.last()?)?.0)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// The checkpoints' names, oldest first. Damaged ones are among them.
    pub(crate) fn list(&self) -> Result<Vec<String>, String> {
        let mut names = names_in(&self.root).map_err(|error| error.to_string())?;
        // A folder that cannot be read may be a checkpoint, so that is an error.
        let has = |name: &str, file: &str| self.path(name).join(file).try_exists().unwrap_or(true);
        names.retain(|name| {
            if is_our_name(name) {
                self.path(name).is_dir() && (has(name, manifest::NAME) || has(name, &manifest::file_name(0)))
            } else {
                parse_name(name).is_some() && is_checkpoint(&self.path(name))
            }
        });
        names.sort_by_key(|name| parse_name(name));
        Ok(names)
    }

    /// Sets damaged checkpoints aside, removes dead drafts, and returns a name for this run.
    pub(crate) fn prepare(&self, damaged: &[&String]) -> Result<String, String> {
        let run = unique_name();
        let tidy = || {
            for name in damaged {
                fs::rename(self.path(name), self.path(&format!("damaged-{name}-{run}")))?;
            }
            let drafts = names_in(&self.root)?.into_iter().filter(|name| is_draft_name(name));
            drafts.map(|name| self.path(&name)).try_for_each(fs::remove_dir_all)
        };
        tidy().map_err(|error: io::Error| error.to_string())?;
        Ok(run)
    }

    pub(super) fn draft_path(&self, name: &str) -> PathBuf {
        self.path(&format!("{DRAFT}{name}"))
    }

    /// Frees the space of a draft that will not be admitted.
    pub(crate) fn discard(&self, draft: &str) {
        let _ = fs::remove_dir_all(self.draft_path(draft));
    }

    /// Gives a whole draft its name, and returns the checkpoints before it.
    pub(super) fn admit(&self, draft: &Path, step: u64) -> io::Result<Vec<String>> {
        sync(draft)?;
        let older = self.list().map_err(io::Error::other)?;
        let last = older.iter().flat_map(|name| parse_name(name)).rfind(|(saved, _)| *saved == step);
        let mut names = (last.map_or(0, |(_, repeat)| repeat + 1)..).map(|repeat| name_of((step, repeat)));
        let free =
            names.find(|name| self.path(name).symlink_metadata().is_err()).expect("numbers do not end");
        fs::rename(draft, self.path(&free))?;
        Ok(older)
    }

    /// Makes the checkpoint that was just admitted durable, and then removes those of the `older` that are too old.
    pub(super) fn prune(&self, mut older: Vec<String>) -> io::Result<()> {
        sync(&self.root)?;
        older.retain(|name| is_our_name(name) && !self.path(name).is_symlink());
        older.iter().rev().skip(self.keep - 1).try_for_each(|name| self.remove(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.path(name);
        let Ok(manifest) = Manifest::read(&path) else { return Ok(()) };
        let ours: Vec<_> =
            manifest.all_files().map(|(name, _)| name).chain([manifest::NAME.into()]).collect();
        let present = names_in(&path)?;
        if present.iter().any(|file| !ours.contains(file)) {
            let mut ours = ours.iter().filter(|file| present.contains(file));
            return ours.try_for_each(|file| fs::remove_file(path.join(file)));
        }
        // Renamed first, so that a kill cannot leave half a checkpoint under its name.
        let doomed = self.draft_path(name);
        fs::rename(path, &doomed).and_then(|()| fs::remove_dir_all(&doomed))
    }

    /// Refuses a path that is itself a checkpoint, where the folder of checkpoints is wanted.
    pub(crate) fn check(&self) -> Result<(), String> {
        if !is_checkpoint(&self.root) {
            return Ok(());
        }
        let parent = std::path::absolute(&self.root).map_err(|error| error.to_string())?;
        Err(format!(
            "this is one checkpoint, not a folder of them: use {}, after moving any newer ones out of it",
            parent.parent().unwrap_or(&parent).display()
        ))
    }

    /// A folder inside this one that has checkpoints.
    pub(crate) fn nested(&self) -> Option<PathBuf> {
        let mut inside = names_in(&self.root).ok()?.into_iter().map(|name| Self::new(self.path(&name), 1));
        inside.find(|folder| folder.list().is_ok_and(|names| !names.is_empty())).map(|folder| folder.root)
    }
}
