//! Applies an optimizer to the elements that this rank owns.

mod average;
pub(crate) mod change;
mod joined;
mod muon;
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
use burn_ddp_allreduce::GroupError;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::update::{Rule, Scale, Span, SpanStep};
use burn_ddp_optim::FusedOptimizer;
use burn_pack::Scalar;

pub(crate) use self::average::Average;
pub(crate) use self::change::Change;
use self::joined::Joined;
use self::muon::Matrices;
pub(crate) use self::parts::register;
pub(crate) use self::rates::Rates;
pub(crate) use self::weights::Weights;
use crate::comm::Comm;
use crate::config::Slicing;
use crate::params::{Adam, Bucket, Catalog, Layout, OptimizerState, OwnedTensors, Plan, Role};
use crate::strategy::{Strategy, UpdateOn, UpdatedBy};

/// The name under which Burn's Adam counts a parameter's updates.
const TIME: &str = "momentum.time";

/// A step's averaged gradient, over the elements that this rank owns.
pub(crate) struct Gradients {
    /// The buckets to update in.
    pub(crate) plan: Arc<Plan>,
    pub(crate) values: OwnedTensors,
    /// Which parameters had a gradient on any rank.
    pub(crate) present: Vec<bool>,
    /// The factor that turns `values` into the clipped mean gradient. It has not been applied yet.
    pub(crate) scale: Scale,
    /// The learning rates of the ranks that gave any. A rank that is joining gives none.
    pub(crate) rates: Option<Rates>,
}

impl Gradients {
    /// Applies the scale to one bucket. Call it once for each of the plan's buckets.
    pub(crate) fn clip(&mut self, bucket: &Bucket) {
        let Scale::Known(scale) = self.scale else {
            unreachable!("only fused optimizers' steps are deferred")
        };
        if scale != 1.0 {
            let clipped = self.values.take_flat(bucket).mul_scalar(scale);
            self.values.put_flat(bucket, clipped);
        }
    }

    /// Removes the gradients of `params`, without those that no rank had.
    pub(crate) fn take_clipped(&mut self, params: &Bucket) -> Vec<(usize, AnyTensor)> {
        let mut parts = self.values.take_parts(params);
        parts.retain(|(index, _)| self.present[*index]);
        parts
    }
}

/// An optimizer that a replica can run. It converts from any of Burn's, and from a [`FusedOptimizer`].
#[derive(Clone, derive_more::Debug, derive_more::From)]
#[debug("Optimizer")]
#[from(ModuleOptimizer, FusedOptimizer)]
pub struct Optimizer(Kind);

#[derive(Clone, derive_more::From)]
enum Kind {
    Burn(ModuleOptimizer),
    Fused(FusedOptimizer),
}

impl Optimizer {
    /// Refuses a group that matches no parameter.
    pub(crate) fn check_groups(&self, catalog: &Catalog) -> Result<(), String> {
        match &self.0 {
            Kind::Burn(burn) => probe::check_groups(burn, catalog),
            Kind::Fused(fused) => {
                if fused.muon().is_some()
                    && !catalog.weights().any(|index| muon::takes(fused, &catalog[index]))
                {
                    return Err("Muon's group matches no parameter of two dimensions or more".into());
                }
                fused.decay_groups().iter().try_for_each(|(group, decay)| {
                    let name =
                        if *decay == 0.0 { "a group without decay" } else { "a group with its own decay" };
                    catalog.check_matches(group, name)
                })
            }
        }
    }

    pub(crate) fn traits(&self) -> UpdatedBy {
        match &self.0 {
            Kind::Fused(fused) => UpdatedBy::FusedOptimizer { has_muon: fused.muon().is_some() },
            Kind::Burn(burn) => UpdatedBy::BurnOptimizer {
                clips: burn.has_gradient_clipping(),
                has_state: !burn.to_record().is_empty(),
            },
        }
    }

    /// Which parameters may be cut into slices, or why the optimizer cannot train them.
    pub(crate) fn sliceable(&self, strategy: &Strategy, catalog: &Catalog) -> Result<Vec<bool>, String> {
        let mut trainable = catalog.with_role(Role::Trainable).map(|index| &catalog[index]);
        match (&self.0, strategy.config.slicing, trainable.find(|entry| entry.dtype != DType::F32)) {
            (Kind::Fused(_), _, Some(entry)) => Err(format!(
                "a fused optimizer needs f32 weights, but `{}` is {}: use `Precision::Bf16`, or one of Burn's",
                entry.path,
                entry.dtype.name()
            )),
            (Kind::Burn(burn), Slicing::Probe, _) => Ok(probe::sliceable(burn, catalog)),
            (Kind::Fused(fused), Slicing::Always, _) => {
                Ok(catalog.entries.iter().map(|entry| !muon::takes(fused, entry)).collect())
            }
            (_, slicing, _) => Ok(vec![slicing == Slicing::Always; catalog.len()]),
        }
    }

    /// Which variant of Adam this is, if any. It is tried on the largest weight.
    fn adam(&self, catalog: &Catalog) -> Option<Adam> {
        let largest = catalog.optimized().max_by_key(|index| catalog[*index].len())?;
        match &self.0 {
            Kind::Burn(burn) => probe::adam(burn, catalog, largest),
            Kind::Fused(fused) => matches!(fused.rule(), Rule::AdamW { .. }).then(|| {
                let decays = fused.weight_decay(catalog[largest].id, &catalog[largest].path) > 0.0;
                if decays { Adam::Decoupled } else { Adam::NoDecay }
            }),
        }
    }

    fn matrices(&self, comm: &Comm) -> Option<Matrices> {
        let Kind::Fused(fused) = &self.0 else { return None };
        Matrices::new(fused, comm.layout(), comm.calls.copies.clone())
    }

    /// For each parameter, whether its update may differ between copies. Each rank of a GPU job tunes its own
    /// kernels, so a sum over a tensor may differ in its last bits.
    fn may_round_by_rank(&self, update_on: UpdateOn, catalog: &Catalog) -> Vec<bool> {
        match &self.0 {
            Kind::Burn(burn) if update_on == UpdateOn::EachCopy && catalog.device != Device::flex() => {
                let clips = burn.has_gradient_clipping();
                probe::sliceable(burn, catalog)
                    .into_iter()
                    .map(|is_by_element| clips || !is_by_element)
                    .collect()
            }
            _ => vec![update_on == UpdateOn::FirstCopy; catalog.len()],
        }
    }
}

pub(crate) struct Updater {
    pub(crate) optimizer: Optimizer,
    layout: Arc<Layout>,
    /// A fused optimizer's state tensors.
    moments: Vec<OwnedTensors>,
    matrices: Option<Matrices>,
    /// The state of a Burn optimizer's tiny weights.
    joined: Option<Joined>,
    /// How many updates each parameter has had.
    pub(crate) updates: Vec<u64>,
    update_on: UpdateOn,
    /// For each parameter, whether all copies take the first copy's result instead of their own.
    has_one_owner: Vec<bool>,
    pub(crate) adam: Option<Adam>,
}

impl Updater {
    pub(crate) fn new(optimizer: Optimizer, comm: &Comm) -> Self {
        let (layout, catalog) = (comm.layout(), comm.catalog());
        let Strategy { update_on, may_join_weights, .. } = *comm.strategy;
        // A GPU's kernels may round differently for a tensor of another size.
        let joins = may_join_weights
            && catalog.device == Device::flex()
            && catalog.entries.iter().any(|entry| entry.is_tiny);
        let (moments, joined) = match &optimizer.0 {
            Kind::Burn(burn) => (0, joins.then(|| Joined::new(burn, layout)).flatten()),
            Kind::Fused(fused) => (fused.rule().state_names().len(), None),
        };
        Self {
            layout: layout.clone(),
            moments: (0..moments).map(|_| OwnedTensors::new(layout)).collect(),
            matrices: optimizer.matrices(comm),
            joined,
            updates: vec![0; catalog.len()],
            update_on,
            has_one_owner: optimizer.may_round_by_rank(update_on, catalog),
            adam: optimizer.adam(catalog),
            optimizer,
        }
    }

    /// For a run's summary. Burn does not show its optimizers' settings.
    pub(crate) fn describe(&self) -> String {
        match (&self.optimizer.0, self.adam) {
            (Kind::Fused(fused), _) => fused.to_string(),
            (Kind::Burn(_), Some(adam)) => format!("Burn's {adam}"),
            (Kind::Burn(_), None) => "one of Burn's".into(),
        }
    }

    /// Whether ranks must take the bucket's new weights from their first copy.
    pub(crate) fn has_one_owner(&self, bucket: &Bucket) -> bool {
        bucket.params.iter().any(|index| self.has_one_owner[*index])
    }

    /// Moves to a new layout, in which the weights that have state must keep their owners.
    pub(crate) fn switch_to(&mut self, comm: &Comm) {
        let layout = comm.layout();
        let velocity = self.matrices.take().map(|matrices| matrices.velocity);
        self.matrices = self.optimizer.matrices(comm);
        if let Some((matrices, velocity)) = self.matrices.as_mut().zip(velocity) {
            matrices.velocity = velocity;
        }
        let has_state = |index: &usize| self.updates[*index] > 0;
        for tensors in
            self.moments.iter_mut().chain(self.matrices.iter_mut().map(|matrices| &mut matrices.velocity))
        {
            *tensors = tensors.moved_to(layout);
            (0..self.updates.len())
                .filter(|index| !has_state(index))
                .for_each(|index| tensors.put_part(index, None));
        }
        self.joined.iter_mut().for_each(|joined| joined.switch_to(layout));
        self.layout = layout.clone();
        self.has_one_owner = self.optimizer.may_round_by_rank(self.update_on, &layout.catalog);
    }

    /// Notes that these parameters have had an update, once that is known.
    pub(crate) fn count(&mut self, updated: &[bool]) {
        self.updates.iter_mut().zip(updated).for_each(|(count, is_updated)| *count += u64::from(*is_updated));
    }

    /// Comes before a step's first [`update`](Self::update). It says whether those will receive weights from other ranks.
    pub(crate) fn prepare(
        &mut self,
        lr: &ModuleLearningRate,
        weights: &OwnedTensors,
        gradients: &Gradients,
    ) -> bool {
        self.matrices.iter_mut().for_each(|matrices| matrices.prepare(lr, weights, gradients));
        self.matrices.as_ref().is_some_and(Matrices::are_shared)
    }

    /// Comes after a step's last update. The weights are complete even if this gives a fault.
    pub(crate) fn finish(&mut self) -> Result<(), GroupError> {
        self.matrices.as_mut().and_then(|matrices| matrices.fault.take()).map_or(Ok(()), Err)
    }

    pub(crate) fn update(
        &mut self,
        bucket: &Bucket,
        lr: &ModuleLearningRate,
        weights: &mut OwnedTensors,
        gradients: &mut Gradients,
    ) {
        let catalog = &self.layout.catalog;
        match &mut self.optimizer.0 {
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
                let bucket = &match &mut self.matrices {
                    Some(matrices) => matrices.update(bucket, lr, weights, gradients),
                    None => bucket.clone(),
                };
                if bucket.params.is_empty() {
                    return;
                }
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
                    if self.update_on == UpdateOn::Host { flat.to_device(to) } else { flat }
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
        match &self.optimizer.0 {
            Kind::Burn(burn) => probe::state_names(burn, catalog),
            Kind::Fused(fused) => {
                let time = matches!(fused.rule(), Rule::AdamW { .. }).then_some(&TIME);
                let names = fused.rule().state_names().iter().chain(time).map(|name| name.to_string());
                let names = BTreeSet::from_iter(names);
                let of = |entry| {
                    if muon::takes(fused, entry) { [muon::VELOCITY.into()].into() } else { names.clone() }
                };
                Ok(catalog.entries.iter().map(of).collect())
            }
        }
    }

    /// A host copy of the state, by parameter.
    pub(crate) fn export(&self) -> Result<BTreeMap<usize, OptimizerState>, String> {
        let catalog = &self.layout.catalog;
        let fused = match &self.optimizer.0 {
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
            for (index, part) in tensors.parts(&all).into_iter().filter(|(index, _)| self.updates[*index] > 0)
            {
                let state = states.entry(index).or_default();
                state.tensors.insert(name.to_string(), part.into_data()?);
                if let Rule::AdamW { .. } = fused.rule() {
                    state.scalars.insert(TIME.into(), Scalar::UInt(self.updates[index]));
                }
            }
        }
        let velocity = self.matrices.iter().flat_map(|matrices| matrices.velocity.parts(&all));
        for (index, part) in velocity.filter(|(index, _)| self.updates[*index] > 0) {
            states.entry(index).or_default().tensors.insert(muon::VELOCITY.into(), part.into_data()?);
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
        match &mut self.optimizer.0 {
            Kind::Burn(burn) => *burn = record::write(burn, catalog, states)?,
            Kind::Fused(fused) => {
                self.moments.fill_with(|| OwnedTensors::new(&self.layout));
                let load = |data| AnyTensor::from_data(data, &catalog.device);
                if let Some(Matrices { velocity, .. }) = &mut self.matrices {
                    *velocity = OwnedTensors::new(&self.layout);
                    for (index, mut state) in
                        states.extract_if(.., |index, _| muon::takes(fused, &catalog[*index]))
                    {
                        velocity.put_part(index, state.tensors.remove(muon::VELOCITY).map(load));
                    }
                }
                for (index, mut state) in states {
                    for (name, tensors) in fused.rule().state_names().iter().zip(&mut self.moments) {
                        tensors.put_part(index, state.tensors.remove(*name).map(load));
                    }
                }
            }
        }
        self.updates = updates;
        Ok(())
    }
}
