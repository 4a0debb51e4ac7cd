//! What a run starts from: its base, its adapters, and any checkpoints.

use anyhow::{Result, bail, ensure};
use burn::tensor::{DType, Device};
use burn_ddp::{Extra, Group};
use finetune::Llama;

use crate::adapter::{ADAPTER_WEIGHTS, Adapter};
use crate::args::Args;
use crate::origin::{self, Origin, Saved};
use crate::pretrained::{CONFIG, Pretrained, on_rank_0};
use crate::publish;

pub struct Start {
    group: Group,
    pub base: Pretrained,
    pub adapter: Option<Adapter>,
    /// One of the run's checkpoints, if it resumes.
    pub resumed: Option<Saved>,
    /// Whether a frozen base stays in the half precision that its files may have.
    keeps_dtype: bool,
}

impl Start {
    /// Refuses weights that do not fit, before any data is read. Collective.
    ///
    /// Only rank 0 looks into runs' folders, since other machines may have none, or stale ones.
    pub fn find(group: &Group, args: &Args) -> Result<Self> {
        let (resumed, revision, weights) = on_rank_0(group, || {
            let resumed = Self::resumed(args);
            let revision = resumed.as_ref().and_then(|_| origin::recorded_revision(&args.out, &args.model));
            publish::protect(&args.out, resumed.is_some())?;
            Ok((resumed, revision, args.weights.as_deref().and_then(Saved::find)))
        })?;
        let adapter = Adapter::of(args)?;
        let mut base = Pretrained::find(group, &args.model, revision)?;
        on_rank_0(group, || publish::protect_base(&args.out, &base))?;
        // A machine whose download has failed falls back on its own cache, which may have another revision.
        let configs = group.exchange(&base.json)?;
        if let Some(rank) = configs.iter().position(|config| *config != configs[0]) {
            bail!(
                "rank {rank} has another {CONFIG} for {} than rank 0: give all machines the same revision",
                args.model
            );
        }
        args.check_against(&base.config)?;
        // A run resumes with the output layer and the dtypes that its checkpoints have.
        let has_own_head = || {
            Ok(resumed
                .as_ref()
                .map_or_else(|| Llama::has_own_head(&base.config, &base.folder), Saved::has_own_head))
        };
        if base.config.tie_word_embeddings && on_rank_0(group, has_own_head)? {
            base.untie();
        }
        let saved = resumed.as_ref().or(weights.as_ref());
        ensure!(
            adapter.is_some() || !saved.is_some_and(Saved::has_adapters),
            "the checkpoint is of another model, with adapters: give the --lora or the --adapter that its run had"
        );
        let all_have_bf16 = !group.exchange(&group.device().supports_dtype(DType::BF16))?.contains(&false);
        let keeps_dtype = saved.map_or(all_have_bf16, Saved::has_half_precision);
        let start = Self { group: group.clone(), base, adapter, resumed, keeps_dtype };
        start.pretrained(args, 1, &Device::flex().autodiff())?;
        Ok(start)
    }

    pub fn resumed(args: &Args) -> Option<Saved> {
        Saved::find(&args.out.join("checkpoints")).filter(|_| args.job.resume)
    }

    /// Collective.
    pub fn origin(&self, group: &Group, context: usize) -> Result<Extra<Origin>> {
        Ok(Extra::new(Origin::new(&self.base, on_rank_0(group, || self.base.digest())?, context)))
    }

    /// The model, for records of up to `context` tokens. Only rank 0 has any `--weights`, until a replica is built.
    /// Collective.
    pub fn model(&self, args: &Args, context: usize, device: &Device) -> Result<Llama> {
        let model = self.pretrained(args, context, device)?;
        let Some(checkpoint) = &args.weights else { return Ok(model) };
        let mut model = Some(model);
        on_rank_0(&self.group, || {
            model = model.take().map(|model| burn_ddp::load_weights(checkpoint, model)).transpose()?;
            Ok(())
        })?;
        Ok(model.expect("rank 0 has put it back"))
    }

    /// Its weights are read when they are first used.
    fn pretrained(&self, args: &Args, context: usize, device: &Device) -> Result<Llama> {
        let mut model = Llama::new(&self.base.config, context, device).with_recompute(args.recompute);
        if let Some(Adapter { rank, alpha, layers }) = &self.adapter {
            model = model.with_lora(*rank, *alpha, layers);
        }
        model = model.files().with_frozen_as_stored(self.keeps_dtype).load(&self.base.folder, model)?;
        match &args.adapter {
            Some(folder) => Ok(Adapter::files(&model).load(folder.join(ADAPTER_WEIGHTS), model)?),
            None => Ok(model),
        }
    }
}
