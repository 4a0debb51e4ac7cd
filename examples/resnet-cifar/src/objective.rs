//! The training loss, and the accuracy on the test set.

use std::collections::BTreeSet;

use anyhow::Result;
use burn::tensor::{Int, Tensor};
use burn_ddp::{Replay, Replica, Run, ShardedLoader, layers};
use resnet_cifar::ResNet;

use super::data::{Batch, Image};

pub struct Objective {
    replay: Option<Replay<ResNet, Inputs>>,
    has_spoken: bool,
}

type Inputs = (Tensor<4>, Tensor<1, Int>);

fn mean_loss(model: &ResNet, (images, labels): Inputs) -> Tensor<1> {
    layers::cross_entropy(model.forward(images), labels)
}

impl Objective {
    pub fn new(replays: bool) -> Self {
        Self { replay: replays.then(|| Replay::new(mean_loss)), has_spoken: false }
    }

    /// The mean loss, and its number of samples. The first call prints which kernel each kind of layer takes.
    pub fn loss(&mut self, run: &Run, replica: &Replica<ResNet>, batch: Batch) -> Result<(Tensor<1>, usize)> {
        let samples = batch.labels.dims()[0];
        let inputs = (batch.images, batch.labels);
        let (loss, calls) = layers::paths(|| match &mut self.replay {
            Some(replay) => replay.loss(replica, inputs),
            None => Ok(mean_loss(replica.model(), inputs)),
        });
        if !std::mem::replace(&mut self.has_spoken, true) {
            BTreeSet::from_iter(calls.iter().map(ToString::to_string)).iter().for_each(|kind| run.say(kind));
        }
        Ok((loss?, samples))
    }
}

/// Evaluates the accuracy over all ranks' shards of the test set.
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
