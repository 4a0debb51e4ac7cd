//! The example, run as a user runs it. All but the ignored tests are offline, on a tiny model that they make.

mod chats;
mod earlier;
mod formats;
mod hub;
mod inputs;
mod library;
mod mishaps;
mod published;
#[cfg(feature = "cuda")]
mod recorded;
mod runs;
mod transformers;
mod unshared;

use std::fs;
use std::process::Command;

use burn::module::Module;
use burn::tensor::Device;
use burn_ddp_llm::{Llama, LlamaConfig};
use burn_ddp_testkit::{Ended, Running, scratch};
use serde_json::{Value, json};

/// The tokenizer's vocabulary, in the order of its ids.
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

/// Each turn is `<s>`, an animal for its role, its words and `</s>`.
const TEMPLATE: &str = "{% for message in messages %}<s> {{ 'dog' if message.role == 'assistant' else 'cat' }} \
    {{ message.content }} </s>{% endfor %}{% if add_generation_prompt %}<s> dog{% endif %}";

/// Gives the model `tiny` special tokens, and that template.
fn set_up_chats() {
    set_up();
    change_json("tiny/tokenizer.json", |tokenizer| {
        let token = |id, content| json!({"id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        tokenizer["added_tokens"] = json!([token(0, "<s>"), token(1, "</s>")]);
    });
    change_json("tiny/tokenizer_config.json", |config| config["chat_template"] = TEMPLATE.into());
}

fn read(file: &str) -> Vec<u8> {
    fs::read(scratch().join(file)).unwrap()
}

fn write(file: &str, contents: impl AsRef<[u8]>) {
    let file = scratch().join(file);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, contents).unwrap();
}

fn change_json(file: &str, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&read(file)).unwrap();
    change(&mut json);
    write(file, json.to_string());
}

fn json_lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// The user and the assistant take turns.
fn messages(turns: &[&str]) -> Value {
    let message = |(turn, role): (&&str, &&str)| json!({"role": role, "content": turn});
    turns.iter().zip(["user", "assistant"].iter().cycle()).map(message).collect()
}

fn chats(count: usize) -> Vec<Value> {
    sentences(count)
        .iter()
        .map(|question| json!({"messages": messages(&[question, "crab sleeps"])}))
        .collect()
}

fn held_out(out: &str) -> Vec<Vec<u32>> {
    serde_json::from_slice(&read(&format!("{out}/held-out.json"))).unwrap()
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
