//! Hashes the source, so that a GPU's trial is made anew when the kernels change within one version.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

fn main() -> std::io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // The second is there only in a checkout. A published crate depends on one exact version of it.
    for folder in
        ["src", "../burn-ddp-kernels/src"].map(Path::new).into_iter().filter(|folder| folder.exists())
    {
        println!("cargo::rerun-if-changed={}", folder.display());
        hash(folder, &mut hasher)?;
    }
    println!("cargo::rustc-env=KERNELS_HASH={:016x}", hasher.finish());
    Ok(())
}

fn hash(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        std::fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| hash(entry, hasher))
}
