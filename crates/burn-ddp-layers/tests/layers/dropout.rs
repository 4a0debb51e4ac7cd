//! Dropout on its own.

use burn::module::Module;
use burn::nn::DropoutConfig;
use burn::tensor::Tensor;
use burn_ddp_layers::internal::with_fixed_dropout;
use burn_ddp_layers::{self as layers, Kernels};

use crate::harness::{check, read, subjects};

#[test]
fn dropout_matches_burns_product_with_its_mask() {
    check(18, |case| {
        let shape = [case.pick(&[1, 3, 24]), case.pick(&[1, 7, 1000])];
        let x = case.activation(shape);
        let module = DropoutConfig::new(case.pick(&[0.1, 0.5])).init();
        let drop = || with_fixed_dropout(|| layers::dropout(&module, x));
        case.finish(if case.is_reference { Kernels::Burn.scope(drop) } else { drop() });
    });
}

#[test]
fn each_call_in_training_draws_an_independent_mask_and_evaluation_draws_none() {
    const LEN: usize = 1 << 17;
    for (kernels, device, _) in subjects() {
        let module = DropoutConfig::new(0.2).init();
        let ones = Tensor::<1>::ones([LEN], &device.autodiff());
        let [first, second] =
            [(); 2].map(|()| read(kernels.scope(|| layers::dropout(&module, ones.clone()))));
        assert!(first.iter().all(|value| [0.0, 1.25].contains(value)));
        let mean_product = |others: &[f64]| {
            first.iter().zip(others).map(|(own, other)| own * other).sum::<f64>() / others.len() as f64
        };
        // Each mean has a deviation of at most 0.003.
        for others in [&[1.0; LEN][..], &second, &first[1..], &first[4096..]] {
            assert!((mean_product(others) - 1.0).abs() < 0.02);
        }
        for (module, input) in [(module.clone(), ones.clone().inner()), (module.valid(), ones)] {
            assert!(
                read(kernels.scope(|| layers::dropout(&module, input))).iter().all(|value| *value == 1.0)
            );
        }
    }
}
