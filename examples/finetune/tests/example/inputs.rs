//! Texts and model folders as people have them.

use std::fs;

use burn_ddp_testkit::{assert_mentions, scratch};
use serde_json::{Value, json};

use crate::{change_json, held_out, losses, make_model, run, sentences, set_up, write};

#[test]
fn files_saved_on_windows_train_as_clean_ones_do() {
    set_up();
    let records = Vec::from_iter(sentences(60).iter().map(|text| json!({"id": 1, "text": text}).to_string()));
    write("clean.jsonl", records.join("\n"));
    let clean = losses("clean", "--max-steps 3 --text notes.txt clean.jsonl");
    let (records_held_out, pieces): (Vec<_>, Vec<_>) =
        held_out("clean").into_iter().partition(|own| own.len() == 8);
    assert!(pieces.iter().map(Vec::len).max() == Some(12));
    assert!(!records_held_out.is_empty() && records_held_out.iter().all(|record| record.ends_with(&[1])));

    write("SAVED.JSONL", format!("\u{feff}{}\r\n\r\n", records.join("\r\n \r\n")));
    for name in ["notes.txt", "tiny/config.json", "tiny/tokenizer.json"] {
        write(
            name,
            format!(
                "\u{feff}{}\r\n",
                fs::read_to_string(scratch().join(name)).unwrap().replace('\n', "\r\n")
            ),
        );
    }
    assert_eq!(losses("saved", "--max-steps 3 --text notes.txt --text SAVED.JSONL"), clean);
}

#[test]
fn a_long_text_has_few_passages_held_out() {
    set_up();
    write("long.txt", sentences(30_000).join("\n"));
    losses("out", "--ranks 2 --max-steps 2 --text long.txt");
    assert_eq!(held_out("out").len(), 32);
}

#[test]
fn a_text_that_cannot_be_used_is_named() {
    set_up();
    let cases: [(&str, &[u8], &[&str]); 6] = [
        ("latin.txt", b"caf\xe9 au lait", &["latin.txt", "not UTF-8"]),
        ("wide.txt", b"t\0h\0e\0", &["wide.txt", "UTF-8"]),
        ("empty.txt", b"", &["too short"]),
        ("short.txt", b"the cat sleeps .", &["too short", "context"]),
        ("chat.jsonl", br#"{"messages": []}"#, &["line 1 of chat.jsonl", "messages", "no answer"]),
        ("list.json", br#"["the cat"]"#, &["list.json", "not a JSON object"]),
    ];
    for (name, bytes, words) in cases {
        write(name, bytes);
        assert_mentions(run(&format!("--text {name}")).failed(), words);
    }
    assert_mentions(run("--text absent.txt").failed(), &["absent.txt"]);
    assert!(!scratch().join("runs").exists());
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    set_up();
    let cases: [(Value, &[&str]); 12] = [
        (json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), &["rope_scaling", "dynamic"]),
        (
            json!({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
            &["partial_rotary_factor"],
        ),
        (json!({"rope_scaling": {"factor": 4}}), &["rope_scaling", "factor"]),
        (json!({"rope_theta": 0}), &["rope_theta"]),
        (json!({"model_type": "gemma"}), &["gemma"]),
        (json!({"model_type": "qwen2", "layer_types": ["full_attention"]}), &["layer_types"]),
        (json!({"hidden_act": "gelu"}), &["hidden_act", "gelu"]),
        (json!({"attention_dropout": 1.5}), &["attention_dropout"]),
        (json!({"quantization_config": {"bits": 4}}), &["quantization_config"]),
        (json!({"sliding_window": 16}), &["sliding_window"]),
        (json!({"num_key_value_heads": 3}), &["num_key_value_heads"]),
        (json!({"hidden_size": "24"}), &["hidden_size"]),
    ];
    for (changes, words) in cases {
        make_model("odd", changes);
        assert_mentions(run("--model odd").failed(), &[words, &["odd/config.json"]].concat());
    }
    assert_mentions(run("--context 65").failed(), &["context is 65", "64"]);
    assert_mentions(run("--lr -1").failed(), &["--lr"]);
    assert_mentions(run("--model ./absent").failed(), &["neither a folder nor"]);
}

#[test]
fn config_keys_that_transformers_ignores_change_nothing() {
    set_up();
    let scaling = json!({"rope_type": "linear", "factor": 2.0});
    change_json("tiny/config.json", |config| config["rope_scaling"] = scaling);
    let expected = losses("plain", "--max-steps 1");
    change_json("tiny/config.json", |config| {
        config["unsloth_fixed"] = true.into();
        config["max_length"] = 20.into();
        config["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 3.0});
        config["rope_scaling"]["attn_factor"] = 0.8.into();
    });
    assert_eq!(losses("more", "--max-steps 1"), expected);
}

#[test]
fn weights_that_cannot_be_used_are_named_before_any_training() {
    set_up();
    make_model("untied", json!({"tie_word_embeddings": false}));
    let weights = fs::read(scratch().join("tiny/model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    for (bytes, cause) in
        [(&weights[..], "`lm_head.weight`"), (&weights[..9000], "cut short"), (pointer, "Git LFS")]
    {
        write("untied/model.safetensors", bytes);
        assert_mentions(run("--ranks 2 --model untied").failed(), &["untied", cause]);
    }
    assert!(!scratch().join("runs").exists());
}
