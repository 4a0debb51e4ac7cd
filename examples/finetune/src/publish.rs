//! Writes the trained model and its adapter as `transformers` and PEFT read them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn_ddp::{Contents, Replica};
use finetune::Llama;
use serde_json::{Value, json};

use crate::pretrained::{CONFIG, INDEX, Pretrained, WEIGHTS, on_rank_0, read_text};

const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// Refuses a run that would overwrite a finished model, unless it resumes that model's run.
pub fn protect(out: &Path, goes_on: bool) -> Result<()> {
    for (folder, weights) in [("model", WEIGHTS), ("model", INDEX), ("adapter", ADAPTER_WEIGHTS)] {
        let folder = out.join(folder);
        let is_replaced = folder.join(weights).exists() && (!goes_on || weights == INDEX);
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

/// What the model and the adapter take on the disk, in f32, with the files beside them.
pub fn bytes(model: &Llama, base: &Pretrained) -> u64 {
    let companions = base.companions().into_iter().flat_map(|name| base.folder.join(name).metadata());
    4 * model.num_params() as u64 + companions.map(|file| file.len()).sum::<u64>()
}

/// `model/`, with any adapters merged in. Collective.
pub fn model(replica: &mut Replica<Llama>, source: &Pretrained, out: &Path) -> Result<()> {
    let folder = out.join("model");
    let files = replica.model().files();
    on_rank_0(replica.group(), || {
        // The weights are written in f32, since most of a short run's changes are below bf16's precision.
        let mut config = source.json.clone();
        config.remove("torch_dtype");
        config.insert("dtype".into(), "float32".into());
        write_json(&folder.join(CONFIG), &config.into())?;
        for name in source.companions() {
            let from = source.folder.join(&name);
            let contents = if name.ends_with(".json") { read_text(&from)?.into() } else { fs::read(&from)? };
            write(&folder.join(name), &contents)?;
        }
        Ok(())
    })?;
    Ok(replica.export_safetensors(&files, folder.join(WEIGHTS))?)
}

/// `adapter/`, for the model that `from_pretrained` finds as `base`. Collective.
pub fn adapter(
    replica: &mut Replica<Llama>,
    base: &str,
    (rank, alpha): (usize, f64),
    out: &Path,
) -> Result<()> {
    let folder = out.join("adapter");
    on_rank_0(replica.group(), || {
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": rank,
            "lora_alpha": alpha as u64,
            "target_modules": Llama::ADAPTED,
        });
        write_json(&folder.join("adapter_config.json"), &config)
    })?;
    let files =
        replica.model().files().with_contents(Contents::Adapters).with_rename("^", "base_model.model.");
    Ok(replica.export_safetensors(&files, folder.join(ADAPTER_WEIGHTS))?)
}

pub fn write_json(file: &Path, json: &Value) -> Result<()> {
    write(file, format!("{json:#}\n").as_bytes())
}

fn write(file: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| fs::write(file, contents));
    written.with_context(|| format!("could not write {}", file.display()))
}
