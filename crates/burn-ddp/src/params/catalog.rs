//! Lists a model's float tensors in visiting order. That position is a tensor's name within the
//! process, and its path is its name between processes.

use std::collections::{BTreeMap, HashMap};

use burn::backend::{DispatchAutodiffContext, GradientCheckpointingStrategy};
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use serde::{Deserialize, Serialize};

use super::refusal::REFUSAL;
use super::walk::without_values;

/// The name of a weight's depth hint in a module's tree.
pub(crate) const DEPTH_HINT: &str = "burn_ddp_depth_hint";

/// A model has tiny weights if it has at least this many small ones. A step's time then goes on handling the
/// tensors, and not on their elements.
const MANY_TINY: usize = 512;
const TINY_BYTES: usize = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Trainable,
    Frozen,
    /// A running statistic, which forward passes change on each rank.
    Buffer,
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub(crate) path: String,
    /// Its names in PyTorch and in files.
    pub(crate) aliases: Vec<String>,
    pub(crate) id: ParamId,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) role: Role,
    /// The type of the module that holds it, as Burn's visitors name it.
    pub(crate) container: String,
    pub(crate) reparameterized: bool,
    /// Whether it is one of batch norm's buffers, which training never reads.
    pub(crate) is_statistic: bool,
    /// Whether it has been frozen or unfrozen since the replica was built.
    pub(crate) is_switched: bool,
    /// Whether it is one of many tiny weights, which are handled as little as possible.
    pub(crate) is_tiny: bool,
}

/// Says whether a layer, such as dropout or batch norm, behaves as in training.
#[derive(Debug, Clone)]
pub(crate) struct TrainingFlag {
    path: String,
    id: ParamId,
    is_on: bool,
    is_switched: bool,
}

/// Whether the weight or the flag at each path trains.
pub(crate) type Switches = BTreeMap<String, bool>;

/// LoRA's alpha over the rank, for the weight at each path.
pub(crate) type Scales = BTreeMap<String, f64>;

impl Entry {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Whether parameter sharding shards it. Vectors, adapters and tiny weights stay on every rank: they are small,
    /// and layers read vectors' sizes without `val()`.
    pub(crate) fn is_gathered(&self) -> bool {
        let is_small = self.shape.len() == 1 || self.len() == 0 || self.is_tiny || self.is_in("LoraAdapter");
        self.role != Role::Buffer && !is_small
    }

    /// Whether it trains, or ever has.
    pub(crate) fn has_trained(&self) -> bool {
        self.role == Role::Trainable || self.is_switched
    }

    /// Whether it is a field of the struct with this name.
    pub(crate) fn is_in(&self, module: &str) -> bool {
        self.container.strip_prefix("Struct:") == Some(module)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Catalog {
    pub(crate) entries: Vec<Entry>,
    flags: Vec<TrainingFlag>,
    /// The paths and shapes of the integer and boolean tensors.
    pub(crate) discrete: Vec<(String, Vec<usize>)>,
    /// The model's device, without autodiff.
    pub(crate) device: Device,
    /// Whether the ranks' devices may round one update differently. Start-up sets it, alike on all ranks.
    pub(crate) devices_differ: bool,
    pub(crate) autodiff: DispatchAutodiffContext,
    /// Each LoRA adapter's alpha over its rank, by its weight's path, once [`Self::with_scales`] has read them.
    pub(crate) scales: Scales,
}

impl std::ops::Index<usize> for Catalog {
    type Output = Entry;

    fn index(&self, index: usize) -> &Entry {
        &self.entries[index]
    }
}

impl Catalog {
    /// Lists `model` without initialising its lazy parameters.
    pub(crate) fn of<M: Module>(model: &M) -> Result<Self, String> {
        let mut lister = Lister::default();
        model.visit(&mut lister);
        let Lister { mut entries, flags, discrete, devices, refusal, .. } = lister;
        refusal.map_or(Ok(()), Err)?;
        let Some(device) = devices.first() else { return Err("the model has no float parameters".into()) };
        if let Some(index) = devices.iter().position(|other| other != device) {
            let first = &entries[0].path;
            let other = &entries[index].path;
            return Err(format!("`{first}` and `{other}` are on different devices, but a rank has one"));
        }

        for (entry, _) in entries.iter_mut().zip(buffers_among(model)).filter(|(_, is_buffer)| *is_buffer) {
            entry.role = Role::Buffer;
        }
        let is_tiny = |entry: &Entry| {
            entry.role != Role::Buffer && entry.bytes() <= TINY_BYTES && !entry.reparameterized
        };
        if entries.iter().filter(|entry| is_tiny(entry)).count() >= MANY_TINY {
            entries.iter_mut().for_each(|entry| entry.is_tiny = is_tiny(entry));
        }
        let trained = entries.iter().position(|entry| entry.role == Role::Trainable).unwrap_or(0);
        let autodiff = Tensor::<1>::empty([1], &devices[trained]).into_dispatch().autodiff;
        let device = device.clone().without_autodiff();
        Ok(Self { entries, flags, discrete, device, devices_differ: false, autodiff, scales: Scales::new() }
            .with_aliases())
    }

    /// A model of `count` trainable scalars.
    #[cfg(test)]
    pub(crate) fn of_scalars(count: usize) -> Self {
        let scalar = |_| Param::from_tensor(Tensor::<1>::zeros([1], &Device::flex().autodiff()));
        Self::of(&Vec::from_iter((0..count).map(scalar))).unwrap()
    }

    /// Refuses a model that would not train as its author expects.
    pub(crate) fn check_trainable(&self) -> Result<(), String> {
        if self.autodiff == DispatchAutodiffContext::Disabled {
            return Err(
                "the model is not on an autodiff device: build it on `group.device().autodiff()`".into()
            );
        }
        if self.with_role(Role::Trainable).next().is_none() {
            return Err("every parameter of the model is frozen".into());
        }
        self.check_tensors()
    }

    pub(crate) fn check_tensors(&self) -> Result<(), String> {
        let mut seen = HashMap::new();
        for entry in &self.entries {
            if !entry.dtype.is_float() {
                return Err(format!("`{}` is quantized, which is not supported", entry.path));
            }
            let twin: Option<&Entry> = seen.insert(entry.id, entry);
            if let Some(twin) = twin.filter(|twin| [twin.role, entry.role].contains(&Role::Trainable)) {
                return Err(format!(
                    "`{}` and `{}` are clones of one parameter, and Burn would update only the first: \
                     keep one field and use it twice",
                    twin.path, entry.path
                ));
            }
        }
        Ok(())
    }

    /// Whether the model is on a gradient-checkpointing device.
    pub(crate) fn checkpoints(&self) -> bool {
        self.autodiff == DispatchAutodiffContext::Enabled(GradientCheckpointingStrategy::Balanced)
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn with_role(&self, role: Role) -> impl DoubleEndedIterator<Item = usize> + '_ {
        (0..self.len()).filter(move |index| self[*index].role == role)
    }

    /// Whether this weight has a LoRA adapter, whose two factors are then the next entries.
    pub(crate) fn has_adapter(&self, index: usize) -> bool {
        let next = self.entries.get(index + 1).filter(|next| next.is_in("LoraAdapter"));
        next.is_some_and(|next| next.path.strip_suffix(".lora.a") == Some(&self[index].path))
    }

    /// The weight whose adapter this is a factor of.
    pub(crate) fn adapted_by(&self, index: usize) -> Option<usize> {
        (index.saturating_sub(2)..index).find(|base| self.has_adapter(*base))
    }

    /// A weight that has a reparameterization other than LoRA.
    pub(crate) fn foreign_reparameterization(&self) -> Option<&Entry> {
        let index = (0..self.len()).find(|index| self[*index].reparameterized && !self.has_adapter(*index));
        index.map(|index| &self[index])
    }

    /// Everything but the buffers.
    pub(crate) fn weights(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len()).filter(|index| self[*index].role != Role::Buffer)
    }

    /// The weights that may have optimizer state.
    pub(crate) fn optimized(&self) -> impl Iterator<Item = usize> + '_ {
        self.weights().filter(|index| self[*index].has_trained())
    }
}

/// Freezing and unfreezing.
impl Catalog {
    /// Each weight's and flag's path and id, whether it trains, and whether it was ever switched.
    pub(crate) fn switchable(&self) -> impl Iterator<Item = (&String, ParamId, bool, bool)> {
        let weights = self.weights().map(|index| &self[index]);
        let weights =
            weights.map(|entry| (&entry.path, entry.id, entry.role == Role::Trainable, entry.is_switched));
        weights.chain(self.flags.iter().map(|flag| (&flag.path, flag.id, flag.is_on, flag.is_switched)))
    }

    /// What has been frozen and unfrozen since the model was built.
    pub(crate) fn switches(&self) -> Switches {
        let switched = self.switchable().filter(|(.., is_switched)| *is_switched);
        switched.map(|(path, _, trains, _)| (path.clone(), trains)).collect()
    }

    pub(crate) fn switched(mut self, switches: &Switches) -> Self {
        for entry in self.entries.iter_mut().filter(|entry| entry.role != Role::Buffer) {
            if let Some(trains) = switches.get(&entry.path) {
                entry.role = if *trains { Role::Trainable } else { Role::Frozen };
                entry.is_switched = true;
            }
        }
        for flag in &mut self.flags {
            if let Some(trains) = switches.get(&flag.path) {
                flag.is_on = *trains;
                flag.is_switched = true;
            }
        }
        self
    }
}

/// The first path whose description differs between two lists of paths and descriptions.
pub(crate) fn difference(
    there: &[(String, String)],
    here: &[(String, String)],
    place: &str,
) -> Option<String> {
    let [in_there, in_here] = [there, here].map(|list| list.iter().cloned().collect::<HashMap<_, _>>());
    there.iter().chain(here).find_map(|(path, _)| {
        let [there, here] =
            [&in_there, &in_here].map(|list| list.get(path).map_or("missing", String::as_str));
        (there != here).then(|| format!("`{path}` is {there} there, {here} {place}"))
    })
}

#[derive(Default)]
struct Lister {
    path: Vec<String>,
    container: String,
    entries: Vec<Entry>,
    flags: Vec<TrainingFlag>,
    discrete: Vec<(String, Vec<usize>)>,
    devices: Vec<Device>,
    refusal: Option<String>,
}

impl ModuleVisitor for Lister {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == REFUSAL {
            self.refusal = Some(name.to_owned());
        }
        if let (Some(base), "Reparameterization") = (self.entries.last_mut(), container) {
            // A reducer's model may still have depth hints from an earlier step. Those do not count, because new
            // ones replace them.
            base.reparameterized = name != DEPTH_HINT;
        }
        container.clone_into(&mut self.container);
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = without_values(param).base();
        self.devices.push(param.lazy_device());
        let is_running = self.path.last().is_some_and(|name| name.starts_with("running_"));
        self.entries.push(Entry {
            path: self.path.join("."),
            aliases: Vec::new(),
            id: param.id,
            shape: tensor.dims().to_vec(),
            dtype: tensor.dtype(),
            role: if tensor.is_require_grad() { Role::Trainable } else { Role::Frozen },
            container: self.container.clone(),
            reparameterized: false,
            is_statistic: self.container == "Struct:BatchNorm" && is_running,
            is_tiny: false,
            is_switched: false,
        });
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        let path = self.path.join(".");
        let is_on = flag.is_enabled();
        self.flags.push(TrainingFlag { path, id: flag.id, is_on, is_switched: false });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.discrete.push((self.path.join("."), param.dims().to_vec()));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.discrete.push((self.path.join("."), param.dims().to_vec()));
    }
}

/// Which of the model's float tensors are buffers. A visitor sees buffers as parameters. But a mapper is not shown
/// them, so only they keep their ids through one that changes every id.
pub(crate) fn buffers_among<M: Module>(model: &M) -> Vec<bool> {
    let renamed = ids(&model.clone().map(&mut Rename));
    ids(model).into_iter().zip(renamed).map(|(id, renamed)| id == renamed).collect()
}

struct Rename;

impl ModuleMapper for Rename {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.id = ParamId::from(!param.id.val());
        param
    }
}

pub(crate) fn ids<M: Module>(model: &M) -> Vec<ParamId> {
    let mut ids = Ids(Vec::new());
    model.visit(&mut ids);
    ids.0
}

struct Ids(Vec<ParamId>);

impl ModuleVisitor for Ids {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.0.push(param.id);
    }
}
