//! Applies an optimizer to the elements that this rank owns.

mod average;
pub(crate) mod change;
mod gradients;
mod joined;
mod parts;
mod probe;
mod rates;
mod record;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::update::{Rule, Span, SpanStep};
use burn_ddp_optim::FusedOptimizer;
use burn_pack::Scalar;

pub(crate) use self::average::Average;
pub(crate) use self::change::Change;
pub(crate) use self::gradients::Gradients;
use self::joined::Joined;
pub(crate) use self::parts::register;
pub(crate) use self::rates::Rates;
pub(crate) use self::weights::{Weights, nothing};
use crate::config::{DdpConfig, Sharding, Slicing};
use crate::params::{Adam, Bucket, Catalog, Layout, OptimizerState, OwnedTensors, Role};

/// The name under which Burn's Adam counts a parameter's updates.
const TIME: &str = "momentum.time";

/// An optimizer that a replica can run. It converts from any of Burn's, and from a [`FusedOptimizer`].
#[derive(Clone)]
pub struct Optimizer(Kind);

#[derive(Clone)]
enum Kind {
    Burn(ModuleOptimizer),
    Fused(FusedOptimizer),
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Optimizer")
    }
}

impl From<ModuleOptimizer> for Optimizer {
    fn from(optimizer: ModuleOptimizer) -> Self {
        Self(Kind::Burn(optimizer))
    }
}

impl From<FusedOptimizer> for Optimizer {
    fn from(optimizer: FusedOptimizer) -> Self {
        Self(Kind::Fused(optimizer))
    }
}

impl Optimizer {
    /// Refuses a group that matches no parameter.
    pub(crate) fn check_groups(&self, catalog: &Catalog) -> Result<(), String> {
        match &self.0 {
            Kind::Burn(burn) => probe::check_groups(burn, catalog),
            Kind::Fused(fused) => fused
                .exempt_groups()
                .iter()
                .try_for_each(|group| catalog.check_matches(group, "a group without decay")),
        }
    }

    /// Which parameters may be cut into slices, or why the optimizer cannot be used.
    pub(crate) fn sliceable(&self, config: &DdpConfig, catalog: &Catalog) -> Result<Vec<bool>, String> {
        match &self.0 {
            Kind::Burn(_) if catalog.is_mixed && config.power_sgd.is_some() => {
                Err("on unlike devices one of Burn's optimizers needs a broadcast of the weights in each step, which would undo PowerSGD's saving: use a fused optimizer".into())
            }
            Kind::Burn(burn) if config.sharding != Sharding::None && !burn.to_record().is_empty() => {
                Err("the optimizer already has state, which sharding cannot divide: pass a new one, and resume from a checkpoint".into())
            }
            kind => kind.sliceable(config, catalog),
        }
    }
}

impl Kind {
    /// Which variant of Adam this is, if any. It is tried on the largest weight.
    fn adam(&self, catalog: &Catalog) -> Option<Adam> {
        let largest = catalog.optimized().max_by_key(|index| catalog[*index].len())?;
        match self {
            Self::Burn(burn) => probe::adam(burn, catalog, largest),
            Self::Fused(fused) => matches!(fused.rule(), Rule::AdamW { .. }).then(|| {
                let decays = fused.weight_decay(catalog[largest].id, &catalog[largest].path) > 0.0;
                if decays { Adam::Decoupled } else { Adam::NoDecay }
            }),
        }
    }

    /// For each parameter, whether its update may differ between ranks. Each rank of a GPU job tunes its own
    /// kernels, so a sum over a tensor may differ in its last bits. On unlike devices any update may, unless all make
    /// it on the host.
    fn may_round_by_rank(&self, layout: &Layout, is_on_the_host: bool) -> Vec<bool> {
        let catalog = &layout.catalog;
        match self {
            _ if catalog.is_mixed => vec![!is_on_the_host; catalog.len()],
            Self::Burn(burn) if catalog.device != Device::flex() => {
                let is_clipped = burn.has_gradient_clipping();
                probe::sliceable(burn, catalog)
                    .into_iter()
                    .map(|is_by_element| is_clipped || !is_by_element)
                    .collect()
            }
            _ => vec![false; catalog.len()],
        }
    }

    /// Tiny weights are joined only on the CPU, because a GPU's kernels may round differently for a tensor of
    /// another size.
    fn joined(&self, config: &DdpConfig, layout: &Arc<Layout>) -> Option<Joined> {
        let (Self::Burn(burn), catalog) = (self, &layout.catalog) else { return None };
        let is_wanted = config.slicing != Slicing::Never
            && catalog.device == Device::flex()
            && !catalog.is_mixed
            && catalog.entries.iter().any(|entry| entry.is_tiny);
        (is_wanted && !burn.has_gradient_clipping() && burn.to_record().is_empty())
            .then(|| Joined::new(burn, layout))?
    }

    fn sliceable(&self, config: &DdpConfig, catalog: &Catalog) -> Result<Vec<bool>, String> {
        let everywhere = |answer| Ok(vec![answer; catalog.len()]);
        let mut trainable = catalog.with_role(Role::Trainable).map(|index| &catalog[index]);
        match self {
            Kind::Fused(_) => match trainable.find(|entry| entry.dtype != DType::F32) {
                Some(entry) => Err(format!("a fused optimizer needs f32 weights, but `{}` is {}: use `Precision::Bf16`, or one of Burn's", entry.path, entry.dtype.name())),
                None => everywhere(config.slicing != Slicing::Never),
            },
            Kind::Burn(_) if config.sharding == Sharding::None => everywhere(false),
            Kind::Burn(burn) => match config.slicing {
                Slicing::Probe if !burn.has_gradient_clipping() => Ok(probe::sliceable(burn, catalog)),
                Slicing::Always if burn.has_gradient_clipping() => {
                    Err("`slicing` is Always, but the optimizer clips each tensor as a whole: use `with_max_grad_norm`".into())
                }
                slicing => everywhere(slicing == Slicing::Always),
            },
        }
    }
}

pub(crate) struct Updater {
    kind: Kind,
    layout: Arc<Layout>,
    /// A fused optimizer's state tensors.
    moments: Vec<OwnedTensors>,
    /// The state of a Burn optimizer's tiny weights.
    joined: Option<Joined>,
    /// How many updates each parameter has had.
    updates: Vec<u64>,
    /// For each parameter, whether all copies take the first copy's result instead of their own.
    has_one_owner: Vec<bool>,
    /// Whether the fused update runs on the host, where it gives the same bits on every machine. PowerSGD on unlike
    /// devices needs that, because its link is too slow to carry one owner's result.
    is_on_the_host: bool,
    adam: Option<Adam>,
}

impl Updater {
    pub(crate) fn new(Optimizer(kind): Optimizer, config: &DdpConfig, layout: &Arc<Layout>) -> Self {
        let moments = match &kind {
            Kind::Burn(_) => Vec::new(),
            Kind::Fused(fused) => {
                fused.rule().state_names().iter().map(|_| OwnedTensors::new(layout)).collect()
            }
        };
        let is_on_the_host = layout.catalog.is_mixed && config.power_sgd.is_some();
        let has_one_owner = kind.may_round_by_rank(layout, is_on_the_host);
        let joined = kind.joined(config, layout);
        Self {
            adam: kind.adam(&layout.catalog),
            kind,
            layout: layout.clone(),
            moments,
            joined,
            updates: vec![0; layout.catalog.len()],
            has_one_owner,
            is_on_the_host,
        }
    }

    /// Whether ranks must take the bucket's new weights from their first copy.
    pub(crate) fn has_one_owner(&self, bucket: &Bucket) -> bool {
        bucket.params.iter().any(|index| self.has_one_owner[*index])
    }

    /// As [`Optimizer::sliceable`], for the catalog after freezing or unfreezing.
    pub(crate) fn sliceable(&self, config: &DdpConfig, catalog: &Catalog) -> Result<Vec<bool>, String> {
        self.kind.sliceable(config, catalog)
    }

    /// Moves to a new layout, in which the weights that have state must keep their owners.
    pub(crate) fn switch_to(&mut self, layout: &Arc<Layout>) {
        let has_state = |index: &usize| self.updates[*index] > 0;
        for tensors in &mut self.moments {
            *tensors = tensors.moved_to(layout);
            (0..self.updates.len())
                .filter(|index| !has_state(index))
                .for_each(|index| tensors.put_part(index, None));
        }
        self.joined.iter_mut().for_each(|joined| joined.switch_to(layout));
        self.layout = layout.clone();
        self.has_one_owner = self.kind.may_round_by_rank(layout, self.is_on_the_host);
    }

    pub(crate) fn updates(&self) -> &[u64] {
        &self.updates
    }

    pub(crate) fn adam(&self) -> Option<Adam> {
        self.adam
    }

    pub(crate) fn is_fused(&self) -> bool {
        matches!(self.kind, Kind::Fused(_))
    }

    /// Notes that these parameters have had an update, once that is known.
    pub(crate) fn count(&mut self, updated: &[bool]) {
        self.updates.iter_mut().zip(updated).for_each(|(count, is_updated)| *count += u64::from(*is_updated));
    }

    pub(crate) fn update(
        &mut self,
        bucket: &Bucket,
        lr: &ModuleLearningRate,
        weights: &mut OwnedTensors,
        gradients: &mut Gradients,
    ) {
        let catalog = &self.layout.catalog;
        match &mut self.kind {
            Kind::Burn(burn) => {
                gradients.clip(bucket);
                let rest = &match &mut self.joined {
                    Some(joined) => joined.update(bucket, lr, weights, gradients),
                    None => bucket.clone(),
                };
                let updated = parts::step(
                    burn,
                    catalog,
                    lr.clone(),
                    weights.take_parts(rest),
                    gradients.take_clipped(rest),
                );
                updated.into_iter().for_each(|(index, part)| weights.put_part(index, Some(part)));
            }
            Kind::Fused(fused) => {
                let span = |index: &usize| {
                    let entry = &catalog[*index];
                    let step = gradients.present[*index].then(|| SpanStep {
                        lr: lr.lr_from_param(entry.id, Some(&entry.path)) as f32,
                        weight_decay: fused.weight_decay(entry.id, &entry.path),
                        time: self.updates[*index] + 1,
                    });
                    Span { len: self.layout.own_room(*index), step }
                };
                let spans: Vec<_> = bucket.params.iter().map(span).filter(|span| span.len > 0).collect();
                let mut all: Vec<_> = [weights].into_iter().chain(&mut self.moments).collect();
                let moved = |flat: Tensor<1>, to: &Device| {
                    if self.is_on_the_host { flat.to_device(to) } else { flat }
                };
                let host = Device::flex();
                let flats = all.iter_mut().map(|tensors| moved(tensors.take_flat(bucket), &host)).collect();
                let gradient = moved(gradients.values.take_flat(bucket), &host);
                for (tensors, flat) in
                    all.into_iter().zip(fused.rule().apply(flats, gradient, &gradients.scale, &spans))
                {
                    tensors.put_flat(bucket, moved(flat, &catalog.device));
                }
            }
        }
    }

    /// The names in each parameter's state once it has had an update.
    pub(crate) fn state_names(&self) -> Result<Vec<BTreeSet<String>>, String> {
        let catalog = &self.layout.catalog;
        match &self.kind {
            Kind::Burn(burn) => probe::state_names(burn, catalog),
            Kind::Fused(fused) => {
                let time = matches!(fused.rule(), Rule::AdamW { .. }).then_some(&TIME);
                let names = fused.rule().state_names().iter().chain(time).map(|name| name.to_string());
                Ok(vec![names.collect(); catalog.len()])
            }
        }
    }

    /// A host copy of the state, by parameter.
    pub(crate) fn export(&self) -> Result<BTreeMap<usize, OptimizerState>, String> {
        let catalog = &self.layout.catalog;
        let fused = match &self.kind {
            Kind::Burn(burn) => {
                let mut states = record::read(burn, catalog)?;
                states.extend(self.joined.iter().flat_map(Joined::export));
                return Ok(states);
            }
            Kind::Fused(fused) => fused,
        };
        let mut states = BTreeMap::<usize, OptimizerState>::new();
        let all = Vec::from_iter(0..catalog.len());
        for (name, tensors) in fused.rule().state_names().iter().zip(&self.moments) {
            for (index, part) in
                tensors.parts(&all, None).into_iter().filter(|(index, _)| self.updates[*index] > 0)
            {
                let state = states.entry(index).or_default();
                state.tensors.insert(name.to_string(), part.into_data()?);
                if let Rule::AdamW { .. } = fused.rule() {
                    state.scalars.insert(TIME.into(), Scalar::UInt(self.updates[index]));
                }
            }
        }
        Ok(states)
    }

    /// Replaces the state. The names must be those of [`state_names`](Self::state_names).
    pub(crate) fn import(
        &mut self,
        mut states: BTreeMap<usize, OptimizerState>,
        updates: Vec<u64>,
    ) -> Result<(), String> {
        let catalog = &self.layout.catalog;
        self.joined.iter_mut().for_each(|joined| joined.import(&mut states));
        match &mut self.kind {
            Kind::Burn(burn) => *burn = record::write(burn, catalog, states)?,
            Kind::Fused(fused) => {
                self.moments.fill_with(|| OwnedTensors::new(&self.layout));
                for (index, mut state) in states {
                    for (name, tensors) in fused.rule().state_names().iter().zip(&mut self.moments) {
                        let data = state.tensors.remove(*name);
                        tensors.put_part(index, data.map(|data| AnyTensor::from_data(data, &catalog.device)));
                    }
                }
            }
        }
        self.updates = updates;
        Ok(())
    }
}
