//! Training, its outputs, and resuming.

use burn_ddp_testkit::{Running, Signal, assert_mentions, scratch, signal};

use serde_json::{Value, json};

use crate::{change_json, chats, command, json_lines, losses, read, run, set_up, set_up_chats, write};

#[test]
fn every_stage_learns_the_same_and_its_model_folder_has_what_was_learned() {
    set_up();
    for (name, method) in [("full", "--accumulate 2"), ("lora", "--lora 4")] {
        let flags = format!("--ranks 2 --max-steps 15 {method}");
        let [before, after] = losses(name, &format!("{flags} --sharding none"));
        assert!(after < before - 0.1, "{name}: from {before} to {after}");
        for (number, other) in ["gradients", "parameters", "parameters --recompute"].iter().enumerate() {
            let [_, loss] = losses(&format!("{name}-{number}"), &format!("{flags} --sharding {other}"));
            assert!((loss - after).abs() < 1e-3, "{name}, {other}: {loss}, not {after}");
        }
        let [reloaded, _] = losses(&format!("{name}-again"), &format!("--model {name}/model --max-steps 0"));
        assert!((reloaded - after).abs() < 1e-4, "{name}: {reloaded}, not {after}");
        assert_eq!(scratch().join(name).join("adapter/adapter_model.safetensors").exists(), name == "lora");
    }
}

#[test]
fn by_default_a_run_trains_one_epoch_and_ends_with_the_losses_and_a_sample() {
    set_up();
    let output = run("--ranks 3 --precision bf16 --lora 2 --recompute").succeeded();
    // There are 96 pieces, of which 10 are held out.
    assert_mentions(output, &["86 packs", "finished at step 15", " before, ", " after", "sample: \""]);
}

#[test]
fn a_stopped_run_resumes_to_the_same_result_and_a_finished_one_is_not_replaced() {
    set_up();
    let flags = "--ranks 2 --lora 2 --max-steps 150";
    let undisturbed = losses("whole", flags);
    let mut stopped = Running::start(&mut command(&format!("{flags} --out parts --checkpoint-every 3")));
    stopped.wait_for("step 1/");
    signal(stopped.pid(), Signal::TERM);
    assert_mentions(stopped.finish().output, &["stopped and saved"]);
    assert!(!scratch().join("parts/model").exists());
    assert_eq!(losses("parts", &format!("{flags} --resume")), undisturbed);

    assert_mentions(run("--out whole --resume").failed(), &["whole/model already holds a model"]);
    assert_mentions(run("--out parts --resume --ranks 2").failed(), &["another model", "lora"]);
    assert_mentions(run(&format!("{flags} --out parts --resume --context 9")).failed(), &["--context 12"]);
}

fn metric(out: &str, name: &str) -> Vec<(u64, f64)> {
    let lines = read(&format!("{out}/metrics.jsonl"));
    let lines = serde_json::Deserializer::from_slice(&lines).into_iter::<Value>().map(Result::unwrap);
    lines.filter_map(|line| Some((line["step"].as_u64()?, line[name].as_f64()?))).collect()
}

#[test]
fn the_learning_rate_warms_up_and_decays_and_a_validation_file_is_evaluated_at_intervals() {
    set_up_chats();
    write("data/train.jsonl", json_lines(chats(40)));
    write("data/valid.jsonl", json_lines(chats(3)));
    let flags = "--text data --validation data/valid.jsonl --context 32";
    let output = run(&format!("--out out {flags} --epochs 2 --warmup 4 --eval-every 6 --weight-decay 0.1"))
        .succeeded();
    assert_mentions(output, &["40 records of 600 tokens: 20 packs", "finished at step 20"]);
    for (step, rate) in metric("out", "lr") {
        let share = ((step - 1) as f64 / 4.0).min((21 - step) as f64 / 16.0);
        assert!((rate - 0.01 * share).abs() < 1e-9, "step {step}: {rate}");
    }
    let scored = Vec::from_iter(metric("out", "held-out loss").into_iter().map(|(step, _)| step));
    assert!(scored == [0, 6, 12, 18, 20], "{scored:?}");
    assert_mentions(run("--text data/valid.jsonl --validation data").failed(), &["valid.jsonl", "both"]);
    assert_mentions(run(&format!("{flags} --warmup 10")).failed(), &["--warmup", "only 10 steps"]);
}

/// Every chat has 3 targets, so the counts show what has been trained on.
#[test]
fn a_run_resumes_within_an_epoch_on_other_ranks_and_trains_on_each_chat_once() {
    set_up_chats();
    write("chats.jsonl", json_lines(chats(80)));
    write("valid.jsonl", json_lines(chats(3)));
    let flags = "--text chats.jsonl --validation valid.jsonl --context 32 --lora 2 --resume --epochs 1";
    losses("out", &format!("{flags} --ranks 2 --max-steps 4"));
    losses("out", &format!("{flags} --ranks 3"));
    let targets = Vec::from_iter(metric("out", "samples").into_iter().map(|(_, count)| count));
    assert_eq!(targets, [[24.0; 4], [36.0; 4]].concat());
    write("valid.jsonl", json_lines(chats(4)));
    assert_mentions(run(&format!("--out out {flags}")).failed(), &["the validation data has changed"]);
}

#[test]
fn a_run_continues_training_an_adapter_and_its_base_stays_in_bf16() {
    set_up();
    let [_, trained] = losses("first", "--max-steps 8 --lora 2 --resume");
    let manifest: Value =
        serde_json::from_slice(&read("first/checkpoints/step-00000008/manifest.json")).unwrap();
    for tensor in manifest["run"]["tensors"].as_array().unwrap() {
        let is_base_matrix = tensor["frozen"] == true && tensor["shape"].as_array().unwrap().len() == 2;
        assert_eq!(tensor["dtype"], if is_base_matrix { "bf16" } else { "f32" }, "{tensor}");
    }
    let [before, after] = losses("second", "--max-steps 8 --ranks 2 --adapter first/adapter");
    assert!((before - trained).abs() < 1e-5 && after < before, "{trained}, {before}, {after}");

    assert_mentions(run("--adapter first/adapter --lora 3").failed(), &["has the rank 2"]);
    assert_mentions(run("--model first/adapter").failed(), &["--adapter"]);
    change_json("first/adapter/adapter_config.json", |config| config["use_dora"] = json!(true));
    assert_mentions(run("--adapter first/adapter").failed(), &["use_dora"]);
}

#[test]
fn an_export_in_several_files_of_bf16_loads_and_a_resume_replaces_it_whole() {
    set_up();
    let weights = || {
        let names = scratch().join("out/model").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        Vec::from_iter(names.filter(|name| name.to_string_lossy().starts_with("model")))
    };
    losses("out", "--max-steps 1 --resume");
    let [_, trained] =
        losses("out", "--max-steps 9 --resume --ranks 2 --export-dtype bf16 --export-file-size 8e-6");
    assert_eq!(weights().len(), 4, "three files and their index: {:?}", weights());
    let [reloaded, _] = losses("again", "--model out/model --max-steps 0");
    assert!(reloaded != trained && (reloaded - trained).abs() < 0.01, "{reloaded}, not {trained}");
    losses("out", "--max-steps 10 --resume");
    assert_eq!(weights(), ["model.safetensors"]);
}

#[test]
fn exact_sums_give_the_same_adapter_on_any_number_of_ranks() {
    set_up();
    let adapter = |out: &str, more: &str| {
        let flags = format!("--out {out} --lora 2 --recompute --global-batch 9 --exact --max-steps 4 {more}");
        Running::start(&mut command(&flags)).finish().succeeded();
        read(&format!("{out}/adapter/adapter_model.safetensors"))
    };
    assert!(adapter("one", "--ranks 1 --sharding none") == adapter("three", "--ranks 3"));
}

#[test]
fn a_fitted_batch_grows_as_the_learning_rate_decays_and_resumes_on_other_ranks() {
    set_up();
    assert_mentions(run("--batch-size auto").failed(), &["needs --global-batch"]);
    let flags = "--out out --global-batch 4 --batch-size auto --grow-batch 16 --max-steps 20 --resume";
    assert_mentions(
        run(&format!("{flags} --ranks 2 --checkpoint-every 11")).succeeded(),
        &["a batch size of 2"],
    );
    let sizes = Vec::from_iter(metric("out", "global_batch").into_iter().map(|(_, size)| size));
    assert_eq!(sizes[9..], [4.0, 8.0, 8.0, 12.0, 16.0]);
    let rates = metric("out", "lr");
    assert!((rates[10].1 - 0.01 * 0.5 * 2f64.sqrt()).abs() < 1e-9, "{rates:?}");

    std::fs::remove_dir_all(scratch().join("out/checkpoints/step-00000014")).unwrap();
    assert_mentions(run(flags).succeeded(), &["checkpoint's batch size of 2", "finished at step 14"]);
}
