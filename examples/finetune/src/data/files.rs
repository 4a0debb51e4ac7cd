//! Finds the files that the flags name, and opens each by its format.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use walkdir::{DirEntry, WalkDir};

use super::example::Emit;
use super::{json, parquet, text};
use crate::args::Args;

/// The first bytes of each kind of file.
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const PARQUET: &[u8] = b"PAR1";
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF16_MARKS: [&[u8]; 2] = [b"\xff\xfe", b"\xfe\xff"];

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// Each file is one document.
    Text,
    /// JSON Lines, or a JSON array of records.
    #[value(alias = "jsonl")]
    Json,
}

/// One of the paths after a flag.
pub struct Input {
    pub path: PathBuf,
    pub files: Vec<DataFile>,
}

pub struct DataFile {
    pub path: PathBuf,
    pub bytes: u64,
    /// `None` for a file that is taken as text unless it holds records.
    pub format: Option<Format>,
}

/// The files of `paths`. Those of `others` are left out of folders, and so is what the run writes.
pub fn list(paths: &[PathBuf], args: &Args, others: &[Input]) -> Result<Vec<Input>> {
    let others = others.iter().flat_map(|input| &input.files).map(|file| &file.path);
    let taken: Vec<_> = others.chain([&args.out]).flat_map(|path| path.canonicalize()).collect();
    let is_taken = |path: &Path| path.canonicalize().is_ok_and(|path| taken.contains(&path));
    let input = |path: &PathBuf| {
        let files = if path.is_dir() { in_folder(path, is_taken)? } else { vec![path.clone()] };
        ensure!(!files.is_empty(), "{} has no files to read", path.display());
        ensure!(!is_taken(&files[0]), "{} is given both to train on and as --validation", path.display());
        let files = files.into_iter().map(|file| DataFile::new(file, args.format)).collect::<Result<_>>()?;
        Ok(Input { path: path.clone(), files })
    };
    paths.iter().map(input).collect()
}

/// A folder's files by name, without hidden ones. A `README.md` beside records describes them, and is left out too.
fn in_folder(folder: &Path, is_taken: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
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

enum Kind {
    Json,
    Parquet,
    Table,
    Other,
}

/// The format of the last known extension, so `a.jsonl.gz` and `a.jsonl.00` are JSON.
fn kind_by_name(path: &Path) -> Kind {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let kinds = name.split('.').skip(1).filter_map(|extension| match extension {
        "json" | "jsonl" | "ndjson" | "jl" => Some(Kind::Json),
        "parquet" => Some(Kind::Parquet),
        "csv" | "tsv" => Some(Kind::Table),
        "txt" | "md" => Some(Kind::Other),
        _ => None,
    });
    kinds.last().unwrap_or(Kind::Other)
}

impl DataFile {
    fn new(path: PathBuf, format: Option<Format>) -> Result<Self> {
        let name = path.display();
        let metadata = path.metadata().with_context(|| format!("could not read {name}"))?;
        ensure!(metadata.is_file(), "{name} is not a regular file");
        let format = match (format, kind_by_name(&path)) {
            (Some(_), _) => format,
            (None, Kind::Json) => Some(Format::Json),
            (None, Kind::Table) => {
                bail!(
                    "{name} is a table: convert it to JSON Lines or Parquet, or give --format text to train on it as it is"
                )
            }
            (None, Kind::Parquet | Kind::Other) => None,
        };
        Ok(Self { path, bytes: metadata.len(), format })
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
        ensure!(
            !start.starts_with(LFS_POINTER),
            "{name} is a Git LFS pointer, not the file itself: run `git lfs pull`"
        );
        ensure!(!matches!(kind_by_name(&self.path), Kind::Parquet), "{name} is not a Parquet file");
        let is_wide = UTF16_MARKS.iter().any(|mark| start.starts_with(mark))
            || start.iter().take(4).any(|byte| *byte == 0);
        ensure!(!is_wide, "{name} is not UTF-8 text, but perhaps UTF-16: save it as UTF-8");
        let mark = if start.starts_with(UTF8_MARK) { UTF8_MARK.len() } else { 0 };
        ensure!(
            self.format.is_some() || !json::is_start_of_records(&start[mark..]),
            "{name} looks like JSON: give --format json, or --format text to train on it as it is"
        );
        reader.consume(mark);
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
    } else if start.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(stored)?)
    } else {
        Box::new(stored)
    }))
}
