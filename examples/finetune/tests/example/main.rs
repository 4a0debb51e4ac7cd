//! The example, run as a user runs it. All but the ignored tests are offline, on a tiny model that they make.

mod hub;
mod inputs;
mod mishaps;
mod runs;
mod transformers;

use std::fs;
use std::process::Command;

use burn::module::Module;
use burn::tensor::Device;
use burn_ddp_testkit::{Ended, Running, scratch};
use finetune::{Llama, LlamaConfig};
use serde_json::{Value, json};

/// The tokenizer's, by their numbers.
const WORDS: &str = "<s> </s> <unk> the a cat dog crab sees chases finds red old small and sleeps .";

/// Writes a model to this folder of the scratch one. `changes` replace entries of its config.
fn make_model(folder: &str, changes: Value) {
    let folder = scratch().join(folder);
    let words = Vec::from_iter(WORDS.split(' '));
    let mut config = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16",
        "vocab_size": words.len(), "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
        "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": true, "rope_scaling": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let vocabulary =
        serde_json::Map::from_iter(words.iter().zip(0..).map(|(word, at)| (word.to_string(), at.into())));
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    });
    let class = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    fs::create_dir_all(&folder).unwrap();
    for (name, json) in [("config", &config), ("tokenizer", &tokenizer), ("tokenizer_config", &class)] {
        fs::write(folder.join(format!("{name}.json")), format!("{json:#}")).unwrap();
    }
    if let Ok(config) = LlamaConfig::new(config.as_object().unwrap()) {
        let model = Llama::new(&config, 8, &Device::flex()).valid();
        model
            .files()
            .with_dtype(burn::tensor::DType::BF16)
            .save(&model, folder.join("model.safetensors"))
            .unwrap();
    }
}

fn sentences(count: usize) -> Vec<String> {
    let sentence = |at: usize| {
        let pick = |words: &[&'static str], stride: usize| words[at / stride % words.len()];
        let animals = ["cat", "dog", "crab"];
        let colours = ["red", "old", "small"];
        format!(
            "the {} {} {} a {} .",
            pick(&colours, 1),
            pick(&animals, 2),
            pick(&["sees", "finds"], 5),
            pick(&animals, 7)
        )
    };
    (0..count).map(sentence).collect()
}

/// The model `tiny`, and `notes.txt`.
fn set_up() {
    make_model("tiny", json!({}));
    fs::write(scratch().join("notes.txt"), sentences(150).join("\n")).unwrap();
}

/// Later flags are added to the usual ones, whose values they must not repeat.
fn command(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_finetune"));
    let usual = [["--model", "tiny"], ["--text", "notes.txt"], ["--context", "12"], ["--lr", "0.01"]];
    command.args(usual.iter().filter(|[flag, _]| !flags.contains(flag)).flatten()).args(flags.split(' '));
    command.current_dir(scratch());
    command
}

fn run(flags: &str) -> Ended {
    Running::start(&mut command(flags)).finish()
}

/// The held-out loss before and after, from the summary in `out`.
fn losses_in(out: &str) -> [f64; 2] {
    let summary: Value =
        serde_json::from_slice(&fs::read(scratch().join(out).join("summary.json")).unwrap()).unwrap();
    ["held-out loss before", "held-out loss"].map(|name| summary[name].as_f64().unwrap())
}

fn losses(out: &str, flags: &str) -> [f64; 2] {
    run(&format!("--out {out} {flags}")).succeeded();
    losses_in(out)
}
