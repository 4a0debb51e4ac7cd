//! The way out to plain Burn.

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::TensorData;
use burn_ddp_kernels::AnyTensor;

use super::folder::Folder;
use super::manifest::{self, Manifest};
use super::notes::Notes;
use super::pack::Pack;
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
    let model = model.valid();
    let fail = |reason| DdpError::checkpoint(path.as_ref(), reason);
    let catalog = Catalog::of(&model).map_err(fail)?.with_scales(&model);
    let saved = open_model(path.as_ref(), &catalog)?;
    let tensors = saved.floats(&catalog).map_err(fail)?;
    Ok(discrete::write(walk::replace(model, Install::Plain, &tensors), saved.discrete))
}

/// As [`load_checkpoint`], for a new run from those weights: the model stays on its device, and what trains still does.
pub fn load_weights<M: Module>(path: impl AsRef<Path>, model: M) -> Result<M> {
    let fail = |reason| DdpError::checkpoint(path.as_ref(), reason);
    let catalog = Catalog::of(&model).map_err(fail)?.with_scales(&model);
    let saved = open_model(path.as_ref(), &catalog)?;
    let tensors = saved.floats(&catalog).map_err(fail)?;
    let model = walk::replace(walk::skip_initialisation(model), Install::Training(&catalog), &tensors);
    Ok(discrete::write(model, saved.discrete))
}

/// One replica of a checkpoint, in the order of a catalog.
pub(crate) struct SavedModel {
    /// The way to its floats.
    pub(crate) fetch: Fetch,
    pub(crate) discrete: Vec<TensorData>,
    /// Which floats have had an update.
    pub(crate) trained: Vec<bool>,
}

impl SavedModel {
    fn floats(&self, catalog: &Catalog) -> Result<Vec<Option<AnyTensor>>, String> {
        (0..catalog.len())
            .map(|index| (catalog[index].len() > 0).then(|| (self.fetch)(index)).transpose())
            .collect()
    }
}

pub(crate) fn open_model(path: &Path, catalog: &Catalog) -> Result<SavedModel> {
    let mut path = path.to_owned();
    if !path.join(manifest::NAME).exists() {
        let newest = Folder::new(path.clone(), 1)
            .list()
            .and_then(|mut names| names.pop().ok_or("there is no checkpoint here".into()));
        path = path.join(newest.map_err(|reason| DdpError::checkpoint(&path, reason))?);
    }
    open(&path, catalog.clone()).map_err(|reason| DdpError::checkpoint(path, reason))
}

fn open(checkpoint: &Path, catalog: Catalog) -> Result<SavedModel, String> {
    let manifest = Manifest::read(checkpoint).map_err(|flaw| flaw.to_string())?;
    manifest.verify(checkpoint, 0, 1).map_err(|flaw| flaw.to_string())?;
    let position = fitting_replica(&manifest, &catalog)?;
    let index = Index::open(&|file| Pack::read(checkpoint, file), &manifest, position, |_| true)?;
    catalog.check_scales(&Notes::read(&index)?.lora_scales)?;
    let discrete = load_discrete(&catalog, &index)?;
    let described = manifest.replicas()[position].in_order_of(&catalog);
    let trained = described.iter().map(|tensor| tensor.updates > 0).collect();
    let fetch = move |position: usize| {
        let entry = &catalog[position];
        Ok(AnyTensor::from_data(
            index.read(VALUES, &entry.path, 0..entry.len(), &entry.shape)?,
            &catalog.device,
        ))
    };
    Ok(SavedModel { fetch: Arc::new(fetch), discrete, trained })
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
