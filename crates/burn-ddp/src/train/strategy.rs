//! The `Learner`'s loop, over a reducer.

use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::tensor::{Device, TensorData};
use burn::train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, SupervisedLearningStrategy,
    SupervisedTrainingEventProcessor, TrainLoader, TrainStep, TrainingComponents, TrainingItem, ValidLoader,
};
use burn_ddp_allreduce::internal::even_cuts;

use super::{SharedOutput, catch_loss};
use crate::error::Result;
use crate::job::Job;
use crate::{DdpConfig, DdpError, Group, Reducer};

pub(super) struct Strategy {
    pub(super) group: Group,
    pub(super) config: DdpConfig,
}

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy
where
    <M as TrainStep>::Output: SharedOutput,
    <M as InferenceStep>::Output: SharedOutput,
{
    fn fit(
        &self,
        mut parts: TrainingComponents<M>,
        mut learner: Learner<M>,
        train: TrainLoader<M>,
        valid: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let outcome = self.config.init_reducer(&self.group, learner.model()).and_then(|(model, reducer)| {
            learner.load_model(model.into_record());
            let mut run = Run { group: &self.group, parts: &mut parts, learner: &mut learner, reducer };
            run.epochs(&train, &valid, first_epoch)
        });
        if let Err(error) = outcome {
            // The error may be this rank's alone, and `launch` returns to code that may not exit.
            self.group.abort(&error);
            parts.interrupter.fail(DatasetError::new(error));
        }
        (learner.model(), parts.event_processor)
    }
}

struct Run<'a, M: LearnerModel> {
    group: &'a Group,
    parts: &'a mut TrainingComponents<M>,
    learner: &'a mut Learner<M>,
    reducer: Reducer,
}

/// A batch's sample count and output.
type Output = (usize, Vec<TensorData>);

impl<M: LearnerModel> Run<'_, M>
where
    <M as TrainStep>::Output: SharedOutput,
    <M as InferenceStep>::Output: SharedOutput,
{
    fn epochs(&mut self, train: &TrainLoader<M>, valid: &ValidLoader<M>, first: usize) -> Result<()> {
        let totals = [train.num_items(), valid.num_items()];
        crate::job::agree::on_settings(
            self.group,
            "Learner",
            &serde_json::json!({"loader lengths": totals}),
        )?;
        let device = self.learner.model().devices().swap_remove(0);
        Job::of(self.group).usage().note_sharded_data();
        let train = self.share(train, &device);
        let valid = self.share(valid, &device.without_autodiff());
        for epoch in first..=self.parts.num_epochs {
            self.tell_train(LearnerEvent::StartSplit { epoch_number: epoch, total_items: totals[0] });
            self.train(train.iter(), totals[0])?;
            self.tell_train(LearnerEvent::EndSplit(epoch));
            self.reducer.broadcast_buffers(&self.learner.model())?;
            if self.reducer.report().stop {
                self.parts.interrupter.stop(None);
                break;
            }
            self.tell_valid(LearnerEvent::StartSplit { epoch_number: epoch, total_items: totals[1] });
            self.validate(valid.iter(), totals[1])?;
            self.tell_valid(LearnerEvent::EndSplit(epoch));
            self.tell_train(LearnerEvent::EndEpoch(epoch));
            let stop = self.group.rank() == 0 && self.conclude(epoch) || self.parts.interrupter.should_stop();
            if Job::of(self.group).merge("end of epoch", &stop)? {
                break;
            }
        }
        Ok(())
    }

    fn share<O>(&self, loader: &Arc<dyn DataLoader<O>>, device: &Device) -> Arc<dyn DataLoader<O>> {
        let cuts = even_cuts(loader.num_items(), self.group.world_size());
        let rank = self.group.rank();
        loader.slice(cuts[rank], cuts[rank + 1]).to_device(device)
    }

    fn train(
        &mut self,
        mut batches: Box<dyn DataLoaderIterator<<M as TrainStep>::Input> + '_>,
        total: usize,
    ) -> Result<()> {
        let accumulation = self.parts.grad_accumulation.unwrap_or(1).max(1);
        let mut seen = Seen::new(total);
        while !self.reducer.report().stop {
            if self.parts.interrupter.should_stop() {
                self.reducer.request_stop();
            }
            let step = (0..accumulation)
                .map_while(|_| next(batches.as_mut()).transpose())
                .collect::<Result<Vec<_>>>()?;
            let factors = self.factors(&step, accumulation)?;
            let count = step.len();
            let model = self.reducer.prepare(self.learner.model());
            let mut outputs = Vec::new();
            let mut gradients = None;
            for ((samples, batch), factor) in step.into_iter().zip(factors) {
                let (output, loss) = catch_loss(|| TrainStep::step(&model, batch));
                let loss = loss.ok_or(DdpError::Step(
                    "`TrainStep::step` must end in `burn_ddp::train::backward`".into(),
                ))?;
                let loss = if factor == 1.0 { loss } else { loss * factor };
                if outputs.len() + 1 < count {
                    self.reducer.accumulate(&model, (loss, samples))?;
                } else {
                    gradients = Some(self.reducer.backward(&model, (loss, samples))?);
                }
                outputs.push((samples, output.item));
            }
            let gradients = if count == 0 { self.reducer.join(&model)? } else { gradients };
            let Some(gradients) = gradients else { break };
            drop(model);
            self.learner.lr_step();
            self.learner.optimizer_step(gradients);
            for output in self.gather(outputs)?.into_iter().flatten() {
                let item = seen.item(output, Some(self.learner.lr_current()))?;
                self.tell_train(LearnerEvent::ProcessedItem(item));
            }
        }
        Ok(())
    }

    /// Burn sums accumulated gradients, and the reducer takes the mean over all samples. With each loss
    /// multiplied by its factor, that mean is the sum of each round's mean.
    fn factors<O>(&self, step: &[(usize, O)], accumulation: usize) -> Result<Vec<f64>> {
        if accumulation == 1 {
            return Ok(vec![1.0]);
        }
        let own: Vec<_> = step.iter().map(|(samples, _)| *samples).collect();
        let rounds = Job::of(self.group).merge("batch sizes", &own)?;
        let total = rounds.iter().sum::<usize>() as f64;
        Ok(rounds[..own.len()].iter().map(|samples| total / *samples as f64).collect())
    }

    fn validate(
        &mut self,
        mut batches: Box<dyn DataLoaderIterator<<M as InferenceStep>::Input> + '_>,
        total: usize,
    ) -> Result<()> {
        let model = self.learner.model().valid();
        let mut seen = Seen::new(total);
        loop {
            let own =
                next(batches.as_mut())?.map(|(samples, batch)| (samples, InferenceStep::step(&model, batch)));
            let Some(outputs) = self.gather(own.into_iter().collect())? else { return Ok(()) };
            for output in outputs {
                let item = seen.item(output, None)?;
                self.tell_valid(LearnerEvent::ProcessedItem(item));
            }
        }
    }

    /// All ranks' outputs on rank 0 and none elsewhere, or `None` if no rank had any.
    fn gather(&self, own: Vec<(usize, impl SharedOutput)>) -> Result<Option<Vec<Output>>> {
        let own: Vec<Output> =
            own.into_iter().map(|(samples, output)| (samples, output.into_parts())).collect();
        let any = Job::of(self.group).exchange("outputs")?.post(&!own.is_empty())?;
        let all = Job::of(self.group).exchange("metrics")?.gather(&own)?.concat();
        Ok(any.wait()?.then_some(all))
    }

    /// Saves the checkpoint, and says whether to stop early.
    fn conclude(&mut self, epoch: usize) -> bool {
        let parts = &mut *self.parts;
        parts.interrupter.fail_on_error(parts.event_processor.flush());
        if let Some(checkpointer) = &mut parts.checkpointer {
            checkpointer.checkpoint(self.learner, epoch, &parts.event_store);
        }
        parts.early_stopping.as_mut().is_some_and(|early| early.should_stop(epoch, &parts.event_store))
    }

    fn tell_train(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        if self.group.rank() == 0 {
            self.parts.interrupter.fail_on_error(self.parts.event_processor.process_train(event));
        }
    }

    fn tell_valid(&mut self, event: LearnerEvent<<M as InferenceStep>::Output>) {
        if self.group.rank() == 0 {
            self.parts.interrupter.fail_on_error(self.parts.event_processor.process_valid(event));
        }
    }
}

/// The next batch, with its number of samples.
fn next<O>(batches: &mut dyn DataLoaderIterator<O>) -> Result<Option<(usize, O)>> {
    let before = batches.progress().items_processed;
    let batch = batches.next().transpose().map_err(|error| DdpError::Data(error.to_string()))?;
    Ok(batch.map(|batch| (batches.progress().items_processed.saturating_sub(before).max(1), batch)))
}

/// Progress through a split, over all ranks.
struct Seen {
    progress: Progress,
    batches: usize,
}

impl Seen {
    fn new(total: usize) -> Self {
        Self {
            progress: Progress { items_processed: 0, items_total: total, unit: Some("items".into()) },
            batches: 0,
        }
    }

    fn item<O: SharedOutput>(
        &mut self,
        (samples, parts): Output,
        lr: Option<ModuleLearningRate>,
    ) -> Result<TrainingItem<O>> {
        self.progress.items_processed += samples;
        self.batches += 1;
        let output = O::from_parts(parts, &Device::flex())
            .ok_or(DdpError::Step("`from_parts` refused what `into_parts` gave".into()))?;
        Ok(TrainingItem::new(output, self.progress.clone(), Some(self.batches), lr))
    }
}
