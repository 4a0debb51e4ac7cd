//! The weights that this rank owns, and how the model gets its copy of them.
//!
//! The model holds views or casts of what is here. They are taken out of it during an update, so
//! that the update can work in place and old weights are freed as new ones appear.

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::Pending;
use burn_ddp_kernels::{AnyTensor, failed, unreadable};

use super::change::{self, Change};
use crate::autodiff::lost;
use crate::comm::{Comm, start};
use crate::config::Precision;
use crate::error::Result;
use crate::params::buffers::Unrounded;
use crate::params::walk::{self, Held, Install};
use crate::params::{Bucket, Entry, OwnedTensors, Plan, Role, bucket_cap};

/// Whole tensors by position, on their way into a model.
type Tensors = Vec<Option<AnyTensor>>;

pub(crate) struct Weights {
    comm: Comm,
    precision: Precision,
    pub(crate) own: OwnedTensors,
    pub(crate) unrounded: Unrounded,
    /// For each weight, a tensor in its shape that takes no memory, and has no values.
    stand_ins: Tensors,
    /// Drawn anew whenever the frozen weights may have changed.
    frozen_stamp: u64,
    /// If true, this rank keeps its own elements apart from the result of a gather. A gather that breaks then cannot
    /// spoil them.
    pub(crate) keeps_own_copy: bool,
}

/// A bucket's whole weights, as they travel.
type Published = Pending<Vec<(usize, AnyTensor)>>;

impl Weights {
    /// Takes over rank 0's weights. Under parameter sharding only one is whole at a time.
    pub(crate) fn adopt<M: Module>(comm: &Comm, model: M) -> Result<(M, Self)> {
        let config = comm.config();
        let catalog = comm.catalog();
        let precision = config.precision;
        let stand_in = |(index, entry): (usize, &Entry)| {
            let dtype = precision.of(entry.dtype);
            let why = format!(
                "`{}` has no values here, because the model is sharded or its job failed in mid-update: \
                 read or keep `replica.whole_model()`",
                entry.path
            );
            (entry.role != Role::Buffer).then(|| {
                if entry.len() == 0 {
                    AnyTensor::from(Tensor::<1>::empty([0], (&catalog.device, dtype))).reshape(&entry.shape)
                } else if comm.is_resident(index) {
                    unreadable(&catalog.device, dtype, why).spread(&entry.shape)
                } else {
                    failed(&catalog.device, dtype, &entry.shape, why)
                }
            })
        };
        let mut weights = Self {
            comm: comm.clone(),
            precision,
            own: OwnedTensors::new(comm.layout()),
            stand_ins: catalog.entries.iter().enumerate().map(stand_in).collect(),
            unrounded: Unrounded::default(),
            frozen_stamp: rand::random(),
            keeps_own_copy: false,
        };
        let model =
            start::broadcast(comm.group(), catalog, model, |index, whole| weights.keep(index, whole))?;
        weights.lend_shards();
        Ok((model, weights))
    }

    /// Keeps this rank's part of `whole`, and returns what the model holds for it.
    fn keep(&mut self, index: usize, whole: AnyTensor) -> AnyTensor {
        let layout = self.comm.layout();
        let dtype = whole.dtype();
        let resident = self.comm.is_resident(index);
        if layout.catalog[index].role != Role::Buffer {
            let mut part = layout.own_part(index, whole.clone());
            if layout.is_divided() && (!resident || self.precision != Precision::Full) {
                part = part.map(|part| layout.copy_part(index, part));
            }
            self.own.put_part(index, part);
        } else {
            self.unrounded.keep(index, whole.clone(), self.precision);
        }
        match &self.stand_ins[index] {
            Some(stand_in) if !resident => stand_in.clone(),
            _ => whole.cast(self.precision.of(dtype)),
        }
    }

    /// Lets the gatherer serve the current shards.
    fn lend_shards(&self) {
        if let Some(gatherer) = &self.comm.gatherer {
            let gathered = self.comm.catalog().weights().filter(|index| !self.comm.is_resident(*index));
            gatherer.lend(self.own.parts(&Vec::from_iter(gathered)));
        }
    }

    /// Hands the shards to the gatherer for good. That is for weights that never change, which need no copy in full
    /// precision.
    pub(crate) fn leave_to_gatherer(mut self) {
        let parts = self.own_parts();
        self.own = OwnedTensors::new(self.comm.layout());
        for (index, part) in parts {
            let cast = part.clone().cast(self.precision.of(part.dtype()));
            self.comm.gatherer.iter().for_each(|gatherer| gatherer.lend(vec![(index, cast.clone())]));
        }
    }

    /// `None` if no weight is frozen.
    pub(crate) fn frozen_stamp(&self) -> Option<u64> {
        self.comm.catalog().with_role(Role::Frozen).next().map(|_| self.frozen_stamp)
    }

    /// Puts `others` in the place of their weights from the next [`Self::update`] on, and gives what was there.
    pub(crate) fn stand_aside(&mut self, others: Vec<(usize, AnyTensor)>) -> OwnedTensors {
        let catalog = self.comm.catalog();
        let mut own = OwnedTensors::new(self.comm.layout());
        for (index, part) in self.own_parts().into_iter().chain(others) {
            own.put_part(index, Some(part.cast(catalog[index].dtype)));
        }
        std::mem::replace(&mut self.own, own)
    }

    /// This rank's elements of every weight.
    pub(crate) fn own_parts(&self) -> Vec<(usize, AnyTensor)> {
        self.own.parts(&Vec::from_iter(self.comm.catalog().weights()))
    }

    /// The model keeps its weights until the next [`Self::update`].
    pub(crate) fn set_own_parts(&mut self, parts: Vec<(usize, AnyTensor)>, frozen_stamp: Option<u64>) {
        self.frozen_stamp = frozen_stamp.unwrap_or_else(rand::random);
        self.own = OwnedTensors::new(self.comm.layout());
        parts.into_iter().for_each(|(index, part)| self.own.put_part(index, Some(part)));
    }

    /// Has `change` make new values of all weights, which the model gets at the next [`Self::update`].
    pub(crate) fn change(&mut self, change: Change) -> Result<()> {
        let indices = Vec::from_iter(self.comm.catalog().weights());
        self.own = change::apply(&self.comm, &self.own, &indices, 0, Some(change))?;
        self.frozen_stamp = rand::random();
        Ok(())
    }

    /// Takes on the owners that `comm` has, after freezing or unfreezing.
    pub(crate) fn switch_to(&mut self, comm: &Comm) -> Result<()> {
        let old = self.comm.layout();
        let new = comm.layout();
        let moving: Vec<_> =
            new.catalog.weights().filter(|index| old.has_other_owners_in(new, *index)).collect();
        let mut own = self.own.moved_to(new);
        for bucket in self.buckets_of(&moving) {
            bucket.params.iter().for_each(|index| own.put_part(*index, None));
            for (index, whole) in self.start_whole(&bucket, bucket.dtype).wait()? {
                own.put_part(index, new.own_part(index, whole).map(|part| new.copy_part(index, part)));
            }
        }
        if let Some(gatherer) = &self.comm.gatherer {
            gatherer.withdraw(new.catalog.weights());
            gatherer.lend(Vec::new());
        }
        self.own = own;
        self.comm = comm.clone();
        self.frozen_stamp = rand::random();
        Ok(())
    }

    /// Runs `change` on each bucket's own weights, and gives the model the result. If that breaks off, the
    /// model becomes `skeleton`, marked as lost.
    pub(crate) fn update<M: Module>(
        &mut self,
        model: &mut Held<M>,
        skeleton: &M,
        buckets: &[Bucket],
        change: impl FnMut(&Bucket, &mut OwnedTensors) -> Result<()>,
    ) -> Result<()> {
        model.change(|model| self.withdraw(model, buckets));
        let tensors =
            self.run(buckets, change).inspect_err(|_| model.change(|_| lost::mark(self.hollow(skeleton))))?;
        model.change(|model| walk::replace(model, Install::Training(self.comm.catalog()), &tensors));
        self.lend_shards();
        Ok(())
    }

    /// A sharded bucket is gathered while the next one changes. If that fails, the rest still change, so that this
    /// rank's elements are all of one step.
    fn run(
        &mut self,
        buckets: &[Bucket],
        mut change: impl FnMut(&Bucket, &mut OwnedTensors) -> Result<()>,
    ) -> Result<Tensors> {
        let mut tensors = vec![None; self.stand_ins.len()];
        let mut travelling = None;
        let mut outcome = Ok(());
        for bucket in buckets {
            change(bucket, &mut self.own)?;
            if outcome.is_ok()
                && let Some(earlier) = travelling.replace(self.publish(bucket))
            {
                outcome = self.receive(earlier, &mut tensors);
            }
        }
        outcome?;
        travelling.map_or(Ok(()), |last| self.receive(last, &mut tensors))?;
        AnyTensor::store_channels_last(&mut tensors);
        Ok(tensors)
    }

    /// A training model that has yet to get its weights.
    pub(crate) fn hollow<M: Module>(&self, skeleton: &M) -> M {
        walk::replace(skeleton.clone(), Install::Training(self.comm.catalog()), &self.stand_ins)
    }

    /// A clone of `model` that keeps no weight alive.
    pub(crate) fn skeleton<M: Module>(&self, model: &M) -> M {
        walk::replace(model.clone(), Install::Plain, &self.stand_ins)
    }

    /// Drops the model's and the gatherer's references to the weights in `buckets`.
    fn withdraw<M: Module>(&self, model: M, buckets: &[Bucket]) -> M {
        if let Some(gatherer) = &self.comm.gatherer {
            gatherer.withdraw(buckets.iter().flat_map(|bucket| bucket.params.iter().copied()));
        }
        // Copying a bucket of tiny weights costs less than taking each out.
        let catalog = self.comm.catalog();
        let large =
            buckets.iter().filter(|bucket| bucket.params.iter().any(|index| !catalog[*index].is_tiny));
        let mut stand_ins = vec![None; self.stand_ins.len()];
        for index in
            large.flat_map(|bucket| bucket.params.iter()).filter(|index| self.comm.is_resident(**index))
        {
            stand_ins[*index].clone_from(&self.stand_ins[*index]);
        }
        if stand_ins.iter().all(Option::is_none) {
            model
        } else {
            walk::replace(model, Install::Plain, &stand_ins)
        }
    }

    /// Starts making the model's copy of the bucket's resident weights.
    fn publish(&self, bucket: &Bucket) -> Published {
        let resident = bucket.params.iter().copied().filter(|index| self.comm.is_resident(*index)).collect();
        self.start_whole(&Bucket { params: resident, dtype: bucket.dtype }, self.precision.of(bucket.dtype))
    }

    fn start_whole(&self, bucket: &Bucket, dtype: DType) -> Published {
        if bucket.params.is_empty() || !self.comm.layout().is_divided() {
            return Pending::ready(Ok(self.own.cast_parts(bucket, dtype)));
        }
        self.comm.gather_whole(bucket, self.own.flat(bucket, dtype))
    }

    /// Waits for a published bucket, and puts it in `tensors`.
    fn receive(&mut self, published: Published, tensors: &mut Tensors) -> Result<()> {
        // The model gets the same values, so a view of them can replace this rank's own copy.
        let shares_memory = self.comm.layout().is_divided()
            && !self.keeps_own_copy
            && self.comm.gatherer.is_none()
            && self.precision == Precision::Full;
        let layout = self.comm.layout();
        for (index, whole) in published.wait()? {
            if shares_memory {
                self.own.put_part(index, layout.own_part(index, whole.clone()));
            }
            tensors[index] = Some(whole);
        }
        Ok(())
    }

    /// The plan's buckets, followed by some for the frozen weights.
    pub(crate) fn with_frozen(&self, plan: &Plan) -> Vec<Bucket> {
        let frozen = Vec::from_iter(self.comm.catalog().with_role(Role::Frozen));
        [plan.buckets.clone(), self.buckets_of(&frozen)].concat()
    }

    fn buckets_of(&self, params: &[usize]) -> Vec<Bucket> {
        let catalog = self.comm.catalog();
        Bucket::group(catalog, params, bucket_cap(catalog, self.comm.config().bucket_bytes))
    }
}
