//! Models as files for other programs. They pass through memory one tensor at a time.

pub(crate) mod burnpack;
mod safetensors;

use std::fs::{self, File};
use std::path::Path;

pub use self::safetensors::{Contents, SafetensorsConfig};

/// Has `write` make a draft, which then takes the place of `file` whole, or not at all.
fn replace(file: &Path, write: impl FnOnce(&Path) -> Result<(), String>) -> Result<(), String> {
    let draft = file.with_added_extension("draft");
    fs::create_dir_all(file.parent().unwrap_or(file)).map_err(|error| error.to_string())?;
    let place = || File::open(&draft)?.sync_all().and_then(|()| fs::rename(&draft, file));
    let placed = write(&draft).and_then(|()| place().map_err(|error| error.to_string()));
    placed.inspect_err(|_| drop(fs::remove_file(&draft)))
}
