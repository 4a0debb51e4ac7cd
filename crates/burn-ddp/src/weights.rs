//! The weights that this rank owns, and how the model gets its copy of them.
//!
//! The model holds views or casts of what is here. They are taken out of it during an update, so
//! that the update can work in place and old weights are freed as new ones appear.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Tensor};
use burn_ddp_allreduce::{Group, Pending};
use burn_ddp_support::AnyTensor;

use crate::column::Column;
use crate::error::Result;
use crate::layout::Layout;
use crate::model::walk::{self, Install};
use crate::model::{Role, start};
use crate::reduce::{Bucket, bucket_cap};
use crate::shard::{self, Gatherer};
use crate::{DdpConfig, Precision, Sharding};

/// Whole tensors by position, on their way into a model.
pub(crate) type Tensors = Vec<Option<AnyTensor>>;

pub(crate) struct Weights {
    group: Group,
    layout: Arc<Layout>,
    precision: Precision,
    bucket_bytes: usize,
    pub(crate) own: Column,
    pub(crate) gatherer: Option<Gatherer>,
    /// For each weight, a NaN in its shape that takes no memory.
    stand_ins: Tensors,
}

/// A bucket's whole weights, as they travel.
pub(crate) enum Published {
    Here(Vec<(usize, AnyTensor)>),
    Gathering(Bucket, Pending<Tensor<1>>),
}

impl Weights {
    /// Takes over rank 0's weights. Under parameter sharding only one is whole at a time.
    pub(crate) fn adopt<M: Module>(
        config: &DdpConfig,
        group: &Group,
        layout: &Arc<Layout>,
        model: M,
    ) -> Result<(M, Self)> {
        let (catalog, precision) = (&layout.catalog, config.precision);
        let bucket_bytes = bucket_cap(catalog, config.bucket_bytes);
        let gathers = config.sharding == Sharding::Parameters;
        let stand_in = |entry: &crate::model::Entry| {
            let nan = Tensor::<1>::full([1], f32::NAN, (&catalog.device, precision.of(entry.dtype)));
            AnyTensor::from(nan).spread(&entry.shape)
        };
        let mut weights = Self {
            group: group.clone(),
            layout: layout.clone(),
            precision,
            bucket_bytes,
            own: Column::new(layout),
            gatherer: gathers.then(|| Gatherer::new(group, layout.clone(), precision, bucket_bytes)),
            stand_ins: catalog
                .entries
                .iter()
                .map(|entry| (entry.role != Role::Buffer).then(|| stand_in(entry)))
                .collect(),
        };
        let model = start::broadcast(group, catalog, model, |index, whole| weights.keep(index, whole))?;
        weights.lend_shards();
        Ok((model, weights))
    }

    /// Keeps this rank's part of `whole`, and returns what the model holds for it.
    fn keep(&mut self, index: usize, whole: AnyTensor) -> AnyTensor {
        let (layout, dtype) = (&self.layout, whole.dtype());
        let resident = self.is_resident(index);
        if layout.catalog[index].role != Role::Buffer {
            let mut part = layout.own_part(index, whole.clone());
            // A view would keep the whole tensor alive.
            if layout.is_divided() && (!resident || self.precision != Precision::Full) {
                let copy = |part| {
                    AnyTensor::from(
                        layout.run(layout.pack_own(&[index], |_| Some(AnyTensor::clone(&part))), dtype),
                    )
                };
                part = part.map(|part| copy(part).reshape(&layout.own_shape(index)));
            }
            self.own.put_part(index, part);
        }
        match &self.stand_ins[index] {
            Some(stand_in) if !resident => stand_in.clone(),
            _ => whole.cast(self.precision.of(dtype)),
        }
    }

    fn is_resident(&self, index: usize) -> bool {
        self.gatherer.is_none() || !shard::is_gathered(&self.layout.catalog[index])
    }

    /// Lets the gatherer serve the current shards.
    pub(crate) fn lend_shards(&self) {
        if let Some(gatherer) = &self.gatherer {
            gatherer.set_shards(self.own.parts(&self.layout.catalog.weights().collect::<Vec<_>>(), None));
        }
    }

    /// A clone of `model` that keeps no weight alive.
    pub(crate) fn skeleton<M: Module>(&self, model: &M) -> M {
        walk::replace(model.clone(), Install::Plain, &self.stand_ins)
    }

    /// Drops the model's and the gatherer's references to the weights in `buckets`.
    pub(crate) fn withdraw<M: Module>(&self, model: M, buckets: &[Bucket]) -> M {
        self.gatherer.iter().for_each(|gatherer| gatherer.set_shards(Vec::new()));
        let mut stand_ins = vec![None; self.stand_ins.len()];
        for index in
            buckets.iter().flat_map(|bucket| bucket.params.iter()).filter(|index| self.is_resident(**index))
        {
            stand_ins[*index].clone_from(&self.stand_ins[*index]);
        }
        walk::replace(model, Install::Plain, &stand_ins)
    }

    /// Starts making the model's copy of the bucket's resident weights.
    pub(crate) fn publish(&self, bucket: &Bucket) -> Published {
        let dtype = self.precision.of(bucket.dtype);
        if bucket.params.iter().all(|index| self.is_resident(*index)) {
            return self.start_whole(bucket, dtype);
        }
        let resident: Vec<_> =
            bucket.params.iter().copied().filter(|index| self.is_resident(*index)).collect();
        let mut parts = self.own.parts(&bucket.params, None);
        parts.retain(|(index, _)| self.is_resident(*index));
        self.start_parts(Bucket { params: resident.into(), dtype: bucket.dtype }, parts, dtype)
    }

    fn start_whole(&self, bucket: &Bucket, dtype: DType) -> Published {
        if !self.layout.is_divided() {
            return Published::Here(self.own.parts(&bucket.params, Some(dtype)));
        }
        let pending = self.group.gather_parts(self.own.flat(bucket, dtype), self.layout.cuts(&bucket.params));
        Published::Gathering(bucket.clone(), pending)
    }

    fn start_parts(&self, bucket: Bucket, parts: Vec<(usize, AnyTensor)>, dtype: DType) -> Published {
        if bucket.params.is_empty() || !self.layout.is_divided() {
            return Published::Here(
                parts.into_iter().map(|(index, part)| (index, part.cast(dtype))).collect(),
            );
        }
        let mut parts: std::collections::HashMap<_, _> = parts.into_iter().collect();
        let own = self.layout.run(self.layout.pack_own(&bucket.params, |index| parts.remove(&index)), dtype);
        let pending = self.group.gather_parts(own, self.layout.cuts(&bucket.params));
        Published::Gathering(bucket, pending)
    }

    /// Waits for a published bucket, and puts it in `tensors`.
    pub(crate) fn receive(&mut self, published: Published, tensors: &mut Tensors) -> Result<()> {
        let gathered =
            if let Published::Gathering(bucket, _) = &published { Some(bucket.clone()) } else { None };
        self.wait(published, tensors)?;
        // The model now has the same values, so a view of them can replace this rank's own copy.
        if let Some(bucket) =
            gathered.filter(|_| self.gatherer.is_none() && self.precision == Precision::Full)
        {
            self.own.take_parts(&bucket);
            for index in bucket.params.iter() {
                self.own.put_part(
                    *index,
                    tensors[*index].clone().and_then(|whole| self.layout.own_part(*index, whole)),
                );
            }
        }
        Ok(())
    }

    fn wait(&self, published: Published, tensors: &mut Tensors) -> Result<()> {
        let whole = match published {
            Published::Here(whole) => whole,
            Published::Gathering(bucket, pending) => bucket
                .params
                .iter()
                .copied()
                .zip(self.layout.unpack(&bucket.params, pending.wait()?))
                .collect(),
        };
        whole.into_iter().for_each(|(index, tensor)| tensors[index] = Some(tensor));
        Ok(())
    }

    /// `trained`, followed by buckets for the frozen weights.
    pub(crate) fn with_frozen(&self, mut trained: Vec<Bucket>) -> Vec<Bucket> {
        let catalog = &self.layout.catalog;
        trained.extend(Bucket::group(
            catalog,
            &catalog.with_role(Role::Frozen).collect::<Vec<_>>(),
            self.bucket_bytes,
        ));
        trained
    }

    /// Every weight in `buckets`, whole and in its own dtype.
    pub(crate) fn whole(&self, buckets: &[Bucket]) -> Result<Tensors> {
        let mut tensors = vec![None; self.stand_ins.len()];
        buckets
            .iter()
            .try_for_each(|bucket| self.wait(self.start_whole(bucket, bucket.dtype), &mut tensors))?;
        Ok(tensors)
    }
}
