//! Writes the trained model and its adapter as `transformers` and PEFT read them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn_ddp::{Contents, Replica};
use finetune::Llama;
use serde_json::{Value, json};

use crate::pretrained::{COMPANIONS, CONFIG, Pretrained, WEIGHTS, read_text};

/// Refuses a run that would replace a model that it does not go on from.
pub fn protect(out: &Path, resumes: bool) -> Result<()> {
    let has_checkpoint = fs::read_dir(out.join("checkpoints")).into_iter().flatten().flatten();
    let has_checkpoint = has_checkpoint.into_iter().any(|entry| entry.path().join("manifest.json").exists());
    let model = out.join("model");
    ensure!(
        !model.join(WEIGHTS).exists() || resumes && has_checkpoint,
        "{} already holds a model: move it, or choose another --out",
        model.display()
    );
    Ok(())
}

/// `model/`, with any adapters merged in. Collective.
pub fn model(replica: &mut Replica<Llama>, source: &Pretrained, out: &Path) -> Result<()> {
    let (folder, files) = (out.join("model"), replica.model().files());
    if replica.group().rank() == 0 {
        // The weights are written in f32, since most of a short run's changes are below bf16's precision.
        let mut config = source.json.clone();
        config.remove("torch_dtype");
        config.insert("dtype".into(), "float32".into());
        write_json(&folder.join(CONFIG), &config.into())?;
        for name in COMPANIONS.into_iter().filter(|name| source.folder.join(name).exists()) {
            let from = source.folder.join(name);
            let contents = if name.ends_with(".json") { read_text(&from)?.into() } else { fs::read(&from)? };
            write(&folder.join(name), &contents)?;
        }
    }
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
    if replica.group().rank() == 0 {
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": rank,
            "lora_alpha": alpha as u64,
            "target_modules": Llama::ADAPTED,
        });
        write_json(&folder.join("adapter_config.json"), &config)?;
    }
    let files =
        replica.model().files().with_contents(Contents::Adapters).with_rename("^", "base_model.model.");
    Ok(replica.export_safetensors(&files, folder.join("adapter_model.safetensors"))?)
}

pub fn write_json(file: &Path, json: &Value) -> Result<()> {
    write(file, format!("{json:#}\n").as_bytes())
}

fn write(file: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| fs::write(file, contents));
    written.with_context(|| format!("could not write {}", file.display()))
}
