//! What training lowers, and what the test set measures.

use std::collections::BTreeSet;
use std::sync::Once;

use anyhow::Result;
use burn::tensor::Tensor;
use burn_ddp::{Replica, Run, ShardedLoader, layers};
use resnet_cifar::ResNet;

use crate::data::{Batch, Image};

/// The mean loss, and the samples that it is over. The first call says which code runs each kind of layer.
pub fn loss(run: &Run, model: &ResNet, Batch { images, labels }: Batch) -> (Tensor<1>, usize) {
    static SAID: Once = Once::new();
    let samples = labels.dims()[0];
    let (loss, calls) = layers::paths(|| layers::cross_entropy(model.forward(images), labels));
    SAID.call_once(|| {
        BTreeSet::from_iter(calls.iter().map(ToString::to_string)).iter().for_each(|kind| run.say(kind));
    });
    (loss, samples)
}

/// Scores the accuracy over all ranks' shares of the test set.
pub fn evaluate(
    run: &mut Run,
    replica: &mut Replica<ResNet>,
    test: &ShardedLoader<Image, Batch>,
) -> Result<()> {
    let (right, seen) = replica.evaluate(|model| {
        test.iter().try_fold((0, 0), |(right, seen), batch| {
            let Batch { images, labels } = batch?;
            let hits = model.forward(images).argmax(1).squeeze_dim::<1>(1).equal(labels);
            anyhow::Ok((right + hits.clone().int().sum().into_scalar::<i64>(), seen + hits.dims()[0]))
        })
    })??;
    run.score(&mut *replica, "test_accuracy", right as f64, seen)?;
    run.note("test_samples", replica.group().sum(seen as f64)? as u64);
    Ok(())
}
