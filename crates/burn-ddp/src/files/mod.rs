//! Models as files for other programs. They pass through memory one tensor at a time.

pub(crate) mod burnpack;
mod safetensors;

use std::fs;
use std::io;
use std::path::Path;

pub use self::safetensors::{Contents, SafetensorsConfig};

/// Replaces `file` whole or not at all, and makes its folder if need be.
fn replace(file: &Path, write: impl FnOnce(&Path) -> Result<(), String>) -> Result<(), String> {
    fs::create_dir_all(file.parent().unwrap_or(file))
        .and_then(|()| crate::whole_file::write_with(file, |draft| write(draft).map_err(io::Error::other)))
        .map_err(|error| error.to_string())
}
