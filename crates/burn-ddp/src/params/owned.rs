//! One value for each element that this rank owns: weights, gradients, or a fused optimizer's state.
//!
//! Kernels want flat buckets and Burn wants parameters. This converts only when the form that is asked
//! for changes, or the buckets do.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_kernels::AnyTensor;

use super::{Bucket, Layout, Role};

pub(crate) struct OwnedTensors {
    layout: Arc<Layout>,
    parts: Vec<Option<AnyTensor>>,
    /// Whole buckets as flat tensors, keyed by their first parameter. A parameter is here or in `parts`, never in
    /// both.
    flats: HashMap<usize, (Bucket, Tensor<1>)>,
    /// For each parameter in `flats`, its key there.
    homes: Vec<Option<usize>>,
}

impl OwnedTensors {
    pub(crate) fn new(layout: &Arc<Layout>) -> Self {
        let len = layout.catalog.len();
        Self { layout: layout.clone(), parts: vec![None; len], flats: HashMap::new(), homes: vec![None; len] }
    }

    /// The same parts under `layout`. Frozen ones are copied out of their buckets, since a view would keep a whole
    /// bucket alive.
    pub(crate) fn moved_to(&self, layout: &Arc<Layout>) -> Self {
        let mut moved = Self::new(layout);
        for (index, part) in self.parts(&Vec::from_iter(0..self.parts.len())) {
            let leaves = layout.catalog[index].role == Role::Frozen && self.homes[index].is_some();
            moved.parts[index] = Some(if leaves { self.layout.copy_part(index, part) } else { part });
        }
        moved
    }

    /// Removes the bucket as one buffer. Missing parts are zeros.
    pub(crate) fn take_flat(&mut self, bucket: &Bucket) -> Tensor<1> {
        if self.held(bucket).is_some() {
            return self.remove(bucket.params[0]).1;
        }
        self.loosen(&bucket.params);
        self.layout.run(self.layout.pack_own(&bucket.params, |index| self.parts[index].take()), bucket.dtype)
    }

    /// Stores a whole bucket. None of its parameters may be here already.
    pub(crate) fn put_flat(&mut self, bucket: &Bucket, flat: Tensor<1>) {
        bucket.params.iter().for_each(|index| self.homes[*index] = Some(bucket.params[0]));
        self.flats.insert(bucket.params[0], (bucket.clone(), flat));
    }

    /// The bucket as one buffer of `dtype`, leaving everything as it is.
    pub(crate) fn flat(&self, bucket: &Bucket, dtype: DType) -> Tensor<1> {
        if let Some(flat) = self.held(bucket) {
            return AnyTensor::from(flat.clone()).cast(dtype).flat();
        }
        let mut parts: HashMap<_, _> = self.parts(&bucket.params).into_iter().collect();
        self.layout.run(self.layout.pack_own(&bucket.params, |index| parts.remove(&index)), dtype)
    }

    /// The parts that exist of the bucket, as `dtype`. One that is held as a whole takes one cast.
    pub(crate) fn cast_parts(&self, bucket: &Bucket, dtype: DType) -> Vec<(usize, AnyTensor)> {
        if self.held(bucket).is_some() {
            return self.layout.own_views(&bucket.params, &self.flat(bucket, dtype));
        }
        self.parts(&bucket.params).into_iter().map(|(index, part)| (index, part.cast(dtype))).collect()
    }

    /// The parts that exist of `params`, leaving everything as it is.
    pub(crate) fn parts(&self, params: &[usize]) -> Vec<(usize, AnyTensor)> {
        let mut views = HashMap::<usize, HashMap<_, _>>::new();
        let mut parts = Vec::new();
        for index in params.iter().copied() {
            let part = match self.homes[index] {
                None => self.parts[index].clone(),
                Some(home) => {
                    let (bucket, flat) = &self.flats[&home];
                    let cut = || self.layout.own_views(&bucket.params, flat);
                    views.entry(home).or_insert_with(|| cut().into_iter().collect()).remove(&index)
                }
            };
            parts.extend(part.map(|part| (index, part)));
        }
        parts
    }

    /// Removes the parts that exist of the bucket.
    pub(crate) fn take_parts(&mut self, bucket: &Bucket) -> Vec<(usize, AnyTensor)> {
        self.loosen(&bucket.params);
        bucket.params.iter().filter_map(|index| Some((*index, self.parts[*index].take()?))).collect()
    }

    pub(crate) fn put_part(&mut self, index: usize, part: Option<AnyTensor>) {
        self.loosen(&[index]);
        self.parts[index] = part;
    }

    fn held(&self, bucket: &Bucket) -> Option<&Tensor<1>> {
        self.flats.get(bucket.params.first()?).filter(|(held, _)| held == bucket).map(|(_, flat)| flat)
    }

    fn remove(&mut self, home: usize) -> (Bucket, Tensor<1>) {
        let (bucket, flat) = self.flats.remove(&home).expect("a home is a key");
        bucket.params.iter().for_each(|index| self.homes[*index] = None);
        (bucket, flat)
    }

    /// Turns the flat buckets that hold any of `params` into parts.
    fn loosen(&mut self, params: &[usize]) {
        for index in params {
            let Some(home) = self.homes[*index] else { continue };
            let (bucket, flat) = self.remove(home);
            for (index, view) in self.layout.own_views(&bucket.params, &flat) {
                self.parts[index] = Some(view);
            }
        }
    }
}
