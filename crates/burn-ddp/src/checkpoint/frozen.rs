//! Frozen weights are written once. Later checkpoints get hard links to those files, so each stays complete in
//! itself, and the file system keeps the bytes for as long as any needs them.
//!
//! With links instead of a shared folder, a checkpoint can be copied or deleted alone, and no count of references can
//! go wrong in a crash.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::manifest::{Checksum, Manifest, frozen_name};

/// What a save does about its replicas' frozen weights.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FrozenWeights {
    /// For each replica that has any, a number that changes whenever they do.
    pub(crate) stamps: Vec<Option<u64>>,
    /// The files that the draft already has.
    pub(super) linked: Vec<Checksum>,
}

impl FrozenWeights {
    pub(crate) fn unlinked(stamps: Vec<Option<u64>>) -> Self {
        Self { stamps, linked: Vec::new() }
    }

    /// Links the newest checkpoint's files into the draft, if they hold these weights and the file system can.
    pub(crate) fn link(folder: &Folder, draft: &str, stamps: Vec<Option<u64>>) -> Self {
        let link = || {
            let newest = folder.path(folder.list().ok()?.last()?);
            let manifest = Manifest::read(&newest).ok()?;
            let is_same = manifest.replicas().iter().map(|run| run.frozen_stamp).eq(stamps.iter().copied());
            let files = manifest.run.frozen_files;
            (is_same && link_all(&files, &newest, &folder.draft_path(draft)).is_some()).then_some(files)
        };
        Self { linked: link().unwrap_or_default(), stamps }
    }

    pub(crate) fn must_be_written(&self) -> bool {
        self.linked.is_empty() && self.stamps.iter().any(Option::is_some)
    }
}

/// Leaves no link behind if one fails, since writing to it would change the older checkpoints.
fn link_all(files: &[Checksum], from: &Path, draft: &Path) -> Option<()> {
    let link = |(number, expected): (usize, &Checksum)| {
        let file = from.join(frozen_name(number));
        (file.metadata().ok()?.len() == expected.bytes).then_some(())?;
        fs::hard_link(file, draft.join(frozen_name(number))).ok()
    };
    fs::create_dir_all(draft).ok()?;
    let linked = files.iter().enumerate().try_for_each(link);
    if linked.is_none() {
        let _ = fs::remove_dir_all(draft);
    }
    linked
}
