//! Clipping by the norm of all gradients together. Burn's own clipping takes each tensor alone.

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use burn_ddp_common::require_positive;
use burn_ddp_kernels::pack::SquaredNorm;

use crate::OptimError;

/// The factor that brings a gradient of `norm` within `max_norm`, as PyTorch computes it.
pub fn clip_factor(norm: f64, max_norm: f64) -> f64 {
    (max_norm / (norm + 1e-6)).min(1.0)
}

/// Scales `gradients` so that their joint norm is at most `max_norm`, and returns the norm before.
///
/// A norm that is not finite is returned with the gradients untouched.
pub fn clip_global_norm<M: Module>(
    model: &M,
    gradients: &mut GradientsParams,
    max_norm: f64,
) -> Result<f64, OptimError> {
    require_positive("max_norm", max_norm).map_err(OptimError::Config)?;
    let mut measure = Measure(gradients, Vec::new());
    model.visit(&mut measure);
    let squared = SquaredNorm::total(measure.1).map_err(|error| OptimError::Device(error.to_string()))?;
    let factor = clip_factor(squared.sqrt(), max_norm);
    if squared.is_finite() && factor < 1.0 {
        model.visit(&mut Scale(gradients, factor));
    }
    Ok(squared.sqrt())
}

struct Measure<'a>(&'a GradientsParams, Vec<SquaredNorm>);

impl ModuleVisitor for Measure<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let gradient = self.0.get::<D>(param.id);
        self.1.extend(gradient.map(|gradient| SquaredNorm::of(gradient.into())));
    }
}

struct Scale<'a>(&'a mut GradientsParams, f64);

impl ModuleVisitor for Scale<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.0.remove::<D>(param.id) {
            self.0.register(param.id, gradient.mul_scalar(self.1));
        }
    }
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    #[test]
    fn the_norm_spans_all_parameters() {
        let device = Device::flex();
        let model = [0, 1].map(|_| Param::<Tensor<1>>::from_data([0.0], &device));
        for (max_norm, expected) in [(1.0, [0.6, 0.8]), (10.0, [3.0, 4.0])] {
            let mut gradients = GradientsParams::new();
            for (param, value) in model.iter().zip([3.0, 4.0]) {
                gradients.register(param.id, Tensor::<1>::from_data([value], &device));
            }
            assert_eq!(clip_global_norm(&model, &mut gradients, max_norm).unwrap(), 5.0);
            for (param, expected) in model.iter().zip(expected) {
                let value: f32 = gradients.get::<1>(param.id).unwrap().into_scalar();
                assert!((value - expected).abs() < 1e-6);
            }
        }
    }
}
