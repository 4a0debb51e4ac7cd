//! Ordinary user mistakes, none of which may lose a run or give a wrong model.

use std::fs;

use burn_ddp_testkit::{Running, assert_mentions, scratch, wait_until};
use serde_json::json;

use crate::{change_json, command, held_out, losses, make_model, read, run, sentences, set_up, set_up_chats};

#[test]
fn a_head_that_differs_is_kept_although_the_config_says_tied() {
    set_up();
    make_model("tiny", json!({"tie_word_embeddings": false}));
    let untied = losses("untied", "--max-steps 2 --ranks 2");
    change_json("tiny/config.json", |config| config["tie_word_embeddings"] = true.into());
    losses("tied", "--max-steps 1 --ranks 2 --resume");
    assert_eq!(losses("tied", "--max-steps 2 --ranks 2 --resume"), untied);
    assert_eq!(read("tied/model/config.json"), read("untied/model/config.json"));
}

#[test]
fn a_document_that_spells_out_its_start_and_end_has_one_of_each() {
    set_up_chats();
    change_json("tiny/tokenizer.json", |tokenizer| {
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing", "pair": [text],
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        });
        // Line feeds become tokens, as with real tokenizers.
        tokenizer["pre_tokenizer"] =
            json!({"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": false});
    });
    let held_out = [("plain", "", ""), ("spelled", "<s>", "</s>\n")].map(|(name, start, end)| {
        let records = sentences(60)
            .into_iter()
            .map(|text| format!("{}\n", json!({"text": format!("{start}{text}{end}")})));
        fs::write(scratch().join(format!("{name}.jsonl")), String::from_iter(records)).unwrap();
        losses(name, &format!("--max-steps 0 --text {name}.jsonl"));
        held_out(name)
    });
    assert!(
        !held_out[0].is_empty()
            && held_out[0].iter().all(|record| record.starts_with(&[0, 3]) && record.ends_with(&[16, 1]))
    );
    assert_eq!(held_out[0], held_out[1]);
}

#[test]
fn the_base_is_never_written_to() {
    set_up();
    make_model("project/model", json!({}));
    let base = scratch().join("project/model");
    fs::rename(base.join("model.safetensors"), base.join("part.safetensors")).unwrap();
    fs::write(base.join("model.safetensors.index.json"), r#"{"weight_map": {"a": "part.safetensors"}}"#)
        .unwrap();
    for out in ["project", "project --resume", "project/model"] {
        assert_mentions(run(&format!("--model project/model --out {out}")).failed(), &["project/model"]);
        assert_eq!(base.read_dir().unwrap().count(), 5);
    }
}

#[test]
fn a_resume_with_another_base_or_text_is_refused_and_a_new_run_starts_from_its_weights() {
    set_up();
    let [_, trained] = losses("first", "--max-steps 8 --lora 2 --resume");
    make_model("other", json!({"rope_theta": 5.0}));
    assert_mentions(
        run("--out first --lora 2 --resume --model other").failed(),
        &["began from", "tiny", "other"],
    );
    let [before, _] = losses("second", "--max-steps 1 --lora 2 --ranks 2 --weights first/checkpoints");
    assert!((before - trained).abs() < 1e-5, "{before}, not {trained}");

    let reordered = Vec::from_iter(sentences(150).into_iter().rev());
    fs::write(scratch().join("notes.txt"), reordered.join("\n")).unwrap();
    assert_mentions(run("--out first --lora 2 --resume").failed(), &["notes.txt has changed", "--weights"]);
}

#[test]
fn a_bad_line_is_named_before_the_first_step() {
    set_up();
    let mut lines =
        vec![json!({"text": "the cat sees a dog and the old crab sleeps and sleeps ."}).to_string(); 30_000];
    lines[20_000] = json!({"text": null}).to_string();
    fs::write(scratch().join("big.jsonl"), lines.join("\n")).unwrap();
    assert_mentions(run("--ranks 2 --text big.jsonl").failed(), &["line 20001 of big.jsonl"]);
    assert!(!scratch().join("runs").exists());
}

#[test]
fn a_model_that_cannot_be_written_leaves_a_checkpoint_to_write_it_from() {
    set_up();
    let expected = losses("calm", "--max-steps 3 --ranks 2");
    fs::create_dir_all(scratch().join("full/model")).unwrap();
    std::os::unix::fs::symlink("/dev/full", scratch().join("full/model/config.json")).unwrap();
    assert_mentions(run("--out full --max-steps 3 --ranks 2").failed(), &["No space left", "--resume"]);
    fs::remove_file(scratch().join("full/model/config.json")).unwrap();
    assert_eq!(losses("full", "--max-steps 3 --ranks 2 --resume"), expected);
}

/// The slower job waits for its tokenizer, which is a pipe.
#[test]
fn the_slower_of_two_jobs_on_one_folder_is_refused() {
    set_up();
    make_model("slow", json!({}));
    let pipe = scratch().join("slow/tokenizer.json");
    let tokenizer = read("slow/tokenizer.json");
    fs::remove_file(&pipe).unwrap();
    Running::start(std::process::Command::new("mkfifo").arg(&pipe)).finish().succeeded();
    let slower = Running::start(&mut command("--model slow --out out --max-steps 1"));
    let opener = std::thread::spawn(move || fs::File::create(pipe).unwrap());
    wait_until(|| opener.is_finished());
    losses("out", "--max-steps 2");
    let results = || ["out/model/model.safetensors", "out/metrics.jsonl"].map(read);
    let faster = results();
    std::io::Write::write_all(&mut opener.join().unwrap(), &tokenizer).unwrap();
    assert_mentions(slower.finish().failed(), &["already holds a model"]);
    assert!(results() == faster);
}

/// With an epsilon far below the gradient, AdamW's first step moves each weight by the learning rate.
#[test]
fn adamws_first_update_is_as_large_as_pytorchs() {
    set_up();
    let weights = |steps: u64| {
        losses(&steps.to_string(), &format!("--max-steps {steps}"));
        let file = read(&format!("{steps}/model/model.safetensors"));
        let start = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        Vec::from_iter(file[start..].as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)))
    };
    let moves =
        Vec::from_iter(weights(0).iter().zip(weights(1)).map(|(before, after)| (after - before).abs()));
    let mean = moves.iter().sum::<f32>() / moves.len() as f32;
    assert!(mean > 0.99 * 0.01, "{mean}");
}

#[test]
fn tokens_that_were_damaged_are_made_anew() {
    set_up();
    let expected = losses("calm", "--max-steps 6 --decay none --warmup 0");
    losses("out", "--max-steps 2 --decay none --warmup 0 --resume");
    let files = scratch().join("out/tokens").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension() == Some("bin".as_ref())) {
        let mut bytes = fs::read(&file).unwrap();
        bytes[..4096].fill(0);
        fs::write(file, bytes).unwrap();
    }
    assert_eq!(losses("out", "--max-steps 6 --decay none --warmup 0 --resume"), expected);
}

#[test]
fn a_second_job_is_refused_while_the_first_tokenises_and_leaves_its_draft() {
    set_up();
    crate::write("out/tokens/first.draft", "tokens");
    let first = fs::File::create(scratch().join("out/tokens/.lock")).unwrap();
    first.lock().unwrap();
    assert_mentions(run("--out out").failed(), &["another job is tokenising"]);
    assert!(scratch().join("out/tokens/first.draft").exists());
    drop(first);
    losses("out", "--max-steps 1");
    assert!(!scratch().join("out/tokens/first.draft").exists());
}

#[test]
fn an_older_checkpoint_does_not_replace_the_finished_model() {
    set_up();
    losses("out", "--max-steps 4 --checkpoint-every 2");
    let finished = read("out/model/model.safetensors");
    crate::write("out/checkpoints/step-00000004/rank-0.bpk", "damaged");
    for _ in 0..2 {
        assert_mentions(run("--out out --resume --max-steps 0").succeeded(), &["model of step 4 stays"]);
        assert!(read("out/model/model.safetensors") == finished);
    }
}
