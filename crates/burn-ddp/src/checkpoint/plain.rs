//! The way out to plain Burn.

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::TensorData;
use burn_ddp_kernels::AnyTensor;

use super::folder::Folder;
use super::manifest::{self, Manifest};
use super::pieces::{Index, VALUES};
use super::restore::load_discrete;
use crate::DdpError;
use crate::error::Result;
use crate::params::walk::{self, Install};
use crate::params::{Catalog, Fetch, discrete};

/// Loads a checkpoint's weights and buffers into a plain model, with no group.
///
/// `path` is one checkpoint, of any world size and sharding, or a folder of them, whose newest is
/// taken. Of several replicas, the one that fits `model` is taken. The model comes back in inference mode, ready for Burn's `save_file`.
pub fn load_checkpoint<M: Module>(path: impl AsRef<Path>, model: M) -> Result<M> {
    let (model, fail) = (model.valid(), |reason| DdpError::checkpoint(path.as_ref(), reason));
    let catalog = Catalog::of(&model).map_err(fail)?;
    let (fetch, values) = open_model(path.as_ref(), &catalog)?;
    let float = |index: usize| (catalog[index].len() > 0).then(|| fetch(index)).transpose();
    let tensors: Vec<_> = (0..catalog.len()).map(float).collect::<Result<_, _>>().map_err(fail)?;
    Ok(discrete::write(walk::replace(model, Install::Plain, &tensors), values))
}

/// The way to a checkpoint's floats, and its other tensors' values.
pub(crate) fn open_model(path: &Path, catalog: &Catalog) -> Result<(Fetch, Vec<TensorData>)> {
    let mut path = path.to_owned();
    if !path.join(manifest::NAME).exists() {
        let newest = Folder::new(path.clone(), 1)
            .list()
            .and_then(|mut names| names.pop().ok_or("there is no checkpoint here".into()));
        path = path.join(newest.map_err(|reason| DdpError::checkpoint(&path, reason))?);
    }
    open(&path, catalog.clone()).map_err(|reason| DdpError::checkpoint(path, reason))
}

fn open(checkpoint: &Path, catalog: Catalog) -> Result<(Fetch, Vec<TensorData>), String> {
    let manifest = Manifest::read(checkpoint).map_err(|flaw| flaw.to_string())?;
    manifest.verify(checkpoint, 0, 1).map_err(|flaw| flaw.to_string())?;
    let index = Index::open(checkpoint, &manifest, fitting_replica(&manifest, &catalog)?, |_| true)?;
    let values = load_discrete(&catalog, &index)?;
    let fetch = move |position: usize| {
        let entry = &catalog[position];
        Ok(AnyTensor::from_data(
            index.read(VALUES, &entry.path, 0..entry.len(), &entry.shape)?,
            &catalog.device,
        ))
    };
    Ok((Arc::new(fetch), values))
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
