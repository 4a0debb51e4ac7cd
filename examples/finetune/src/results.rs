//! What follows the loop: the published model, its held-out loss, and a sample of what it writes.

use anyhow::Result;
use burn_ddp::{Replica, Run};
use burn_ddp_llm::{Llama, on_rank_0};

use crate::Training;
use crate::origin::Record;

impl Training<'_> {
    /// Collective.
    pub fn publish(&self, run: &mut Run, replica: &mut Replica<Llama>) -> Result<()> {
        let out = &self.args.out;
        let step = replica.steps();
        if let Some(later) = self.start.model_step.filter(|published| *published > step) {
            run.say(format!(
                "the model of step {later} stays in {}, since this is only step {step}",
                out.display()
            ));
            return Ok(());
        }
        if let Err(error) = self.args.publishing().publish(&self.start.base, replica) {
            if run.save(replica).is_ok() {
                run.say("the run is saved: --resume writes the model");
            }
            return Err(error.into());
        }
        let record = Record { model_step: Some(step), ..self.start.record() };
        Ok(on_rank_0(replica.group(), || record.write(out))?)
    }

    /// Collective.
    pub fn judge(&self, run: &mut Run, replica: &mut Replica<Llama>) -> Result<()> {
        let before = self.origin.with(|origin| origin.loss);
        let after = self.held_out.score(run, replica, self.batch_size)?;
        let Some((before, after)) = before.zip(after) else { return Ok(()) };
        let [prompt, sample] = self.held_out.sample(replica, self.start.base.tokenizer(), self.context)?;
        on_rank_0(replica.group(), || self.held_out.write(&self.args.out))?;
        run.say(format!("held-out loss: {before:.4} before, {after:.4} after"));
        if after > before {
            run.say(
                "it rose, as it does when a little data is learned by heart: train for less, or lower --lr",
            );
        }
        run.say(format!("sample: {prompt:?} goes on with {sample:?}"));
        run.note("held-out loss before", before);
        run.note("sample prompt", prompt);
        run.note("sample", sample);
        run.note("computed in", replica.dtype().name());
        if let Some(folder) = self.args.weights.as_ref().or(self.args.adapter.as_ref()) {
            run.note("started from", folder.display().to_string());
        }
        Ok(())
    }
}
