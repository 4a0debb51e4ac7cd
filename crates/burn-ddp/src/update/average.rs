//! An exponential moving average of the elements that this rank owns.

use std::collections::BTreeMap;
use std::sync::Arc;

use burn::tensor::DType;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::Pack;

use crate::params::Layout;

pub(crate) struct Average {
    decay: f32,
    layout: Arc<Layout>,
    /// This rank's part of each average, in at least f32. A weight that has never trained has no entry, since it
    /// equals its average.
    parts: BTreeMap<usize, AnyTensor>,
}

impl Average {
    /// It starts at `weights`.
    pub(crate) fn new(decay: f64, layout: &Arc<Layout>, weights: Vec<(usize, AnyTensor)>) -> Self {
        let mut average = Self { decay: decay as f32, layout: layout.clone(), parts: BTreeMap::new() };
        average.start_missing(weights);
        average
    }

    pub(crate) fn parts(&self) -> Vec<(usize, AnyTensor)> {
        self.parts.clone().into_iter().collect()
    }

    /// Restores the `saved` averages. A weight that has none starts at its value in `weights`.
    pub(crate) fn restore(&mut self, saved: Vec<(usize, AnyTensor)>, weights: Vec<(usize, AnyTensor)>) {
        self.parts = saved.into_iter().collect();
        self.start_missing(weights);
    }

    /// Moves to the layout that freezing or unfreezing has made.
    pub(crate) fn switch_to(&mut self, layout: &Arc<Layout>, weights: Vec<(usize, AnyTensor)>) {
        self.parts.retain(|index, _| !self.layout.has_other_owners_in(layout, *index));
        self.layout = layout.clone();
        self.start_missing(weights);
    }

    pub(crate) fn follow(&mut self, weights: Vec<(usize, AnyTensor)>) {
        // The two factors must add up to exactly 1 in f32. Otherwise the average of a constant weight would drift
        // away from it.
        let keep = f64::from(self.decay);
        let scale = f64::from(1.0 - self.decay);
        for (index, weight) in weights {
            let Some(old) = self.parts.remove(&index) else { continue };
            let shape = old.shape();
            let dtype = old.dtype();
            let new =
                Pack::whole(weight, keep, scale).run(Some(old.flat()), dtype, &self.layout.catalog.device);
            self.parts.insert(index, AnyTensor::from(new.0).reshape(&shape));
        }
    }

    fn start_missing(&mut self, weights: Vec<(usize, AnyTensor)>) {
        for (index, weight) in weights {
            if self.layout.catalog[index].has_trained() && !self.parts.contains_key(&index) {
                let wide = if weight.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
                self.parts.insert(index, self.layout.copy_part(index, weight.cast(wide)));
            }
        }
    }
}
