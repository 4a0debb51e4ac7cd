//! The training loss, and the accuracy on the test set.

use std::collections::BTreeSet;

use anyhow::Result;
use burn::module::Module;
use burn::tensor::{Int, Tensor};
use burn_ddp::{Replay, Replica, Run, ShardedLoader, layers};
use resnet_cifar::ResNet;

use super::data::{Batch, Image};

type Inputs = (Tensor<4>, Tensor<1, Int>);

pub struct Objective<M: Module> {
    mean_loss: fn(&M, Inputs) -> Tensor<1>,
    replay: Option<Replay<M, Inputs>>,
    has_spoken: bool,
}

pub fn mean_loss(model: &ResNet, (images, labels): Inputs) -> Tensor<1> {
    layers::cross_entropy(model.forward(images), labels)
}

impl<M: Module + 'static> Objective<M> {
    pub fn new(mean_loss: fn(&M, Inputs) -> Tensor<1>, replays: bool) -> Self {
        Self { mean_loss, replay: replays.then(|| Replay::new(mean_loss)), has_spoken: false }
    }

    /// The mean loss, and its number of samples. The first call prints which kernel each kind of layer takes.
    pub fn loss(&mut self, run: &Run, replica: &Replica<M>, batch: Batch) -> Result<(Tensor<1>, usize)> {
        let samples = batch.labels.dims()[0];
        let inputs = (batch.images, batch.labels);
        let (loss, calls) = layers::paths(|| match &mut self.replay {
            Some(replay) => replay.loss(replica, inputs),
            None => Ok((self.mean_loss)(replica.model(), inputs)),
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
    let ([right], seen) = count_right(replica, test, |model, images| [model.forward(images)])?;
    run.score(&mut *replica, "test_accuracy", right, seen)?;
    run.note("test_samples", replica.group().sum(seen as f64)? as u64);
    Ok(())
}

/// How many of this rank's test images each of the `logits` gets right, and how many there are. Collective.
pub fn count_right<M: Module, const N: usize>(
    replica: &mut Replica<M>,
    test: &ShardedLoader<Image, Batch>,
    logits: impl Fn(&M, Tensor<4>) -> [Tensor<2>; N],
) -> Result<([f64; N], usize)> {
    replica.evaluate(|model| {
        let mut right = [0.0; N];
        let mut seen = 0;
        for batch in test.iter() {
            let Batch { images, labels } = batch?;
            seen += labels.dims()[0];
            for (right, logits) in right.iter_mut().zip(logits(model, images)) {
                *right += logits
                    .argmax(1)
                    .squeeze_dim::<1>(1)
                    .equal(labels.clone())
                    .int()
                    .sum()
                    .into_scalar::<f64>();
            }
        }
        Ok((right, seen))
    })?
}
