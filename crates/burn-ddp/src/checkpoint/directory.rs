//! Which files hold each tensor, so that a rank opens only those with its elements.
//!
//! Each rank looks into its share of the files, and their findings are merged.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use burn_ddp_allreduce::internal::Merge;
use burn_pack::Reader;
use serde::{Deserialize, Serialize};

use super::manifest::Manifest;
use super::pieces::{EXTRA, Name, POWER_SGD};

/// Which files hold each tensor. The key is a replica, a path, and the number of the first file of a kind, ordinary
/// or frozen. The value is the first and the last file of that kind with a piece of the tensor.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Directory(BTreeMap<(usize, String, usize), (usize, usize)>);

impl Directory {
    /// Reads the headers of every `stride`th file, starting at number `first`.
    pub(crate) fn survey(
        checkpoint: &Path,
        manifest: &Manifest,
        first: usize,
        stride: usize,
    ) -> Result<Self, String> {
        let mut directory = Self::default();
        for (number, (file, _)) in manifest.all_files().enumerate().skip(first).step_by(stride) {
            let reader = Reader::from_file_exact(checkpoint.join(&file));
            let reader = reader.map_err(|error| format!("could not read {file}: {error}"))?;
            // Frozen weights may have been written by another number of ranks than the rest.
            let base = if number < manifest.files.len() { 0 } else { manifest.files.len() };
            for piece in reader.tensor_names().into_iter().chain(reader.scalars().keys().map(String::as_str))
            {
                let name = Name::parse(piece, &file)?;
                if ![EXTRA, POWER_SGD].iter().any(|kind| name.kind.starts_with(kind)) {
                    directory.add((name.replica, name.path.into(), base), (number - base, number - base));
                }
            }
        }
        Ok(directory)
    }

    fn add(&mut self, key: (usize, String, usize), (first, last): (usize, usize)) {
        let span = self.0.entry(key).or_insert((first, last));
        *span = (span.0.min(first), span.1.max(last));
    }

    /// The numbers of the files with `range` of a tensor of `len` elements, and with its optimizer's state.
    pub(super) fn files(
        &self,
        replica: usize,
        path: &str,
        len: usize,
        range: Range<usize>,
    ) -> impl Iterator<Item = usize> {
        let kinds = self.0.range((replica, path.into(), 0)..=(replica, path.into(), usize::MAX));
        kinds.flat_map(move |((.., base), (first, last))| {
            // One file has it all, or it was sliced evenly, and then the last slice is never empty.
            let file_of =
                |element: usize| if first == last { *first } else { ((element + 1) * (last + 1) - 1) / len };
            base + file_of(range.start)..=base + file_of(range.end - 1)
        })
    }
}

impl Merge for Directory {
    fn merge(mut self, later: Self) -> Self {
        later.0.into_iter().for_each(|(key, span)| self.add(key, span));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_is_looked_for_only_in_the_file_that_has_it() {
        for (len, writers) in (1..20).flat_map(|len| (1..9).map(move |writers| (len, writers))) {
            let slice = |file: usize| len * file / writers..len * (file + 1) / writers;
            let mut directory = Directory::default();
            for file in (0..writers).filter(|file| !slice(*file).is_empty()) {
                directory.add((0, "w".into(), 0), (file, file));
            }
            for (file, element) in
                (0..writers).flat_map(|file| slice(file).map(move |element| (file, element)))
            {
                assert_eq!(Vec::from_iter(directory.files(0, "w", len, element..element + 1)), [file]);
            }
        }
    }
}
