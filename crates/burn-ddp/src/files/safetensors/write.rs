//! Writes safetensors files, converting, transposing and merging a few rows at a time.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use burn::module::Module;
use burn::tensor::{DType, Tensor, TensorData};
use regex::Regex;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use super::names::{Item, Place};
use super::read::{DTYPES, SCALES};
use super::{CHUNK, Contents, SafetensorsConfig};
use crate::params::{Catalog, Fetch, discrete};

/// A model's values.
pub(super) struct Tensors<'a> {
    catalog: &'a Catalog,
    fetch: Fetch,
    discrete: Vec<TensorData>,
    dtype: Option<DType>,
    /// Whether adapters are added into their weights.
    merges: bool,
}

impl<'a> Tensors<'a> {
    pub(super) fn new<M: Module>(
        config: &SafetensorsConfig,
        model: &M,
        catalog: &'a Catalog,
        fetch: Fetch,
    ) -> Result<Self, String> {
        let merges = config.contents == Contents::Merged;
        if merges && let Some(entry) = catalog.foreign_reparameterization() {
            return Err(format!(
                "`{}` has a reparameterization other than LoRA, which cannot be merged: use `Contents::Separate`",
                entry.path
            ));
        }
        Ok(Self { catalog, fetch, discrete: discrete::read(model), dtype: config.dtype, merges })
    }

    pub(super) fn write(&self, mut items: Vec<Item>, file: &Path) -> Result<(), String> {
        // With the widest first, every tensor is aligned for readers that map the file.
        items.sort_by_key(|item| std::cmp::Reverse(self.dtype_of(item).size()));
        let header = self.header(&items)?;
        let failed = |error: io::Error| error.to_string();
        let mut file = BufWriter::new(File::create(file).map_err(failed)?);
        let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(failed);
        put(&(header.len() as u64).to_le_bytes())?;
        put(&header)?;
        for item in &items {
            match item.place {
                Place::Float(index) => self.write_float(item, index, &mut put)?,
                Place::Discrete(index) => put(self.discrete[index].as_bytes())?,
            }
        }
        file.flush().map_err(failed)
    }

    fn bytes(&self, item: &Item) -> usize {
        item.shape.iter().product::<usize>() * self.dtype_of(item).size()
    }

    fn dtype_of(&self, item: &Item) -> DType {
        match item.place {
            Place::Float(index) => self.dtype.unwrap_or(self.catalog[index].dtype),
            Place::Discrete(_) => DType::I64,
        }
    }

    fn header(&self, items: &[Item]) -> Result<Vec<u8>, String> {
        let mut tensors = Vec::new();
        let mut end = 0;
        for item in items {
            let dtype = self.dtype_of(item);
            let start = end;
            let Some((format, _)) = DTYPES.into_iter().find(|(_, known)| *known == dtype) else {
                return Err(format!(
                    "`{}` is {}, which the format lacks: set a `dtype`",
                    item.key,
                    dtype.name()
                ));
            };
            end += self.bytes(item);
            let info = TensorInfo { dtype: format, shape: item.shape.clone(), data_offsets: (start, end) };
            tensors.push((item.key.clone(), info));
        }
        // `transformers` asks for this entry.
        let metadata = Metadata::new(Some([("format".into(), "pt".into())].into()), tensors);
        let metadata = metadata.map_err(|error| error.to_string())?;
        let json = if self.merges || self.catalog.scales.is_empty() {
            serde_json::to_vec(&metadata)
        } else {
            // The crate's own map would give the two entries in another order each time.
            let mut header = json!(metadata);
            header["__metadata__"][SCALES] = json!(self.catalog.scales).to_string().into();
            serde_json::to_vec(&header)
        };
        let mut json = json.expect("plain data");
        json.resize(json.len().next_multiple_of(8), b' ');
        Ok(json)
    }

    fn write_float(
        &self,
        item: &Item,
        index: usize,
        put: &mut impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        let entry = &self.catalog[index];
        if entry.len() == 0 {
            return Ok(());
        }
        let as_stored = |matrix: Tensor<2>| if item.is_transposed { matrix.transpose() } else { matrix };
        let whole = (self.fetch)(index)?.reshape(&[entry.shape[0], entry.len() / entry.shape[0]]);
        let whole = as_stored(whole.typed());
        let scale = if self.merges { self.catalog.scales.get(&entry.path) } else { None };
        let change = scale.map(|scale| self.change(index, *scale, item.is_transposed)).transpose()?;
        let [rows, columns] = whole.dims();
        let step = CHUNK.div_ceil(columns);
        for range in (0..rows).step_by(step).map(|start| start..rows.min(start + step)) {
            let mut chunk = whole.clone().slice(range.clone());
            if let Some(change) = &change {
                let change = change(range);
                chunk = chunk.cast(change.dtype()) + change;
            }
            // The host converts, since not every GPU has bf16.
            let data = chunk.try_into_data().map(|data| data.convert_dtype(self.dtype_of(item)));
            put(data.map_err(|error| format!("the device failed: {error}"))?.as_bytes())?;
        }
        Ok(())
    }

    /// Gives rows, as they are stored, of what a weight's adapter adds to it.
    fn change(
        &self,
        index: usize,
        scale: f64,
        is_transposed: bool,
    ) -> Result<impl Fn(Range<usize>) -> Tensor<2>, String> {
        let wide = if self.catalog[index].dtype == DType::F64 { DType::F64 } else { DType::F32 };
        let factor = |offset: usize| Ok::<_, String>((self.fetch)(index + offset)?.cast(wide).typed::<2>());
        let a = factor(1)?;
        let b = factor(2)?;
        let (left, right) = if is_transposed { (b.transpose(), a.transpose()) } else { (a, b) };
        Ok(move |rows| left.clone().slice(rows).matmul(right.clone()) * scale)
    }
}

/// Writes files of at most `most_bytes`, such as `model-00001-of-00002.safetensors`, with an index.
///
/// A model that fits is the one `file`. Either form reweight_map the other, and the old model stays whole until the new
/// one is on the disk.
pub(super) fn in_parts(
    tensors: &Tensors,
    items: Vec<Item>,
    most_bytes: u64,
    file: &Path,
) -> Result<(), String> {
    let file = &std::path::absolute(file).map_err(|error| error.to_string())?;
    let total_bytes: usize = items.iter().map(|item| tensors.bytes(item)).sum();
    let mut parts = split(tensors, items, most_bytes);
    if parts.len() == 1 {
        crate::files::replace(file, |draft| tensors.write(parts.remove(0), draft))?;
        let removed = remove(&file.with_added_extension("index.json")).and_then(|()| remove_parts(file, &[]));
        return removed.map_err(|error| error.to_string());
    }
    let drafts = file.with_added_extension("drafts");
    let written = write_parts(tensors, parts, total_bytes, file, &drafts);
    let _ = fs::remove_dir_all(&drafts);
    written.map_err(|error| error.to_string())
}

/// A tensor that is larger than the limit has a file to itself.
fn split(tensors: &Tensors, items: Vec<Item>, most_bytes: u64) -> Vec<Vec<Item>> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut filled = 0;
    for item in items {
        let bytes = tensors.bytes(&item) as u64;
        if !part.is_empty() && filled + bytes > most_bytes {
            parts.push(std::mem::take(&mut part));
            filled = 0;
        }
        filled += bytes;
        part.push(item);
    }
    parts.push(part);
    parts
}

fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn write_parts(
    tensors: &Tensors,
    parts: Vec<Vec<Item>>,
    total_bytes: usize,
    file: &Path,
    drafts: &Path,
) -> io::Result<()> {
    let count = parts.len();
    let names = Vec::from_iter(
        (1..=count).map(|number| format!("{}-{number:05}-of-{count:05}.safetensors", stem(file))),
    );
    let mut weight_map = BTreeMap::new();
    fs::create_dir_all(drafts)?;
    for (name, items) in names.iter().zip(parts) {
        weight_map.extend(items.iter().map(|item| (item.key.clone(), name)));
        tensors.write(items, &drafts.join(name)).map_err(io::Error::other)?;
        burn_ddp_common::disk::sync(&drafts.join(name))?;
    }
    // Without an index, no reader takes a mixture of old and new files.
    let index = file.with_added_extension("index.json");
    remove(&index)?;
    names.iter().try_for_each(|name| fs::rename(drafts.join(name), file.with_file_name(name)))?;
    let json = json!({"metadata": {"total_size": total_bytes}, "weight_map": weight_map});
    crate::whole_file::write(&index, format!("{json:#}\n"))?;
    remove(file)?;
    remove_parts(file, &names)
}

/// Removes the numbered files of an earlier export to `file`.
fn remove_parts(file: &Path, except: &[String]) -> io::Result<()> {
    let pattern = format!(r"^{}-\d{{5}}-of-\d{{5}}\.safetensors$", regex::escape(&stem(file)));
    let pattern = Regex::new(&pattern).map_err(io::Error::other)?;
    for entry in file.parent().unwrap_or(file).read_dir()? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if pattern.is_match(&name) && !except.contains(&name) {
            remove(&file.with_file_name(name))?;
        }
    }
    Ok(())
}

fn remove(file: &Path) -> io::Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
