//! The training loop, and the results that follow it.

use std::process::ExitCode;

use anyhow::Result;
use burn_ddp::{CheckpointConfig, Checkpointed, Extra, Group, Loader, MicroBatch, PackedBatch, Replica, Run};
use finetune::Llama;

use crate::args::Args;
use crate::data::{self, Encoder};
use crate::judge::HeldOut;
use crate::origin::{self, Origin};
use crate::pretrained::on_rank_0;
use crate::start::Start;
use crate::{publish, recipe};

pub struct Training<'a> {
    pub args: &'a Args,
    pub start: &'a Start,
    pub origin: &'a Extra<Origin>,
    pub encoder: Encoder,
    pub held_out: HeldOut,
    /// The most tokens in a record.
    pub context: usize,
    /// The lines that describe the data to the user.
    pub description: Vec<String>,
}

impl Training<'_> {
    /// `rate` gives each step's learning rate, from the number of steps so far. Collective.
    pub fn run<L: Loader<Batch: Into<Option<PackedBatch>>>>(
        &self,
        group: &Group,
        loader: &L,
        extras: &[(&str, &dyn Checkpointed)],
        rate: impl Fn(u64) -> f64,
    ) -> Result<ExitCode> {
        let Self { args, start, origin, .. } = *self;
        let config = args.ddp();
        let model = start.model(args, self.context, &config.device(group))?;
        let estimate = config.estimate_memory(&model, config.shard_count(group)?, 2)?.total() >> 20;
        let published_bytes = publish::bytes(&model, &start.base, args);
        let mut replica = config.init(group, model, recipe::optimizer(args)?)?;

        // Another job may have finished in this folder since the start checked it. So lock it, and check again.
        let _claim = CheckpointConfig::new(args.out.join("checkpoints")).open(group, &[])?;
        on_rank_0(group, || publish::protect(&args.out, Start::resumed(args).is_some()))?;
        let mut run = args.run().init(&mut replica, extras)?;
        let reserve = run.reserve(published_bytes)?;
        if group.local_rank() == 0 {
            data::remove_drafts(&args.out);
        }
        on_rank_0(group, || origin::record_revision(&args.out, &start.base))?;
        run.say(format!("{}: about {estimate} MiB a rank, and the activations", start.base.name));
        self.description.iter().for_each(|line| run.say(line));
        if origin.with(|origin| origin.loss.is_none()) {
            let before = self.held_out.score(&mut run, &mut replica)?;
            origin.with(|origin| origin.loss = before);
        }

        let interval =
            args.eval_every.map_or((recipe::steps(args, loader.plan()) / 4).clamp(10, 500), u64::from);
        for batch in run.batches(loader.cycle()) {
            let loss = batch?
                .into()
                .map_or(MicroBatch::empty(), |batch| (replica.model().loss(&batch), batch.count).into());
            if !loader.ends_step() {
                replica.accumulate(loss)?;
                continue;
            }
            let rate = rate(replica.steps());
            run.step(&mut replica, rate, loss)?;
            // A run's last step is evaluated after the loop.
            if replica.steps().is_multiple_of(interval) && (!run.is_over() || run.was_stopped()) {
                self.held_out.score(&mut run, &mut replica)?;
            }
        }

        if !run.was_stopped() {
            drop(reserve);
            if let Err(error) = self.publish(&mut replica) {
                if run.save(&mut replica).is_ok() {
                    run.say("the run is saved: --resume writes the model");
                }
                return Err(error);
            }
            self.judge(&mut run, &mut replica)?;
        }
        Ok(run.finish(&mut replica)?)
    }

    /// Collective.
    fn publish(&self, replica: &mut Replica<Llama>) -> Result<()> {
        let Start { base, adapter, .. } = self.start;
        publish::model(replica, base, self.args)?;
        adapter.iter().try_for_each(|adapter| publish::adapter(replica, adapter, &base.name, &self.args.out))
    }

    /// Collective.
    fn judge(&self, run: &mut Run, replica: &mut Replica<Llama>) -> Result<()> {
        let before = self.origin.with(|origin| origin.loss);
        let Some((before, after)) = before.zip(self.held_out.score(run, replica)?) else { return Ok(()) };
        let [prompt, sample] = self.held_out.sample(replica, &self.encoder, self.context)?;
        on_rank_0(replica.group(), || self.held_out.write(&self.args.out))?;
        run.say(format!("held-out loss: {before:.4} before, {after:.4} after"));
        if after > before {
            run.say(
                "it rose, as it does when a little data is learned by heart: train for less, or lower --lr",
            );
        }
        run.say(format!("sample: {prompt:?} goes on with {sample:?}"));
        run.note("held-out loss before", before);
        run.note("sample", prompt + &sample);
        run.note("computed in", replica.dtype().name());
        if let Some(folder) = self.args.weights.as_ref().or(self.args.adapter.as_ref()) {
            run.note("started from", folder.display().to_string());
        }
        Ok(())
    }
}
