//! Against `transformers` and PEFT, in the Python that `BURN_DDP_TEST_TRANSFORMERS` names, and on a model from the Hub.

use std::fs;
use std::process::Command;

use burn::data::dataloader::batcher::Batcher;
use burn_ddp::{DdpConfig, FusedAdamWConfig, GroupConfig, PackBatcher, Sharding, TokenRecord};
use burn_ddp_llm::PretrainedConfig;
use burn_ddp_testkit::{Running, assert_mentions, ranks, scratch};
use serde_json::json;

use crate::{losses, make_model, set_up};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What `check.py` prints, which must succeed.
fn check(outs: &[&str]) -> String {
    python("check.py", outs)
}

pub fn interpreter() -> Command {
    Command::new(std::env::var_os("BURN_DDP_TEST_TRANSFORMERS").unwrap_or("python3".into()))
}

fn python(script: &str, arguments: &[&str]) -> String {
    let mut python = interpreter();
    python.arg(format!("{}/{script}", env!("CARGO_MANIFEST_DIR"))).args(arguments).current_dir(scratch());
    Running::start(&mut python).finish().succeeded()
}

#[test]
#[ignore = "needs transformers and PEFT"]
fn each_setting_that_is_accepted_computes_what_transformers_does() {
    set_up();
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    let models = [
        (
            "llama3",
            json!({"rope_scaling": llama3, "rope_theta": 50.0, "head_dim": 10, "tie_word_embeddings": false}),
        ),
        (
            "linear",
            json!({"rope_scaling": {"type": "linear", "factor": 3.0}, "attention_bias": true, "mlp_bias": true}),
        ),
        (
            "newer",
            json!({"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}, "num_key_value_heads": 4}),
        ),
    ];
    for (name, changes) in models {
        make_model("tiny", changes);
        fs::rename(scratch().join("tiny"), scratch().join(format!("base-{name}"))).unwrap();
        // Training makes attention sharp enough for positions to matter.
        let method = if name == "llama3" { "--lora 4 --lr 0.03" } else { "--recompute" };
        losses(name, &format!("--model base-{name} --ranks 2 --max-steps 60 {method}"));
    }
    assert_mentions(check(&["llama3", "linear", "newer"]), &["PEFT: "]);
}

#[test]
#[ignore = "needs transformers and PEFT"]
fn each_family_trains_on_packed_chats_as_transformers_does_on_each_alone() {
    let output = python("tests/reference.py", &["families", env!("CARGO_BIN_EXE_finetune")]);
    assert_mentions(output, &["llama-yarn", "mistral", "qwen2", "qwen3", "adapter", "some-blocks"]);
}

#[test]
#[ignore = "needs transformers, datasets, and TRL for its copies of real templates"]
fn real_templates_give_the_tokens_that_the_model_will_see() {
    let output = python("tests/templates.py", &[env!("CARGO_BIN_EXE_finetune")]);
    assert_mentions(output, &["smollm2", "llama3_1", "qwen2_5_base", "qwen3_coder", "mistral", "r1_distill"]);
}

#[test]
#[ignore = "needs transformers and TRL"]
fn fully_sharded_dpo_has_trls_losses() {
    assert_mentions(python("tests/reference.py", &["dpo", env!("CARGO_BIN_EXE_dpo")]), &["differ by"]);
}

#[test]
#[ignore = "needs pyarrow"]
fn a_small_parquet_file_that_would_expand_past_the_limit_is_refused() {
    if std::env::var_os("RANK").is_none() {
        set_up();
        python("tests/huge_rows.py", &[]);
    }
    // The limit is that of a process of its own, whose children inherit it.
    ranks(1, || {
        burn_ddp_testkit::limit_memory(1 << 30);
        for name in ["messages.parquet", "cell.parquet", "repeated.parquet"] {
            assert_mentions(crate::run(&format!("--text {name}")).failed(), &[name, "at most 32 MiB"]);
        }
    });
}

#[test]
#[ignore = "needs the Hub, transformers and PEFT"]
fn a_real_model_learns_and_transformers_and_peft_agree() {
    fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../../LICENSE-APACHE"), scratch().join("notes.txt"))
        .unwrap();
    let chats =
        concat!("--lr 5e-4 --lora 8 --context 64 --text ", env!("CARGO_MANIFEST_DIR"), "/pirate.jsonl");
    for (out, method) in [("full", "--lr 2e-5 --context 48"), ("lora", chats)] {
        let [before, after] = losses(out, &format!("--model {MODEL} --ranks 2 --max-steps 3 {method}"));
        assert!(after < before, "{out}: from {before} to {after}");
    }
    assert_mentions(check(&["full", "lora"]), &["transformers: ", "PEFT: "]);
}

/// The values are those of `transformers` 5.27, in f32.
#[test]
#[ignore = "needs the Hub"]
fn three_sharded_steps_of_a_real_model_have_the_right_values() {
    const TOKENS: [u32; 13] = [8600, 8014, 2933, 260, 1142, 1833, 28, 588, 260, 10379, 2951, 4037, 30];
    const RIGHT: [[f64; 2]; 3] = [[4.52465, 23.463], [4.10057, 21.986], [3.72626, 21.258]];
    let world_size = 3;
    ranks(world_size, || {
        let group = GroupConfig::new().init().unwrap();
        let config = DdpConfig::new().with_sharding(Sharding::Parameters).with_max_grad_norm(1e9);
        let device = config.device(&group);
        let model = PretrainedConfig::new(MODEL).init(&group).unwrap().model(13, &device).unwrap();
        let optimizer = FusedAdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.0).init().unwrap();
        let mut replica = config.init(&group, model, optimizer).unwrap();
        // Each rank predicts its share of the tokens, so only their average is right.
        let is_trained = (0..13).map(|at| at % world_size == group.rank()).collect();
        let batch = PackBatcher.batch(vec![vec![TokenRecord { tokens: TOKENS.into(), is_trained }]], &device);
        for right in RIGHT {
            let loss = replica.model().loss(&batch);
            replica.step_deferred(1e-5, (loss, 12 / world_size)).unwrap();
            let report = replica.confirm().unwrap().unwrap();
            let ours = [report.loss.unwrap(), report.grad_norm.unwrap()];
            let agrees = ours.iter().zip(right).all(|(ours, right)| (ours / right - 1.0).abs() < 1e-3);
            assert!(agrees, "{ours:?}, not {right:?}");
        }
    });
}
