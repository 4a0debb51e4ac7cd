//! Writes a model as files of a limited size, such as `model-00001-of-00002.safetensors`, with an index.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::path::Path;

use regex::Regex;
use serde_json::json;

use super::names::Item;
use super::write::Tensors;

/// A model that fits is the one `file`. Either form replaces the other, and the old model stays whole until the new
/// one is on the disk.
pub(super) fn write(tensors: &Tensors, items: Vec<Item>, most_bytes: u64, file: &Path) -> Result<(), String> {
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
    let mut places = BTreeMap::new();
    fs::create_dir_all(drafts)?;
    for (name, items) in names.iter().zip(parts) {
        places.extend(items.iter().map(|item| (item.key.clone(), name)));
        tensors.write(items, &drafts.join(name)).map_err(io::Error::other)?;
        burn_ddp_common::disk::sync(&drafts.join(name))?;
    }
    // Without an index, no reader takes a mixture of old and new files.
    let index = file.with_added_extension("index.json");
    remove(&index)?;
    names.iter().try_for_each(|name| fs::rename(drafts.join(name), file.with_file_name(name)))?;
    let json = json!({"metadata": {"total_size": total_bytes}, "weight_map": places});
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
