//! The way out to plain Burn.

use std::path::Path;

use burn::module::Module;
use burn_ddp_kernels::AnyTensor;

use super::folder::{self, Folder};
use super::manifest::{self, Manifest};
use super::pieces::{Index, VALUES};
use super::restore::load_discrete;
use crate::DdpError;
use crate::error::Result;
use crate::params::walk::{self, Install};
use crate::params::{Catalog, discrete};

/// Loads a checkpoint's weights and buffers into a plain model, with no group.
///
/// `path` is one checkpoint, of any world size and sharding, or a folder of them, whose newest is
/// taken. Of several replicas, the one that fits `model` is taken. The model comes back in inference mode, ready for Burn's `save_file`.
pub fn load_checkpoint<M: Module>(path: impl AsRef<Path>, model: M) -> Result<M> {
    let mut path = path.as_ref().to_owned();
    if !path.join(manifest::NAME).exists() {
        let newest = Folder::new(path.clone(), 1)
            .list()
            .and_then(|mut names| names.pop().ok_or("there is no checkpoint here".into()));
        path = path.join(newest.map_err(|reason| DdpError::checkpoint(&path, reason))?);
    }
    load(&path, model.valid()).map_err(|reason| DdpError::checkpoint(path, reason))
}

fn load<M: Module>(checkpoint: &Path, model: M) -> Result<M, String> {
    let manifest = Manifest::read(checkpoint).map_err(|flaw| flaw.to_string())?;
    manifest.verify(checkpoint, 0, 1).map_err(|flaw| flaw.to_string())?;
    let catalog = Catalog::of(&model)?;
    let index = Index::open(checkpoint, &manifest, fitting_replica(&manifest, &catalog)?)?;
    let mut tensors = Vec::new();
    for entry in &catalog.entries {
        let data = (entry.len() > 0).then(|| index.read(VALUES, &entry.path, 0..entry.len(), &entry.shape));
        tensors.push(data.transpose()?.map(|data| AnyTensor::from_data(data, &catalog.device)));
    }
    Ok(discrete::write(walk::replace(model, Install::Plain, &tensors), load_discrete(&catalog, &index)?))
}

fn fitting_replica(manifest: &Manifest, catalog: &Catalog) -> Result<usize, String> {
    let runs = manifest.replicas();
    let mut fitting = (0..runs.len()).filter(|position| runs[*position].check_model(catalog).is_ok());
    match (fitting.next(), fitting.next()) {
        (Some(first), Some(second)) => Err(format!(
            "its replicas {} and {} both fit this model: resume them, and export the one that you want",
            first + 1,
            second + 1
        )),
        (Some(position), None) => Ok(position),
        (None, _) => manifest.run.check_model(catalog).map(|()| 0),
    }
}

/// Burn's own format, put in place by a rename. Like Burn, it adds `.bpk` to a name with no extension.
pub(crate) fn write_model<M: Module>(model: M, file: &Path) -> Result<(), String> {
    let file = if file.extension().is_none() { file.with_extension("bpk") } else { file.to_owned() };
    let draft = file.with_added_extension("draft");
    std::fs::create_dir_all(file.parent().unwrap_or(&file)).map_err(|error| error.to_string())?;
    let saved = model.save_file(&draft).map_err(|error| error.to_string());
    let placed = saved.and_then(|()| {
        folder::sync(&draft).and_then(|()| std::fs::rename(&draft, &file)).map_err(|error| error.to_string())
    });
    placed.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}
