//! SGD and AdamW as one pass over a flat f32 bucket of many parameters.

use burn::tensor::Tensor;

pub use crate::arguments::{Rule, Scale, Span, SpanStep};

impl Rule {
    /// The names that Burn's optimizer of the same kind gives its state tensors.
    pub fn state_names(&self) -> &'static [&'static str] {
        match self {
            Self::Sgd { momentum, .. } if *momentum == 0.0 => &[],
            Self::Sgd { .. } => &["momentum.velocity"],
            Self::AdamW { .. } => &["momentum.moment_1", "momentum.moment_2"],
        }
    }

    /// Updates `tensors`, which are the weights and then the state, by `gradient * scale`.
    /// Those that are not shared change in place.
    pub fn apply(
        &self,
        tensors: Vec<Tensor<1>>,
        gradient: Tensor<1>,
        scale: &Scale,
        spans: &[Span],
    ) -> Vec<Tensor<1>> {
        let len: usize = spans.iter().map(|span| span.len).sum();
        assert_eq!(tensors.len(), 1 + self.state_names().len());
        assert!(tensors.iter().chain([&gradient]).all(|tensor| tensor.dims() == [len]));
        if len == 0 {
            return tensors;
        }
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&gradient.device()) {
            return crate::cube::update::run(*self, tensors, gradient, scale, spans);
        }
        crate::cpu::update::run(*self, tensors, gradient, scale, spans)
    }
}
