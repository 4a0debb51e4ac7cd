//! One value for each element that this rank owns, held by parameter or by flat bucket.
//!
//! Weights, gradients and a fused optimizer's state are all columns. Kernels want buckets and Burn
//! wants parameters, and a column converts only when the form that is asked for changes.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use burn_ddp_support::AnyTensor;

use crate::layout::Layout;
use crate::reduce::Bucket;

pub(crate) struct Column {
    layout: Arc<Layout>,
    parts: Vec<Option<AnyTensor>>,
    /// By their first parameter. A parameter is here or in `parts`, never in both.
    flats: HashMap<usize, (Bucket, Tensor<1>)>,
}

impl Column {
    pub(crate) fn new(layout: &Arc<Layout>) -> Self {
        Self { layout: layout.clone(), parts: vec![None; layout.catalog.len()], flats: HashMap::new() }
    }

    /// Removes the bucket as one buffer. Missing parts are zeros.
    pub(crate) fn take_flat(&mut self, bucket: &Bucket) -> Tensor<1> {
        match self.flats.remove(&bucket.params[0]) {
            Some((_, flat)) => flat,
            None => self
                .layout
                .run(self.layout.pack_own(&bucket.params, |index| self.parts[index].take()), bucket.dtype),
        }
    }

    pub(crate) fn put_flat(&mut self, bucket: &Bucket, flat: Tensor<1>) {
        self.flats.insert(bucket.params[0], (bucket.clone(), flat));
    }

    /// The bucket as one buffer of `dtype`, leaving the column as it is.
    pub(crate) fn flat(&self, bucket: &Bucket, dtype: DType) -> Tensor<1> {
        match self.flats.get(&bucket.params[0]).filter(|(held, _)| held == bucket) {
            Some((_, flat)) => AnyTensor::from(flat.clone()).cast(dtype).flat(),
            None => {
                let mut parts: HashMap<_, _> = self.parts(&bucket.params, None).into_iter().collect();
                self.layout.run(self.layout.pack_own(&bucket.params, |index| parts.remove(&index)), dtype)
            }
        }
    }

    /// The parts that exist of `params`, as `dtype` if one is given, leaving the column as it is.
    /// Those in a flat bucket must be asked for in a list that has all of that bucket.
    pub(crate) fn parts(&self, params: &[usize], dtype: Option<DType>) -> Vec<(usize, AnyTensor)> {
        let cast = |tensor: AnyTensor| match dtype {
            Some(dtype) => tensor.cast(dtype),
            None => tensor,
        };
        let mut parts = Vec::new();
        for index in params {
            parts.extend(self.parts[*index].clone().map(|part| (*index, cast(part))));
            if let Some((bucket, flat)) = self.flats.get(index) {
                parts.extend(self.layout.own_views(&bucket.params, &cast(flat.clone().into()).flat()));
            }
        }
        parts
    }

    /// Removes the parts that exist of the bucket.
    pub(crate) fn take_parts(&mut self, bucket: &Bucket) -> Vec<(usize, AnyTensor)> {
        let parts = self.parts(&bucket.params, None);
        self.flats.remove(&bucket.params[0]);
        parts.iter().for_each(|(index, _)| self.parts[*index] = None);
        parts
    }

    /// The parameter must not be in a flat bucket.
    pub(crate) fn put_part(&mut self, index: usize, part: Option<AnyTensor>) {
        self.parts[index] = part;
    }

    /// Turns flat buckets into parts, which must happen before the buckets are planned anew.
    pub(crate) fn loosen(&mut self) {
        for (_, (bucket, flat)) in self.flats.drain() {
            for (index, view) in self.layout.own_views(&bucket.params, &flat) {
                self.parts[index] = Some(view);
            }
        }
    }
}
