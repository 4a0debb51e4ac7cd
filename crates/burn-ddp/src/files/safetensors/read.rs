//! Opens and checks safetensors files, and has a model read each of their tensors when it needs it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{BoolStore, DType, Device, Tensor, TensorData};
use burn_ddp_kernels::{AnyTensor, lacks_dtype};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::CHUNK;
use super::names::{Item, Place};
use crate::error::{DdpError, Result};
use crate::params::walk::{declare_dtype, lift, without_values};
use crate::params::{Catalog, Entry, Role, Scales, discrete};
use crate::room;

/// Room for over 100,000 tensors. Parsing takes up to twenty times a header's size.
const MOST_HEADER_BYTES: u64 = 16 << 20;
/// As in NumPy.
const MOST_DIMENSIONS: usize = 64;
/// The entry of a header's metadata that has the scale of each LoRA adapter, as JSON.
pub(super) const SCALES: &str = "burn_ddp_lora_scales";
/// The most names of one kind that an error lists.
const MOST_LISTED: usize = 20;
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
    format: Dtype,
    shape: Vec<usize>,
}

impl Stored {
    fn dtype(&self) -> Option<DType> {
        DTYPES.iter().find(|(format, _)| *format == self.format).map(|(_, dtype)| *dtype)
    }

    /// The elements in `range`, as `shape`.
    fn read(&self, range: Range<usize>, shape: &[usize]) -> Result<TensorData, String> {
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
    if start.starts_with(LFS_POINTER) {
        return Err("it is a Git LFS pointer, not the file itself: run `git lfs pull`".into());
    }
    Ok(())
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

/// Matches the file's tensors to the model's. Floats are read at their first use.
pub(super) fn load_into<M: Module>(
    model: M,
    catalog: &Catalog,
    items: Vec<Item>,
    mut stored: BTreeMap<String, Stored>,
    keeps_frozen_dtype: bool,
) -> Result<M, String> {
    check_fit(&items, &stored)?;
    if catalog.device == Device::flex()
        && let Some(largest) = catalog.entries.iter().max_by_key(|entry| entry.bytes())
    {
        room::check(largest.bytes() as u64).map_err(|shortage| format!("`{}` {shortage}", largest.path))?;
    }
    let mut floats = BTreeMap::new();
    let mut others = discrete::read(&model);
    for item in items {
        let stored = stored.remove(&item.key).expect("none is missing");
        match item.place {
            Place::Float(index) => {
                let entry = &catalog[index];
                let kept =
                    stored.dtype().filter(|own| keeps_frozen_dtype && can_stay(entry, *own, &catalog.device));
                let dtype = kept.unwrap_or(entry.dtype);
                floats.insert(index, Source { stored, is_transposed: item.is_transposed, dtype });
            }
            Place::Discrete(index) => {
                others[index] =
                    stored.read(0..item.shape.iter().product(), &item.shape)?.convert_dtype(DType::I64);
            }
        }
    }
    Ok(discrete::write(model.map(&mut LazyLoad { next: 0, catalog, floats }), others))
}

/// Whether the fused layers can use this weight in the type that its file has.
fn can_stay(entry: &Entry, stored: DType, device: &Device) -> bool {
    let is_served = entry.is_in("Linear") || entry.is_in("Embedding");
    let is_half = matches!(stored, DType::BF16 | DType::F16);
    entry.role == Role::Frozen
        && entry.shape.len() == 2
        && is_served
        && is_half
        && !lacks_dtype(device, stored)
}

fn check_fit(items: &[Item], stored: &BTreeMap<String, Stored>) -> Result<(), String> {
    let mut missing = Vec::new();
    let mut misfits = Vec::new();
    let mut extra = BTreeMap::from_iter(stored);
    for Item { place, key, shape, .. } in items {
        let is_float = matches!(place, Place::Float(_));
        match extra.remove(key) {
            None => missing.push(format!("`{key}`")),
            Some(found) if found.shape != *shape => {
                misfits.push(format!("`{key}` is {:?} there, and {shape:?} is needed", found.shape));
            }
            Some(found) if found.dtype().is_none_or(|dtype| dtype.is_float() != is_float) => {
                let needed = if is_float { "F64, F32, F16 or BF16" } else { "an integer type" };
                misfits.push(format!("`{key}` is {} there, and {needed} is needed", found.format));
            }
            Some(_) => {}
        }
    }
    let extra = extra.keys().map(|key| format!("`{key}`")).collect();
    let kinds = [
        ("missing from the file", missing),
        ("not in the model", extra),
        ("of the wrong shape or type", misfits),
    ];
    let lines = kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(|(kind, names)| {
        let more = if names.len() > MOST_LISTED { ", and more" } else { "" };
        format!("\n  {} {kind}: {}{more}", names.len(), names[..names.len().min(MOST_LISTED)].join(", "))
    });
    match lines.collect::<String>() {
        lines if lines.is_empty() => Ok(()),
        lines => Err(format!("its tensors do not fit the model:{lines}")),
    }
}

struct Source {
    stored: Stored,
    is_transposed: bool,
    /// What the model gets.
    dtype: DType,
}

impl Source {
    /// Converts a few rows at a time, so that there is only one copy of the whole.
    fn read(&self, device: &Device) -> Result<AnyTensor, String> {
        let dtype = self.dtype;
        let rows = self.stored.shape[0];
        let columns = self.stored.shape[1..].iter().product::<usize>();
        burn_ddp_kernels::make_room(rows * columns * dtype.size());
        let shape = if self.is_transposed { [columns, rows] } else { [rows, columns] };
        let mut whole = Tensor::<2>::empty(shape, (device, dtype));
        if columns == 0 {
            return Ok(whole.into());
        }
        let step = CHUNK.div_ceil(columns);
        for start in (0..rows).step_by(step) {
            let end = rows.min(start + step);
            let data = self.stored.read(start * columns..end * columns, &[end - start, columns])?;
            let chunk = Tensor::<2>::from_data(data, (device, dtype));
            whole = if self.is_transposed {
                whole.slice_assign([0..columns, start..end], chunk.transpose())
            } else {
                whole.slice_assign([start..end, 0..columns], chunk)
            };
        }
        Ok(whole.into())
    }
}

struct LazyLoad<'a> {
    next: usize,
    catalog: &'a Catalog,
    floats: BTreeMap<usize, Source>,
}

impl ModuleMapper for LazyLoad<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let entry = self.catalog[self.next].clone();
        let source = self.floats.remove(&self.next);
        self.next += 1;
        let Some(source) = source else { return param };
        let device = param.lazy_device();
        let dtype = source.dtype;
        let twin = without_values(&param);
        let read = move |device: &Device, trains: bool| {
            let read = source.read(&device.clone().without_autodiff());
            let whole = read.unwrap_or_else(|reason| panic!("{reason}")).reshape(&entry.shape).typed();
            lift(whole, Tensor::<1>::empty([1], device).into_dispatch().autodiff).set_require_grad(trains)
        };
        let zeros = Tensor::<D>::zeros([1; D], &device);
        // The new parameter keeps the old one's conversions to and from Burn's records, and declares the shape that
        // it has in a record.
        let trains = twin.clone().train().is_require_grad();
        let (id, old, loading) = twin.consume();
        let saving = loading.clone();
        let shape = loading.on_save(zeros.expand(old.shape())).shape();
        Param::uninitialized(id, read, device, trains, shape)
            .load_mapper(move |tensor| declare_dtype(loading.on_load(tensor), dtype))
            .save_mapper(move |tensor| saving.on_save(tensor))
    }
}
