//! Finds the files that a path stands for, and opens each by its format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use walkdir::{DirEntry, WalkDir};

use super::{json, parquet, text};
use crate::record::Emit;

/// The first bytes of each kind of file.
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const PARQUET: &[u8] = b"PAR1";
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// `pzstd` starts with a frame that is to be skipped.
const ZSTD_SKIPPED: &[u8] = b"\x50\x2a\x4d\x18";
/// Those of the formats that are not read, each with its cure.
const OTHERS: [(&[u8], &str); 4] = [
    (b"BZh91AY", "is under bzip2: unpack it"),
    (b"\xfd7zXZ", "is under xz: unpack it"),
    (b"PK\x03\x04", "is a zip archive, or a workbook: unpack it, or save it as JSON Lines"),
    (b"\xff\xff\xff\xff", "is an Arrow stream, as `save_to_disk` writes: use `to_parquet`"),
];
/// What Windows leaves in folders.
const LITTER: [&str; 2] = ["desktop.ini", "Thumbs.db"];
/// What `datasets` and the Hub keep beside records.
const DESCRIPTIONS: [&str; 5] =
    ["dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json", "croissant.json"];

/// How a file that is not Parquet is read.
#[derive(Debug, Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Each file is one document.
    Text,
    /// JSON Lines, or a JSON array of records.
    #[serde(alias = "jsonl")]
    Json,
}
burn_ddp_common::from_names!(Format);

/// One of the paths that the program has given.
pub struct Input {
    pub path: PathBuf,
    pub files: Vec<DataFile>,
}

pub struct DataFile {
    pub path: PathBuf,
    pub bytes: u64,
    /// `None` for a file that is taken as text unless it holds records.
    pub format: Option<Format>,
    /// False for a file that only lies beside records, such as a licence or a backup.
    pub is_data: bool,
}

impl Input {
    pub fn data(&self) -> impl Iterator<Item = &DataFile> {
        self.files.iter().filter(|file| file.is_data)
    }
}

/// The files of `paths`. Those of `others` are left out of folders, and so is what the run writes.
pub fn list(paths: &[PathBuf], format: Option<Format>, out: &Path, others: &[Input]) -> Result<Vec<Input>> {
    let others = others.iter().flat_map(Input::data).map(|file| &file.path);
    let taken: Vec<_> =
        others.map(PathBuf::as_path).chain([out]).flat_map(|path| path.canonicalize()).collect();
    let is_taken = |path: &Path| path.canonicalize().is_ok_and(|path| taken.contains(&path));
    let input = |path: &PathBuf| {
        let files = if path.is_dir() { in_folder(path, is_taken)? } else { vec![path.clone()] };
        ensure!(!files.is_empty(), "{} has no files to read", path.display());
        ensure!(!is_taken(&files[0]), "{} is given both to train on and to evaluate on", path.display());
        let has_records = files.iter().any(|file| holds_records(file));
        let is_data = |file: &Path| match (path.is_dir(), has_records) {
            (true, true) => holds_records(file),
            (true, false) => !LITTER.iter().chain(&DESCRIPTIONS).any(|name| file.ends_with(name)),
            (false, _) => true,
        };
        let open = |file: PathBuf| DataFile::new(is_data(&file), file, format);
        Ok(Input { path: path.clone(), files: files.into_iter().map(open).collect::<Result<_>>()? })
    };
    paths.iter().map(input).collect()
}

/// A folder's files by name, without hidden ones and those of runs' folders.
/// A `README.md` beside records describes them, and is left out too.
fn in_folder(folder: &Path, is_taken: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let is_taken = |path: &Path| {
        is_taken(path) || path.join("base.json").exists() && path.join("metrics.jsonl").exists()
    };
    let is_wanted = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.') && !is_taken(entry.path())
    };
    let mut files = Vec::new();
    for entry in
        WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_wanted)
    {
        let entry = entry?;
        if !entry.file_type().is_dir() {
            files.push(entry.into_path());
        }
    }
    if files.iter().any(|file| matches!(kind_by_name(file), Kind::Json | Kind::Parquet)) {
        files.retain(|file| !file.ends_with("README.md"));
    }
    Ok(files)
}

/// Whether a name ends as those of records do, apart from a compression's suffix or a part's number.
fn holds_records(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_suffix =
        |part: &&str| ["gz", "zst", "zstd"].contains(part) || part.chars().all(|sign| sign.is_ascii_digit());
    let last = name.split('.').skip(1).filter(|part| !is_suffix(part)).last();
    matches!(last.and_then(kind_of), Some(Kind::Json | Kind::Parquet)) && !DESCRIPTIONS.contains(&&*name)
}

enum Kind {
    Json,
    Parquet,
    Table,
    Other,
}

/// The format of the last known extension, so `a.jsonl.gz` and `a.jsonl.00` are JSON.
fn kind_by_name(path: &Path) -> Kind {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.').skip(1).filter_map(kind_of).last().unwrap_or(Kind::Other)
}

fn kind_of(extension: &str) -> Option<Kind> {
    match extension {
        "json" | "jsonl" | "ndjson" | "jl" => Some(Kind::Json),
        "parquet" => Some(Kind::Parquet),
        "csv" | "tsv" => Some(Kind::Table),
        "txt" | "md" => Some(Kind::Other),
        _ => None,
    }
}

impl DataFile {
    fn new(is_data: bool, path: PathBuf, format: Option<Format>) -> Result<Self> {
        let name = path.display();
        let metadata = path.metadata().with_context(|| format!("could not read {name}"))?;
        ensure!(metadata.is_file() || !is_data, "{name} is not a regular file");
        let format = match (format, kind_by_name(&path)) {
            (Some(_), _) => format,
            (None, Kind::Json) => Some(Format::Json),
            (None, Kind::Table) if is_data => {
                bail!(
                    "{name} is a table: convert it to JSON Lines or Parquet, or give --format text to train on it as it is"
                )
            }
            (None, _) => None,
        };
        Ok(Self { path, bytes: metadata.len(), format, is_data })
    }

    /// Emits the file's examples in order, and advances `bar` by the file's size.
    pub fn read<'f>(&'f self, bar: &ProgressBar, emit: Emit<'_, 'f>) -> Result<()> {
        let name = self.path.display();
        let failed = || format!("could not read {name}");
        let file = File::open(&self.path).with_context(failed)?;
        let mut stored = BufReader::new(file);
        if stored.fill_buf().with_context(failed)?.starts_with(PARQUET) {
            return parquet::read(stored.into_inner(), &self.path, &bar_share(bar, self.bytes), emit);
        }
        let mut reader = unpacked(bar.wrap_read(stored)).with_context(failed)?;
        let start = reader.fill_buf().with_context(failed)?;
        if start.starts_with(PARQUET) {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut reader, &mut copy).and_then(|_| copy.rewind()).with_context(failed)?;
            return parquet::read(copy, &self.path, &|_| (), emit);
        }
        if let Some((_, cure)) = OTHERS.iter().find(|(magic, _)| start.starts_with(magic)) {
            bail!("{name} {cure}");
        }
        ensure!(
            !start.starts_with(LFS_POINTER),
            "{name} is a Git LFS pointer, not the file itself: run `git lfs pull`"
        );
        ensure!(!matches!(kind_by_name(&self.path), Kind::Parquet), "{name} is not a Parquet file");
        let mut reader =
            BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(reader));
        let mut start = Vec::new();
        reader.by_ref().take(64).read_to_end(&mut start).with_context(failed)?;
        let is_wide = start.iter().take(4).any(|byte| *byte == 0);
        ensure!(!is_wide, "{name} is not UTF-8 text, but perhaps UTF-16 without its mark: save it as UTF-8");
        ensure!(
            self.format.is_some() || !json::is_start_of_records(&start),
            "{name} looks like JSON: give --format json, or --format text to train on it as it is"
        );
        let reader = start.as_slice().chain(reader);
        match self.format {
            Some(Format::Json) => json::read(reader, &self.path, emit),
            _ => text::read(reader, &self.path, emit),
        }
    }
}

/// Gives a function that sets how much of a file of `bytes` has been read.
fn bar_share(bar: &ProgressBar, bytes: u64) -> impl Fn(f64) {
    let start = bar.position();
    move |share| bar.set_position(start + (share * bytes as f64) as u64)
}

fn unpacked<'a>(mut stored: impl BufRead + 'a) -> io::Result<BufReader<Box<dyn Read + 'a>>> {
    let start = stored.fill_buf()?;
    Ok(BufReader::new(if start.starts_with(GZIP) {
        Box::new(MultiGzDecoder::new(stored))
    } else if start.starts_with(ZSTD) || start.starts_with(ZSTD_SKIPPED) {
        Box::new(zstd::Decoder::with_buffer(stored)?)
    } else {
        Box::new(stored)
    }))
}
