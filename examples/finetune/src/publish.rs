//! Writes the trained model and its adapter as `transformers` and PEFT read them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::tensor::DType;
use burn_ddp::Replica;
use finetune::Llama;
use serde_json::Value;

use crate::adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter};
use crate::args::Args;
use crate::pretrained::{CONFIG, INDEX, Pretrained, TEMPLATE, WEIGHTS, on_rank_0, read_text};

/// The dtype of the exported weights.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum ExportType {
    /// Exact.
    F32,
    /// Half the size. It rounds away much of what a short run has changed.
    Bf16,
}

impl ExportType {
    /// The dtype, and its name in a config.
    fn describe(self) -> (DType, &'static str) {
        match self {
            Self::F32 => (DType::F32, "float32"),
            Self::Bf16 => (DType::BF16, "bfloat16"),
        }
    }
}

/// Refuses a run that would overwrite a finished model, unless it resumes that model's run.
pub fn protect(out: &Path, goes_on: bool) -> Result<()> {
    for (folder, weights) in [("model", WEIGHTS), ("model", INDEX), ("adapter", ADAPTER_WEIGHTS)] {
        let folder = out.join(folder);
        let is_replaced = folder.join(weights).exists() && !goes_on;
        ensure!(!is_replaced, "{} already holds a model: move it, or choose another --out", folder.display());
    }
    Ok(())
}

/// Refuses a run that would write into the folder of its own base.
pub fn protect_base(out: &Path, base: &Pretrained) -> Result<()> {
    let base = base.folder.canonicalize()?;
    let is_written = |name: &&str| out.join(name).canonicalize().is_ok_and(|folder| folder == base);
    let is_safe = ![".", "model", "adapter"].iter().any(is_written);
    ensure!(
        is_safe,
        "--out {} would write into the base model, {}: choose another",
        out.display(),
        base.display()
    );
    Ok(())
}

/// The bytes that the model and the adapter take on disk, with the files beside them.
pub fn bytes(model: &Llama, base: &Pretrained, args: &Args) -> u64 {
    let companions = base.companions().into_iter().flat_map(|name| base.folder.join(name).metadata());
    let (dtype, _) = args.export_dtype.describe();
    (dtype.size() * model.num_params()) as u64 + companions.map(|file| file.len()).sum::<u64>()
}

/// Writes `model/`, with any adapters merged in. Collective.
pub fn model(replica: &mut Replica<Llama>, source: &Pretrained, args: &Args) -> Result<()> {
    let folder = args.out.join("model");
    let (dtype, dtype_name) = args.export_dtype.describe();
    let most_bytes = (args.export_file_size * 1e9).ceil() as u64;
    let files = replica.model().files().with_dtype(dtype).with_max_file_bytes(most_bytes);
    on_rank_0(replica.group(), || {
        let mut config = source.json.clone();
        config.remove("torch_dtype");
        config.insert("dtype".into(), dtype_name.into());
        write_json(&folder.join(CONFIG), &config.into())?;
        for name in source.companions() {
            let from = source.folder.join(&name);
            let contents = if name.ends_with(".json") { read_text(&from)?.into() } else { fs::read(&from)? };
            write(&folder.join(name), &contents)?;
        }
        if let Some(template) = &args.chat_template {
            write(&folder.join(TEMPLATE), read_text(template)?.as_bytes())?;
        }
        Ok(())
    })?;
    Ok(replica.export_safetensors(&files, folder.join(WEIGHTS))?)
}

/// Writes `adapter/`, for the model that `from_pretrained` finds as `base`. Collective.
pub fn adapter(replica: &mut Replica<Llama>, adapter: &Adapter, base: &str, out: &Path) -> Result<()> {
    let folder = out.join("adapter");
    on_rank_0(replica.group(), || write_json(&folder.join(ADAPTER_CONFIG), &adapter.config(base)))?;
    let files = Adapter::files(replica.model());
    Ok(replica.export_safetensors(&files, folder.join(ADAPTER_WEIGHTS))?)
}

pub fn write_json(file: &Path, json: &Value) -> Result<()> {
    write(file, format!("{json:#}\n").as_bytes())
}

fn write(file: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| fs::write(file, contents));
    written.with_context(|| format!("could not write {}", file.display()))
}
