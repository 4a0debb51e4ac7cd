//! Reads CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) in their binary format.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Images;

const PIXELS: usize = 3 * 32 * 32;

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Edition {
    Cifar10,
    Cifar100,
}

impl Edition {
    pub(super) fn archive(self) -> &'static str {
        if self == Self::Cifar10 { "cifar-10-binary.tar.gz" } else { "cifar-100-binary.tar.gz" }
    }

    fn folder(self) -> &'static str {
        if self == Self::Cifar10 { "cifar-10-batches-bin" } else { "cifar-100-binary" }
    }

    /// The test file is the last.
    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Cifar10 => &[
                "data_batch_1.bin",
                "data_batch_2.bin",
                "data_batch_3.bin",
                "data_batch_4.bin",
                "data_batch_5.bin",
                "test_batch.bin",
            ],
            Self::Cifar100 => &["train.bin", "test.bin"],
        }
    }

    /// How many values each of a record's label bytes can take. The last is the one to learn.
    fn labels(self) -> &'static [usize] {
        if self == Self::Cifar10 { &[10] } else { &[20, 100] }
    }

    /// The folder or archive at or under `place` that has some of this edition.
    pub(super) fn locate(self, place: &Path) -> Option<PathBuf> {
        let has_files = |folder: &PathBuf| self.files().iter().any(|name| folder.join(name).exists());
        let folder = [place.into(), place.join(self.folder())].into_iter().find(has_files);
        folder.or([place.into(), place.join(self.archive())]
            .into_iter()
            .find(|archive: &PathBuf| archive.is_file()))
    }
}

/// The training and test sets at `place`, of the `wanted` edition or else whichever is there.
pub(super) fn read(place: &Path, wanted: Option<Edition>) -> Result<[Images; 2]> {
    ensure!(place.exists(), "{} does not exist: check --data, or add --download", place.display());
    let editions = wanted.map_or(vec![Edition::Cifar10, Edition::Cifar100], |edition| vec![edition]);
    let source = editions.iter().find_map(|edition| edition.locate(place)).unwrap_or(place.into());
    let is_wanted = |name: &str| editions.iter().any(|edition| edition.files().contains(&name));
    let files =
        if source.is_dir() { read_folder(&source, is_wanted)? } else { read_archive(&source, is_wanted)? };

    let Some(edition) =
        editions.iter().find(|edition| edition.files().iter().any(|name| files.contains_key(*name)))
    else {
        let is_python = |name: &String| {
            ["data_batch_1", "meta"].contains(&&name[..]) || name.ends_with("-py") || name.contains("-python")
        };
        if files.keys().any(is_python) {
            bail!(
                "{} is the Python edition of CIFAR, made of pickles: get the binary version, or add --download",
                source.display()
            );
        }
        bail!(
            "{} has neither data_batch_1.bin (CIFAR-10) nor train.bin (CIFAR-100): check --data, or add --download",
            source.display()
        );
    };
    let names = edition.files();
    let mut sets = [(); 2].map(|()| Images::new([3, 32, 32], edition.labels()[edition.labels().len() - 1]));
    let longest = names[..names.len() - 1].iter().flat_map(|name| files.get(*name)).map(Vec::len).max();
    for (position, name) in names.iter().enumerate() {
        let path = source.join(name);
        let is_test = position == names.len() - 1;
        let bytes = files.get(*name).with_context(|| format!("{} is missing", path.display()))?;
        append(&mut sets[usize::from(is_test)], bytes, edition.labels())
            .with_context(|| format!("{} is damaged", path.display()))?;
        ensure!(
            is_test || Some(bytes.len()) == longest,
            "{} is cut: it is shorter than the other training files",
            path.display()
        );
    }
    let sizes = sets.each_ref().map(|set| set.labels.len());
    if sizes != [50_000, 10_000] {
        let _ = writeln!(
            std::io::stderr(),
            "note: {} has {} training and {} test images, where CIFAR has 50000 and 10000",
            source.display(),
            sizes[0],
            sizes[1]
        );
    }
    Ok(sets)
}

fn append(set: &mut Images, bytes: &[u8], labels: &[usize]) -> Result<()> {
    let size = labels.len() + PIXELS;
    ensure!(!bytes.is_empty(), "it is empty");
    ensure!(
        bytes.len().is_multiple_of(size),
        "its {} bytes are not a whole number of {size}-byte records",
        bytes.len()
    );
    for (number, record) in bytes.chunks(size).enumerate() {
        for (label, classes) in record.iter().zip(labels) {
            ensure!(
                usize::from(*label) < *classes,
                "record {number} has the label {label}, but there are {classes} classes"
            );
        }
        set.labels.push(record[labels.len() - 1]);
        set.pixels.extend_from_slice(&record[labels.len()..]);
    }
    Ok(())
}

/// Every entry's name, with the contents of those that are wanted.
type Files = BTreeMap<String, Vec<u8>>;

fn read_folder(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Files> {
    let mut files = Files::new();
    for entry in folder.read_dir().with_context(|| format!("could not list {}", folder.display()))? {
        let (path, name) =
            entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        let bytes = if is_wanted(&name) { std::fs::read(&path) } else { Ok(Vec::new()) };
        files.insert(name, bytes.with_context(|| format!("could not read {}", path.display()))?);
    }
    Ok(files)
}

/// Nothing is unpacked to disk.
fn read_archive(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Files> {
    let read = || {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(path)?));
        let mut files = Files::new();
        for entry in archive.entries()? {
            let mut entry = entry?;
            let mut bytes = Vec::new();
            let name = entry.path()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if is_wanted(&name) {
                entry.read_to_end(&mut bytes)?;
            }
            files.insert(name, bytes);
        }
        // The gzip checksum comes last.
        std::io::copy(&mut archive.into_inner(), &mut std::io::sink())?;
        anyhow::Ok(files)
    };
    read().with_context(|| format!("{} is not a whole .tar.gz", path.display()))
}
