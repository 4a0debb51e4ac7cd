//! SGD and AdamW as one pass over a flat f32 bucket of many parameters.

use burn::tensor::Tensor;

use crate::verdict::Verdict;

/// The arithmetic of one update, in the order of Burn's own optimizers.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Rule {
    Sgd { momentum: f32, nesterov: bool },
    AdamW { beta_1: f32, beta_2: f32, epsilon: f32 },
}

/// One parameter's stretch of the bucket. The spans tile it in order.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    /// Its number of elements.
    pub len: usize,
    /// `None` leaves its weights and state untouched.
    pub step: Option<SpanStep>,
}

/// What differs between the parameters of a bucket.
#[derive(Debug, Clone, Copy)]
pub struct SpanStep {
    /// The learning rate.
    pub lr: f32,
    /// The weight decay.
    pub weight_decay: f32,
    /// How many updates it has had, this one included.
    pub time: u64,
}

/// What the gradient is multiplied by.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "there is one for each step")]
pub enum Scale {
    /// A factor that the host knows.
    Known(f64),
    /// The verdict's, which may also leave everything untouched.
    Decided(Verdict),
}

impl Rule {
    /// The names that Burn's optimizer of the same kind gives its state tensors.
    pub fn state_names(&self) -> &'static [&'static str] {
        match self {
            Self::Sgd { momentum, .. } if *momentum == 0.0 => &[],
            Self::Sgd { .. } => &["momentum.velocity"],
            Self::AdamW { .. } => &["momentum.moment_1", "momentum.moment_2"],
        }
    }

    /// Adam's two bias corrections, as factors.
    pub(crate) fn corrections(&self, time: u64) -> [f32; 2] {
        let Self::AdamW { beta_1, beta_2, .. } = self else { return [1.0; 2] };
        let time = i32::try_from(time).unwrap_or(i32::MAX);
        [beta_1, beta_2].map(|beta| 1.0 / (1.0 - beta.powi(time)))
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
