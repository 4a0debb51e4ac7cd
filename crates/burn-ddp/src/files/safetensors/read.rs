//! Opens safetensors files, says what is wrong with one that is not whole, and reads parts of tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::{DdpError, Result};
use crate::params::Scales;

/// Room for over 100,000 tensors. Parsing takes up to twenty times a header's size.
const MOST_HEADER_BYTES: u64 = 16 << 20;
/// As in NumPy.
const MOST_DIMENSIONS: usize = 64;
/// The entry of a header's metadata that has the scale of each LoRA adapter, as JSON.
pub(super) const SCALES: &str = "burn_ddp_lora_scales";
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// The dtypes that both Burn and the format have.
pub(super) const DTYPES: [(Dtype, DType); 13] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::I64, DType::I64),
    (Dtype::I32, DType::I32),
    (Dtype::I16, DType::I16),
    (Dtype::I8, DType::I8),
    (Dtype::U64, DType::U64),
    (Dtype::U32, DType::U32),
    (Dtype::U16, DType::U16),
    (Dtype::U8, DType::U8),
    (Dtype::BOOL, DType::Bool(BoolStore::Native)),
];

/// A tensor in an open file, which may be renamed or removed meanwhile.
pub(super) struct Stored {
    file: Arc<(PathBuf, File)>,
    offset: u64,
    pub(super) format: Dtype,
    pub(super) shape: Vec<usize>,
}

impl Stored {
    pub(super) fn dtype(&self) -> Option<DType> {
        DTYPES.iter().find(|(format, _)| *format == self.format).map(|(_, dtype)| *dtype)
    }

    /// The elements in `range`, as `shape`.
    pub(super) fn read(&self, range: Range<usize>, shape: &[usize]) -> Result<TensorData, String> {
        let (path, file) = &*self.file;
        let dtype = self.dtype().expect("the dtype was checked");
        let mut bytes = vec![0; range.len() * dtype.size()];
        file.read_exact_at(&mut bytes, self.offset + (range.start * dtype.size()) as u64)
            .map_err(|error| format!("could not read {}: {error}", path.display()))?;
        // Any byte is a valid u8, but not a valid bool.
        Ok(TensorData::from_bytes_vec(bytes, shape.to_vec(), if dtype.is_bool() { DType::U8 } else { dtype }))
    }
}

#[derive(Default)]
pub(super) struct Files {
    pub(super) tensors: BTreeMap<String, Stored>,
    pub(super) scales: Scales,
}

/// A file, an index's files, or a folder's model.
pub(super) fn open(path: &Path) -> Result<Files> {
    let named = |path: &Path| {
        let path = path.to_owned();
        move |reason: String| DdpError::checkpoint(path, reason)
    };
    let path = if path.is_dir() { model_in(path).map_err(named(path))? } else { path.to_owned() };
    let is_index = path.extension().is_some_and(|extension| extension == "json");
    let files = if is_index { listed_in(&path).map_err(named(&path))? } else { vec![path] };
    let mut all = Files::default();
    for file in &files {
        let Files { tensors, scales } = open_one(file).map_err(named(file))?;
        all.scales.extend(scales);
        for (key, stored) in tensors {
            if let Some(other) = all.tensors.insert(key.clone(), stored) {
                return Err(named(file)(format!("`{key}` is also in {}", other.file.0.display())));
            }
        }
    }
    Ok(all)
}

fn model_in(folder: &Path) -> Result<PathBuf, String> {
    let mut paths =
        ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name)).into_iter();
    paths
        .find(|path| path.exists())
        .ok_or("it has neither model.safetensors nor model.safetensors.index.json".into())
}

fn refuse_pointer(start: &[u8]) -> Result<(), String> {
    match start.starts_with(LFS_POINTER) {
        true => Err("it is a Git LFS pointer, not the file itself: run `git lfs pull`".into()),
        false => Ok(()),
    }
}

fn listed_in(index: &Path) -> Result<Vec<PathBuf>, String> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let mut json = Vec::new();
    let read = File::open(index).and_then(|file| file.take(MOST_HEADER_BYTES).read_to_end(&mut json));
    read.map_err(|error| error.to_string())?;
    refuse_pointer(&json)?;
    let json = burn_ddp_common::text::decode(&json).map_err(|_| "it is not UTF-8 text")?;
    let Index { weight_map } = serde_json::from_str(json)
        .map_err(|error| format!("it is not an index of safetensors files: {error}"))?;
    Ok(BTreeSet::from_iter(weight_map.into_values()).iter().map(|name| index.with_file_name(name)).collect())
}

fn open_one(path: &Path) -> Result<Files, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let (data_start, header) = read_header(&file)?;
    let file = Arc::new((path.to_owned(), file));
    let stored = header.tensors().into_iter().map(|(key, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        // Burn has no tensors without a dimension.
        let shape = if info.shape.is_empty() { vec![1] } else { info.shape.clone() };
        (key, Stored { file: file.clone(), offset, format: info.dtype, shape })
    });
    let scales = header.metadata().as_ref().and_then(|metadata| metadata.get(SCALES));
    let scales = scales.map_or(Ok(Scales::new()), |json| serde_json::from_str(json));
    Ok(Files {
        tensors: stored.collect(),
        scales: scales.map_err(|error| format!("its `{SCALES}` is damaged: {error}"))?,
    })
}

/// Limits the number of dimensions before the header is parsed, since parsing takes many times the header's size in
/// memory.
fn check_dimensions(header: &[u8]) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Shaped {
        #[serde(default)]
        shape: Vec<IgnoredAny>,
    }
    let entries: BTreeMap<String, Shaped> = serde_json::from_slice(header).unwrap_or_default();
    match entries.iter().find(|(_, entry)| entry.shape.len() > MOST_DIMENSIONS) {
        Some((key, Shaped { shape })) => {
            Err(format!("`{key}` has {} dimensions, and the limit is {MOST_DIMENSIONS}", shape.len()))
        }
        None => Ok(()),
    }
}

/// Where the tensors start, and what they are.
fn read_header(file: &File) -> Result<(u64, Metadata), String> {
    let len = file.metadata().map_err(|error| error.to_string())?.len();
    let mut start = Vec::new();
    file.take(LFS_POINTER.len() as u64).read_to_end(&mut start).map_err(|error| error.to_string())?;
    refuse_pointer(&start)?;
    let cut = |needed: u64| format!("it is cut short, at {len} of at least {needed} bytes: fetch it again");
    let Some((size, [first, ..])) = start.split_first_chunk() else { return Err(cut(10)) };
    let size = u64::from_le_bytes(*size);
    if size > u32::MAX.into() || *first != b'{' {
        return Err("it is not a safetensors file".into());
    }
    if size > MOST_HEADER_BYTES {
        return Err(format!("its header has {size} bytes, and the limit is {} MiB", MOST_HEADER_BYTES >> 20));
    }
    let data_start = 8 + size;
    if data_start > len {
        return Err(cut(data_start));
    }
    let mut json = vec![0; size as usize];
    file.read_exact_at(&mut json, 8).map_err(|error| error.to_string())?;
    check_dimensions(&json)?;
    let header: Metadata =
        serde_json::from_slice(&json).map_err(|error| format!("its header is damaged: {error}"))?;
    match data_start.saturating_add(header.data_len() as u64) {
        end if end > len => Err(cut(end)),
        end if end < len => Err(format!("it is damaged: {} bytes follow its last tensor", len - end)),
        _ => Ok((data_start, header)),
    }
}
