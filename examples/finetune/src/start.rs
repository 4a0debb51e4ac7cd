//! What a run starts from: its base, and whatever its folder holds.

use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use burn_ddp::{CheckpointConfig, Checkpointed, Extra, Group, Replica, Run};
use burn_ddp_llm::{Llama, Pretrained, on_rank_0, published_in};

use crate::args::Args;
use crate::origin::{Origin, Record, Saved, TOKENS};
use crate::recipe;

pub const NEW_RUN: &str = "`--weights RUN_FOLDER/checkpoints` does that";

pub struct Start {
    pub base: Pretrained,
    /// One of the run's checkpoints, if it resumes.
    resumed: Option<Saved>,
    /// Whether it resumes a run whose release tokenised in another way.
    pub has_earlier_tokens: bool,
    /// The step of the model that its folder has.
    pub model_step: Option<u64>,
}

/// A replica, and what was worked out from its model.
pub struct Built {
    pub replica: Replica<Llama>,
    /// On a rank, without the activations.
    pub state_bytes: usize,
    pub published_bytes: u64,
}

impl Start {
    /// Refuses weights that do not fit, before any data is read. Collective.
    ///
    /// Only rank 0 looks into runs' folders, since other machines may have none, or stale ones.
    pub fn find(group: &Group, args: &Args) -> Result<Self> {
        let ((resumed, record), weights) = on_rank_0(group, || {
            anyhow::Ok((look_into_folder(args)?, args.weights.as_deref().and_then(Saved::find)))
        })?;
        let saved = resumed.as_ref().or(weights.as_ref());
        ensure!(
            args.has_lora() || !saved.is_some_and(Saved::has_adapters),
            "the checkpoint is of another model, with adapters: give the --lora or the --adapter that its run had"
        );
        let has_earlier_tokens = resumed.is_some() && record.tokens != Some(TOKENS);
        // A run resumes with the revision, the output layer and the dtypes that it began with.
        let base = args
            .pretrained()
            .with_revision(if record.model == args.model { record.revision } else { None })
            .with_own_head(resumed.as_ref().map(Saved::has_own_head))
            .with_frozen_as_stored(saved.map(Saved::has_half_precision))
            .with_earlier_run(has_earlier_tokens)
            .init(group)?;
        on_rank_0(group, || args.publishing().check(&base))?;
        if resumed.is_none() {
            on_rank_0(group, || check_template_of_weights(args, &base))?;
        }
        Ok(Self { base, resumed, has_earlier_tokens, model_step: record.model_step })
    }

    /// Whether it resumes a run of checkpoint format 4.
    pub fn streams_its_text(&self) -> bool {
        self.resumed.as_ref().is_some_and(|saved| !saved.has_extra("packs"))
    }

    /// Collective.
    pub fn origin(&self, group: &Group, context: usize) -> Result<Extra<Origin>> {
        Ok(Extra::new(Origin::new(&self.base, on_rank_0(group, || self.base.digest())?, context)))
    }

    pub fn record(&self) -> Record {
        Record {
            model: self.base.name().into(),
            revision: self.base.revision().map(Into::into),
            tokens: (!self.has_earlier_tokens).then_some(TOKENS),
            model_step: self.model_step,
        }
    }

    /// Collective.
    pub fn build(&self, group: &Group, args: &Args, context: usize) -> Result<Built> {
        let config = args.ddp();
        let model = self.model(group, args, context, &config.device(group))?;
        let state_bytes = config.estimate_memory(&model, config.shard_count(group)?, 2)?.total();
        let published_bytes = args.publishing().bytes(&self.base, &model);
        let replica = config.init(group, model, recipe::optimizer(args)?)?;
        Ok(Built { replica, state_bytes, published_bytes })
    }

    /// Only rank 0 has any `--weights`, until a replica is built. Collective.
    fn model(&self, group: &Group, args: &Args, context: usize, device: &Device) -> Result<Llama> {
        let model = self.base.model(context, device)?.with_recompute(args.recompute);
        let Some(checkpoint) = &args.weights else { return Ok(model) };
        let mut model = Some(model);
        on_rank_0(group, || {
            model = model.take().map(|model| burn_ddp::load_weights(checkpoint, model)).transpose()?;
            anyhow::Ok(())
        })?;
        Ok(model.expect("rank 0 has put it back"))
    }

    /// Collective.
    pub fn open_run<'a>(
        &self,
        args: &Args,
        replica: &mut Replica<Llama>,
        extras: &[(&str, &'a dyn Checkpointed)],
    ) -> Result<Run<'a>> {
        let group = replica.group().clone();
        // Another job may have finished in this folder since the start looked into it. So lock it, and look again.
        let _claim = CheckpointConfig::new(args.out.join("checkpoints")).open(&group, &[])?;
        on_rank_0(&group, || look_into_folder(args).map(drop))?;
        let run = args.run().init(replica, extras)?;
        on_rank_0(&group, || self.record().write(&args.out))?;
        Ok(run)
    }
}

/// The run that is resumed, if one is. Any other may not replace a finished model.
fn look_into_folder(args: &Args) -> Result<(Option<Saved>, Record)> {
    match (Saved::find(&args.out.join("checkpoints")).filter(|_| args.job.resume), published_in(&args.out)) {
        (Some(saved), _) => Ok((Some(saved), Record::read(&args.out))),
        (None, Some(folder)) => {
            bail!("{} already holds a model: move it, or choose another --out", folder.display())
        }
        (None, None) => Ok((None, Record::default())),
    }
}

/// Checkpoints have no chat template, but the model that their run has published does.
fn check_template_of_weights(args: &Args, base: &Pretrained) -> Result<()> {
    let folders =
        args.weights.iter().filter(|_| args.chat_template.is_none()).flat_map(|own| own.ancestors().take(3));
    for file in folders.map(|folder| folder.join("model/chat_template.jinja")) {
        ensure!(
            std::fs::read_to_string(&file).ok().is_none_or(|source| base.tokenizer().has_template(&source)),
            "--weights were trained under another chat template than the model's: give --chat-template {}",
            file.display()
        );
    }
    Ok(())
}
