//! Buffers that training reads.

use burn::module::{Param, RunningState};
use burn::prelude::*;
use burn_ddp::{DdpConfig, Precision};
use burn_ddp_testkit::ranks;

use crate::common::*;

#[derive(Module, Debug)]
struct Quantizer {
    gain: Param<Tensor<2>>,
    codebook: RunningState<Tensor<2>>,
    usage: RunningState<Tensor<1>>,
}

impl Quantizer {
    fn new(device: &Device) -> Self {
        let codebook = Tensor::zeros([1, 2], device);
        let usage = Tensor::zeros([3], device);
        let gain = Param::from_tensor(Tensor::ones([1, 2], device));
        Self { gain, codebook: RunningState::new(codebook), usage: RunningState::new(usage) }
    }

    /// Adds `input` to the codebook, and reads it.
    fn loss(&self, input: f32) -> Tensor<1> {
        let codebook = self.codebook.value_sync() + input;
        self.codebook.update(codebook.clone());
        self.usage.update(self.usage.value_sync() - input);
        (self.gain.val() * codebook).mean()
    }

    fn state(&self) -> [f32; 2] {
        [self.codebook.value_sync().mean().into_scalar(), self.usage.value_sync().mean().into_scalar()]
    }
}

#[test]
fn after_each_step_all_ranks_hold_the_codebook_of_the_first_rank_that_had_samples() {
    ranks(2, || {
        let (group, device) = join();
        let input = [1.0, 8.0][group.rank()];
        for (sharding, precision) in
            STAGES.into_iter().flat_map(|stage| [(stage, Precision::Full), (stage, Precision::Bf16)])
        {
            let config = config(sharding).with_precision(precision);
            let mut replica = config.init(&group, Quantizer::new(&device), sgd()).unwrap();
            for expected in [1.0, 2.0] {
                replica.step(LR, replica.model().loss(input)).unwrap();
                assert_eq!(replica.model().state(), [expected, -expected]);
            }
            if group.rank() == 1 {
                replica.step(LR, replica.model().loss(input)).unwrap();
            }
            replica.join(|| LR).unwrap();
            assert_eq!(replica.model().state(), [10.0, -10.0]);
        }
        let (model, mut reducer) = DdpConfig::new().init_reducer(&group, Quantizer::new(&device)).unwrap();
        reducer.backward(&model, model.loss(input)).unwrap();
        assert_eq!(model.state(), [1.0, -1.0]);
    });
}
