//! Has one of Burn's optimizers update many tiny weights as one tensor, which gives the same bits.
//!
//! Weights are joined if a trial has shown that the optimizer treats their elements alone and alike, and for as long
//! as they have the same rate and a gradient in the same steps. Checkpoints have each one's own state.
//!
//! Only a model with hundreds of tiny weights has them joined. The trial cannot see which optimizer group a weight is
//! in, only how it is treated, and an ordinary model would gain nothing for that risk.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::optim::ModuleOptimizer;
use burn::tensor::{Bytes, TensorData};
use burn_ddp_kernels::AnyTensor;

use super::{Gradients, parts, probe, record};
use crate::params::{Bucket, Layout, OptimizerState, OwnedTensors, slice_shape};

type States = BTreeMap<usize, OptimizerState>;

/// Tiny weights that are updated as one tensor. Their optimizer keeps one state, under the first member's name.
struct Join {
    members: Bucket,
    optimizer: ModuleOptimizer,
}

/// How one of the plan's buckets is updated.
struct Division {
    bucket: Bucket,
    joins: Vec<Join>,
    rest: Bucket,
}

pub(super) struct Joined {
    /// A copy of the optimizer that has no state.
    fresh: ModuleOptimizer,
    layout: Arc<Layout>,
    /// For each weight, a number that is equal for weights that may be joined.
    kinds: Vec<Option<usize>>,
    divisions: Vec<Division>,
    /// The states of the weights that may be joined, but are not yet.
    loose: States,
}

impl Joined {
    /// `None` if no weight can be joined.
    pub(super) fn new(fresh: &ModuleOptimizer, layout: &Arc<Layout>) -> Option<Self> {
        let kinds = probe::joinable(fresh, &layout.catalog);
        kinds.iter().any(Option::is_some).then(|| Self {
            fresh: fresh.clone(),
            layout: layout.clone(),
            kinds,
            divisions: Vec::new(),
            loose: States::new(),
        })
    }

    /// Moves to the layout that freezing or unfreezing has made. Weights that have state keep their owners and their
    /// kinds.
    pub(super) fn switch_to(&mut self, layout: &Arc<Layout>) {
        self.dissolve(|_| true);
        self.kinds = probe::joinable(&self.fresh, &layout.catalog);
        self.layout = layout.clone();
    }

    pub(super) fn export(&self) -> States {
        let mut states = self.loose.clone();
        states.extend(
            self.divisions.iter().flat_map(|division| &division.joins).flat_map(|join| self.split(join)),
        );
        states
    }

    /// Replaces all its states with those in `states` that belong to tiny weights, and removes these from `states`.
    pub(super) fn import(&mut self, states: &mut States) {
        self.divisions.clear();
        self.loose = states.extract_if(.., |index, _| self.kinds[*index].is_some()).collect();
    }

    /// Updates the bucket's joined weights from their clipped gradients, and gives the weights that are left.
    pub(super) fn update(
        &mut self,
        bucket: &Bucket,
        lr: &ModuleLearningRate,
        weights: &mut OwnedTensors,
        gradients: &mut Gradients,
    ) -> Bucket {
        let catalog = self.layout.catalog.clone();
        let rate = |index: usize| {
            gradients.present[index]
                .then(|| lr.lr_from_param(catalog[index].id, Some(&catalog[index].path)).to_bits())
        };
        let is_uniform =
            |join: &Join| join.members.params.windows(2).all(|pair| rate(pair[0]) == rate(pair[1]));
        let holds = |division: &Division| division.bucket == *bucket && division.joins.iter().all(is_uniform);
        let position = self.divisions.iter().position(holds).unwrap_or_else(|| self.divide(bucket, rate));

        let Division { joins, rest, .. } = &mut self.divisions[position];
        for Join { members, optimizer } in
            joins.iter_mut().filter(|join| gradients.present[join.members.params[0]])
        {
            let first = members.params[0];
            let [weight, gradient] = [&mut *weights, &mut gradients.values].map(|tensors| {
                let flat = AnyTensor::from(tensors.take_flat(members));
                let shape = slice_shape(catalog[first].shape.len(), flat.elements());
                vec![(first, flat.reshape(&shape))]
            });
            let (_, updated) = parts::step(optimizer, &catalog, lr.clone(), weight, gradient).remove(0);
            weights.put_flat(members, updated.flat());
        }
        rest.clone()
    }

    /// Groups the bucket's weights into joins anew, and gives the index of that grouping. Weights that have once
    /// been separated stay so, which makes regrouping rare.
    fn divide(&mut self, bucket: &Bucket, rate: impl Fn(usize) -> Option<u64>) -> usize {
        let mut earlier = vec![None; self.kinds.len()];
        for join in self.divisions.iter().flat_map(|division| &division.joins) {
            join.members.params.iter().for_each(|index| earlier[*index] = Some(join.members.params[0]));
        }
        let mut is_member = vec![false; self.kinds.len()];
        bucket.params.iter().for_each(|index| is_member[*index] = true);
        self.dissolve(|division| division.bucket.params.iter().any(|index| is_member[*index]));

        let mut alike = BTreeMap::<_, Vec<usize>>::new();
        let mut rest = Vec::new();
        for index in bucket.params.iter().copied() {
            match self.kinds[index] {
                Some(kind) if !self.layout.own_range(index).is_empty() => {
                    let counts = self.loose.get(&index).map(|state| format!("{:?}", state.scalars));
                    alike.entry((kind, earlier[index], rate(index), counts)).or_default().push(index);
                }
                _ => rest.push(index),
            }
        }
        let of = |params: Vec<usize>| Bucket { params: params.into(), dtype: bucket.dtype };
        let joins = alike.into_values().map(|members| self.join(of(members))).collect();
        self.divisions.push(Division { bucket: bucket.clone(), joins, rest: of(rest) });
        self.divisions.len() - 1
    }

    fn dissolve(&mut self, is_affected: impl Fn(&Division) -> bool) {
        let affected: Vec<_> = self.divisions.extract_if(.., |division| is_affected(division)).collect();
        for join in affected.iter().flat_map(|division| &division.joins) {
            self.loose.extend(self.split(join));
        }
    }

    fn join(&mut self, members: Bucket) -> Join {
        let catalog = &self.layout.catalog;
        let first = members.params[0];
        let states: Vec<_> = members.params.iter().filter_map(|index| self.loose.remove(index)).collect();
        let Some(mut state) = states.first().cloned() else {
            return Join { members, optimizer: self.fresh.clone() };
        };
        for (name, data) in &mut state.tensors {
            let bytes: Vec<_> =
                states.iter().flat_map(|state| state.tensors[name].as_bytes()).copied().collect();
            let shape = slice_shape(catalog[first].shape.len(), bytes.len() / data.dtype().size());
            *data = TensorData::from_bytes(Bytes::from_bytes_vec(bytes), shape, data.dtype());
        }
        let optimizer = record::write(&self.fresh, catalog, States::from([(first, state)]));
        Join { members, optimizer: optimizer.expect("the trial wrote such a record") }
    }

    fn split(&self, Join { members, optimizer }: &Join) -> States {
        let states = record::read(optimizer, &self.layout.catalog).expect("the trial read such a record");
        let Some(whole) = states.get(&members.params[0]) else { return States::new() };
        let mut end = 0;
        let own = |index: &usize| {
            let start = end;
            let shape = self.layout.own_shape(*index);
            end += self.layout.own_range(*index).len();
            let cut = |(name, data): (&String, &TensorData)| {
                let bytes = data.as_bytes()[start * data.dtype().size()..end * data.dtype().size()].to_vec();
                let part = TensorData::from_bytes(Bytes::from_bytes_vec(bytes), shape.clone(), data.dtype());
                (name.clone(), part)
            };
            let tensors = whole.tensors.iter().map(cut).collect();
            (*index, OptimizerState { tensors, scalars: whole.scalars.clone() })
        };
        members.params.iter().map(own).collect()
    }
}
