//! Runs Muon on the matrices that this rank owns, and shares that work among the ranks that hold copies of them.
//!
//! Every copy keeps the velocity, which is cheap. One of them computes the new weight, and the others receive it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Param, ParamId};
use burn::nn::Linear;
use burn::tensor::Tensor;
use burn_ddp_allreduce::{Group, GroupError};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::update::Scale;
use burn_ddp_optim::{FusedOptimizer, Muon};

use super::Gradients;
use crate::params::{Bucket, Entry, Layout, OwnedTensors, assign_evenly};

/// As in Burn's Muon.
pub(super) const VELOCITY: &str = "momentum.velocity";

pub(super) fn takes(fused: &FusedOptimizer, entry: &Entry) -> bool {
    let is_matrix = entry.shape.len() >= 2 && entry.len() > 0;
    is_matrix && fused.muon().is_some_and(|(group, _)| group.matches(&entry.id, Some(&entry.path)))
}

pub(super) struct Matrices {
    muon: Muon,
    layout: Arc<Layout>,
    copies: Option<Group>,
    /// For each of Muon's parameters that this rank owns, the copy that computes it.
    workers: BTreeMap<usize, usize>,
    pub(super) velocity: OwnedTensors,
    /// This copy's new weights, until their bucket's turn.
    prepared: HashMap<usize, Tensor<1>>,
    /// Why this step's weights could not be received. This rank has then computed them itself.
    pub(super) fault: Option<GroupError>,
}

impl Matrices {
    /// `None` if the optimizer has no Muon.
    pub(super) fn new(fused: &FusedOptimizer, layout: &Arc<Layout>, copies: Option<Group>) -> Option<Self> {
        let muon = fused.muon()?.1;
        let catalog = &layout.catalog;
        let is_own = |index: &usize| takes(fused, &catalog[*index]) && !layout.own_range(*index).is_empty();
        let cost = |index: usize| {
            let entry = &catalog[index];
            entry.len() * entry.shape[0].min(entry.len() / entry.shape[0])
        };
        let ranks = copies.as_ref().map_or(1, Group::world_size);
        Some(Self {
            muon,
            layout: layout.clone(),
            copies,
            workers: assign_evenly(catalog.optimized().filter(is_own), cost, ranks),
            velocity: OwnedTensors::new(layout),
            prepared: HashMap::new(),
            fault: None,
        })
    }

    pub(super) fn are_shared(&self) -> bool {
        self.copies.is_some()
    }

    /// Computes this copy's share of all buckets. A bucket at a time, copies would wait for each other's turns.
    pub(super) fn prepare(&mut self, lr: &ModuleLearningRate, weights: &OwnedTensors, gradients: &Gradients) {
        let Some(copies) = &self.copies else { return };
        let own = self
            .workers
            .iter()
            .filter(|(index, worker)| **worker == copies.rank() && gradients.present[**index]);
        let own = Vec::from_iter(own.map(|(index, _)| *index));
        for ((index, weight), (_, gradient)) in
            weights.parts(&own).into_iter().zip(gradients.values.parts(&own))
        {
            let [_, direction] = self.advance(index, gradient, &gradients.scale);
            self.prepared.insert(index, self.compute(index, weight, direction, lr));
        }
    }

    /// Updates the bucket's matrices, and gives the parameters that are left. Collective among the copies.
    pub(super) fn update(
        &mut self,
        bucket: &Bucket,
        lr: &ModuleLearningRate,
        weights: &mut OwnedTensors,
        gradients: &mut Gradients,
    ) -> Bucket {
        let (own, rest): (Vec<_>, Vec<_>) =
            bucket.params.iter().partition(|index| self.workers.contains_key(index));
        let [own, rest] = [own, rest].map(|params| Bucket { params: params.into(), dtype: bucket.dtype });
        for (index, gradient) in gradients.take_clipped(&own) {
            let (_, weight) = weights.parts(&[index]).remove(0);
            let [velocity, direction] = self.advance(index, gradient, &gradients.scale);
            let prepared = self.prepared.remove(&index);
            let received = self.receive(index, prepared.clone().unwrap_or_else(|| direction.clone()));
            let new =
                received.or(prepared).unwrap_or_else(|| self.compute(index, weight.clone(), direction, lr));
            let shape = weight.shape();
            let settle = |old: AnyTensor, new: Tensor<1>| {
                let new = AnyTensor::from(new).reshape(&shape);
                Some(match &gradients.scale {
                    Scale::Known(_) => new,
                    Scale::Decided(verdict) => verdict.choose(old, new),
                })
            };
            self.velocity.put_part(index, settle(self.velocity_of(index).into(), velocity));
            weights.put_part(index, settle(weight, new));
        }
        rest
    }

    /// `None` if there is no other copy, or one has been lost.
    fn receive(&mut self, index: usize, own: Tensor<1>) -> Option<Tensor<1>> {
        let copies = self.copies.as_ref().filter(|_| self.fault.is_none())?;
        copies.broadcast(own, self.workers[&index]).wait().map_err(|fault| self.fault = Some(fault)).ok()
    }

    fn velocity_of(&self, index: usize) -> Tensor<1> {
        let catalog = &self.layout.catalog;
        match self.velocity.parts(&[index]).pop() {
            Some((_, velocity)) => velocity.flat(),
            None => Tensor::zeros([catalog[index].len()], (&catalog.device, catalog[index].dtype)),
        }
    }

    fn advance(&self, index: usize, gradient: AnyTensor, scale: &Scale) -> [Tensor<1>; 2] {
        let gradient = match scale {
            Scale::Known(scale) => gradient.flat() * *scale,
            Scale::Decided(verdict) => verdict.scale(gradient.flat()),
        };
        self.muon.advance(self.velocity_of(index), gradient)
    }

    fn compute(
        &self,
        index: usize,
        weight: AnyTensor,
        direction: Tensor<1>,
        lr: &ModuleLearningRate,
    ) -> Tensor<1> {
        let entry = &self.layout.catalog[index];
        // Burn's linear layer has a column for each output, and its other layers have a row.
        let turn = |matrix: Tensor<2>| if entry.is_in("Linear") { matrix.transpose() } else { matrix };
        let shape = [entry.shape[0], entry.len() / entry.shape[0]];
        let [weight, direction] = [weight.flat(), direction].map(|flat| turn(flat.reshape(shape)));
        let lr = lr.lr_from_param(entry.id, Some(&entry.path));
        turn(self.muon.update(weight, direction, lr, product)).flatten(0, 1)
    }
}

fn product(left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
    burn_ddp_layers::linear(&Linear { weight: Param::initialized(ParamId::new(), right), bias: None }, left)
}
