//! The safetensors format, which PyTorch and the Hugging Face Hub use.
//!
//! Files are read and written in chunks, and the `safetensors` crate parses only the header. Mapped pages would count
//! toward a rank's memory, and converting or transposing a whole tensor, as `burn-store` does, would double it.

mod names;
mod read;
mod write;

use std::path::Path;
use std::sync::Arc;

use burn::module::Module;
use burn::tensor::DType;
use burn_ddp_common::{json_config, require, setters};
use serde::{Deserialize, Serialize};

use self::names::{Item, Naming, Place};
use crate::error::{DdpError, Result};
use crate::params::walk::{self, AnyModel};
use crate::params::{Catalog, Fetch, Role, discrete};

/// The elements that are converted or transposed at a time.
const CHUNK: usize = 1 << 18;

/// What a file has of a model with LoRA adapters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Contents {
    /// The weights, with any adapters added into them. Loading sets the weights, and leaves adapters as they are.
    #[default]
    Merged,
    /// The adapters, and all else that training changes: buffers, and any weights that are not frozen, as with PEFT's
    /// `modules_to_save`. Loading takes whichever of the model's other tensors the file has.
    Adapters,
    /// The weights and the adapters, side by side.
    Separate,
}

/// How a model's tensors are named and laid out in safetensors files. One config serves both ways.
///
/// ```
/// # use burn::{nn::LinearConfig, optim::SgdConfig};
/// # use burn_ddp::{DdpConfig, GroupConfig, SafetensorsConfig, Sharding};
/// # let (group, folder) = (GroupConfig::new().init()?, tempfile::tempdir().unwrap());
/// # let (published, tuned) = (folder.path().join("published.safetensors"), folder.path().join("tuned.safetensors"));
/// let files = SafetensorsConfig::new().with_rename("^", "classifier.");
/// # files.save(&LinearConfig::new(4, 2).init(&group.device()), &published)?;
/// let config = DdpConfig::new().with_sharding(Sharding::Parameters);
/// let model = files.load(&published, LinearConfig::new(4, 2).init(&config.device(&group)))?;
/// let mut replica = config.init(&group, model, SgdConfig::new().init())?;
/// replica.export_safetensors(&files, &tuned)?;
/// # assert_eq!(std::fs::read(published).unwrap(), std::fs::read(tuned).unwrap());
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SafetensorsConfig {
    pytorch_names: bool,
    transposed_linear: bool,
    renames: Vec<(String, String)>,
    ignored: Vec<String>,
    contents: Contents,
    dtype: Option<DType>,
    max_file_bytes: Option<u64>,
    frozen_as_stored: bool,
}
json_config!(SafetensorsConfig);

impl Default for SafetensorsConfig {
    fn default() -> Self {
        Self {
            pytorch_names: true,
            transposed_linear: true,
            renames: Vec::new(),
            ignored: Vec::new(),
            contents: Contents::Merged,
            dtype: None,
            max_file_bytes: None,
            frozen_as_stored: false,
        }
    }
}

impl SafetensorsConfig {
    /// PyTorch's conventions.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Whether a norm's `gamma` and `beta` are `weight` and `bias` in the file, and adapters are as PEFT
        /// has them. Default: yes.
        with_pytorch_names(pytorch_names: bool);
        /// Whether a `Linear`'s weight is `[outputs, inputs]` in the file. GPT-2's are not. Default: yes.
        with_transposed_linear(transposed_linear: bool);
        /// What the file has of a model with adapters. Default: the merged weights.
        with_contents(contents: Contents);
        /// The dtype that floats are written in. Default: the model's.
        with_dtype(dtype: DType);
        /// Writes a larger model as several files with an index, as `transformers` names them. Default: one file.
        with_max_file_bytes(max_file_bytes: impl Into<Option<u64>>);
        /// Whether loading leaves the frozen matrices of `Linear`s and `Embedding`s in a file's half precision. Apply
        /// LoRA before loading, and run the model through [`layers`](crate::layers), which convert such a matrix as they
        /// use it. Default: no, and all floats get the model's dtype.
        with_frozen_as_stored(frozen_as_stored: bool);
    }

    /// Adds a rule that turns the model's names into the file's: the first match of the regular expression
    /// `pattern` becomes `replacement`, in which `${1}` is its first group. Rules apply in their order, and
    /// one that matches no name is an error.
    #[must_use]
    pub fn with_rename(mut self, pattern: &str, replacement: &str) -> Self {
        self.renames.push((pattern.into(), replacement.into()));
        self
    }

    /// Neither loads nor writes the tensors whose names in the file match this regular expression. The file or
    /// the model may have such tensors, and the model's then keep their own values, as a new head should.
    #[must_use]
    pub fn with_ignored(mut self, pattern: &str) -> Self {
        self.ignored.push(pattern.into());
        self
    }

    /// Gives `model` the values in a file, in the files that an index lists, or in a folder's `model.safetensors`
    /// or its index. Every name, shape and length is checked now.
    ///
    /// Each weight is read when it is first used, so under parameter sharding no rank holds them all.
    ///
    /// # Panics
    ///
    /// At that first use, if the file can no longer be read.
    pub fn load<M: Module>(&self, path: impl AsRef<Path>, model: M) -> Result<M> {
        let catalog = Catalog::of(&model).map_err(DdpError::Model)?.with_scales(&model);
        let naming = Naming::new(self).map_err(DdpError::Config)?;
        let path = path.as_ref();
        let mut items = naming.items(&catalog).map_err(DdpError::Model)?;
        let read::Files { tensors: mut stored, scales } = read::open(path)?;
        stored.retain(|key, _| !naming.is_ignored(key));
        items.iter_mut().for_each(|item| item.prefer_stored(|key| stored.contains_key(key)));
        if self.contents == Contents::Adapters {
            items.retain(|item| item.is_factor || stored.contains_key(&item.key));
        }
        let loaded = catalog
            .check_scales(&scales)
            .and_then(|()| read::load_into(model, &catalog, items, stored, self.frozen_as_stored));
        loaded.map_err(|reason| DdpError::checkpoint(path, reason))
    }

    /// Writes a plain model. For a replica there is [`export_safetensors`](crate::Replica::export_safetensors).
    pub fn save<M: Module>(&self, model: &M, file: impl AsRef<Path>) -> Result<()> {
        let catalog = Catalog::of(model).map_err(DdpError::Model)?.with_scales(model);
        let values = model.values();
        let fetch = Arc::new(move |index: usize| Ok(values[index].clone()));
        let written = self.write(model, &catalog, fetch, file.as_ref());
        written.map_err(|reason| DdpError::checkpoint(file.as_ref(), reason))
    }

    /// Writes the model in a checkpoint, which is found as [`load_checkpoint`](crate::load_checkpoint) finds it,
    /// with no group. `model` is only looked at, so its lazy weights take no memory.
    pub fn export_checkpoint<M: Module>(
        &self,
        checkpoint: impl AsRef<Path>,
        model: &M,
        file: impl AsRef<Path>,
    ) -> Result<()> {
        let mut catalog = Catalog::of(model).map_err(DdpError::Model)?.with_scales(model);
        let saved = crate::checkpoint::open_model(checkpoint.as_ref(), &catalog)?;
        catalog
            .entries
            .iter_mut()
            .zip(saved.trained)
            .for_each(|(entry, has_trained)| entry.is_switched = has_trained);
        let model = discrete::write(model.clone(), saved.discrete);
        let written = self.write(&model, &catalog, saved.fetch, file.as_ref());
        written.map_err(|reason| DdpError::checkpoint(file.as_ref(), reason))
    }

    /// `model` gives everything but its floats' values.
    pub(crate) fn write<M: Module>(
        &self,
        model: &M,
        catalog: &Catalog,
        fetch: Fetch,
        file: &Path,
    ) -> Result<(), String> {
        self.validate()?;
        let mut items = Naming::new(self)?.items(catalog)?;
        if self.contents == Contents::Adapters {
            let trains = walk::trained_among(model);
            let has_changed = |index: usize| {
                trains[index] || catalog[index].has_trained() || catalog[index].role == Role::Buffer
            };
            items.retain(|item: &Item| {
                item.is_factor || matches!(item.place, Place::Float(index) if has_changed(index))
            });
        }
        let tensors = write::Tensors::new(self, model, catalog, fetch)?;
        match self.max_file_bytes {
            Some(most) => write::in_parts(&tensors, items, most, file),
            None => super::replace(file, |draft| tensors.write(items, draft)),
        }
    }

    fn validate(&self) -> Result<(), String> {
        let is_float = |dtype| matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16);
        require(self.dtype.is_none_or(is_float), "dtype", self.dtype, "F64, F32, F16 or BF16")?;
        require(self.max_file_bytes != Some(0), "max_file_bytes", 0, "at least 1")?;
        Naming::new(self).map(drop)
    }
}
