//! Decides on the device whether a step's update goes ahead, and by what its gradient is multiplied.
//!
//! Each rank makes a [`Contribution`], an all-reduce sums them, and one kernel reaches the [`Verdict`].

use burn::tensor::{DType, Device, Tensor};

use crate::AnyTensor;
use crate::arguments::{GOES, LOSS, NORM_SQ, OWN_NORMS_SQ, SCALE, SUMS, VOID, WEIGHT};
pub use crate::arguments::{Policy, Seal, Verdict};
use crate::costs::{self, Cost};
use crate::pack::{Pack, Piece};
use crate::reading::Reading;

/// One rank's part in a verdict. Each tensor has one f32 element, and `None` stands for zero.
#[derive(Debug, Clone, Default)]
pub struct Contribution {
    /// The weight of its micro-batches.
    pub weight: f64,
    /// The weighted sum of its losses.
    pub loss: Option<Tensor<1>>,
    /// The squared norm of its share of all ranks' weighted sum of gradients.
    pub norm_sq: Option<Tensor<1>>,
    /// The sum of its own gradients' squared norms.
    pub own_norm_sq: Option<Tensor<1>>,
}

impl Contribution {
    /// What this rank gives to the all-reduce.
    pub fn into_tensor(self, rank: usize, world_size: usize, device: &Device) -> Tensor<1> {
        costs::count(Cost::Upload);
        let known = Tensor::<1>::from_data([self.weight as f32], (device, DType::F32));
        let mut sources = Vec::new();
        let mut pieces = Vec::new();
        for (len, source) in [
            (1, Some(known)),
            (1, self.loss),
            (1, self.norm_sq),
            (rank, None),
            (1, self.own_norm_sq),
            (world_size - rank - 1, None),
        ] {
            pieces.push(Piece { from: source.is_some().then_some((sources.len(), 0)), len });
            sources.extend(source.map(AnyTensor::from));
        }
        Pack { sources, pieces, keep: 0.0, scale: 1.0 }.run(None, DType::F32, device).0
    }
}

/// A verdict that has come to the host.
#[derive(Debug, Clone, PartialEq)]
pub struct Outcome {
    /// Whether the update was applied.
    pub goes: bool,
    /// If it was, the factor that turned the weighted sum of gradients into their clipped mean.
    pub scale: f64,
    /// The mean loss.
    pub loss: f64,
    /// The mean gradient's squared norm.
    pub norm_sq: f64,
    /// What each rank gave as [`Contribution::own_norm_sq`].
    pub own_norms_sq: Vec<f64>,
}

impl Verdict {
    /// From the sum of all ranks' contributions.
    pub fn reach(sums: Tensor<1>, policy: Policy) -> Self {
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&sums.device()) {
            return Self(crate::cube::verdict::run(sums, policy));
        }
        Self(crate::cpu::verdict::run(sums, policy))
    }

    /// `after` if the update goes ahead, and otherwise `before`.
    pub fn choose(&self, before: AnyTensor, after: AnyTensor) -> AnyTensor {
        let shape = after.shape();
        let dtype = after.dtype();
        let goes = AnyTensor::section(&self.0, GOES..GOES + 1).greater_elem(0.0).expand([after.elements()]);
        AnyTensor::from(before.cast(dtype).flat().mask_where(goes, after.flat())).reshape(&shape)
    }

    /// `gradient` times the verdict's factor.
    pub fn scale(&self, gradient: Tensor<1>) -> Tensor<1> {
        gradient * AnyTensor::section(&self.0, SCALE..SCALE + 1)
    }

    /// The same verdict if the seal holds. Otherwise a void one, which lets no update go ahead and has no [`Outcome`].
    pub fn under(self, seal: Seal) -> Self {
        let seal = Seal { sum: seal.sum.to_device(&self.0.device()), ..seal };
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(&self.0.device()) {
            return Self(crate::cube::verdict::seal(self.0, seal));
        }
        let holds = seal.sum.into_scalar::<i32>() == seal.expected;
        if holds { self } else { Self(self.0.full_like(VOID)) }
    }

    /// Starts its copy to the host.
    pub fn start_reading(&self) -> Awaited {
        Awaited(Reading::start(self.0.clone()))
    }
}

/// A verdict on its way to the host.
pub struct Awaited(Reading);

impl Awaited {
    /// Waits for the verdict, and for none of the device's later work. `None` if it is void.
    pub fn wait(self) -> Result<Option<Outcome>, String> {
        let values: Vec<_> = self.0.wait()?.into_iter().map(f64::from).collect();
        let sums = &values[SUMS..];
        Ok((values[GOES] != f64::from(VOID)).then(|| Outcome {
            goes: values[GOES] != 0.0,
            scale: values[SCALE],
            loss: sums[LOSS] / sums[WEIGHT],
            norm_sq: sums[NORM_SQ] / sums[WEIGHT].powi(2),
            own_norms_sq: sums[OWN_NORMS_SQ..].to_vec(),
        }))
    }
}
