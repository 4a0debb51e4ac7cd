//! What the published model does in use.

use burn_ddp_testkit::scratch;
use serde_json::{Value, json};

use crate::{
    TEMPLATE, change_json, chats, held_out, json_lines, losses, read, sentences, set_up_chats, write,
};

fn json_in(file: &str) -> Value {
    serde_json::from_slice(&read(file)).unwrap()
}

#[test]
fn a_base_model_stops_at_the_token_that_ends_its_turns() {
    set_up_chats();
    change_json("tiny/config.json", |config| config["eos_token_id"] = 2.into());
    write("chats.jsonl", json_lines(chats(20)));
    losses("out", "--text chats.jsonl --context 32 --max-steps 1");
    assert_eq!(
        json_in("out/model/generation_config.json"),
        json!({"bos_token_id": 0, "eos_token_id": [2, 1]})
    );
}

#[test]
fn texts_end_in_a_token_that_only_the_tokenizer_or_the_generation_config_names() {
    set_up_chats();
    change_json("tiny/config.json", |config| config["eos_token_id"] = Value::Null);
    write("texts.jsonl", json_lines(sentences(60).iter().map(|text| json!({"text": text}))));
    let end_in = |out: &str, token: u32| {
        losses(out, "--text texts.jsonl --max-steps 0");
        assert!(held_out(out).iter().all(|record| record.ends_with(&[16, token])), "{out}");
    };
    write("tiny/generation_config.json", json!({"eos_token_id": [2, 1]}).to_string());
    end_in("generation", 2);
    change_json("tiny/tokenizer_config.json", |config| config["eos_token"] = "</s>".into());
    end_in("tokenizer", 1);
}

#[test]
fn a_template_that_is_given_replaces_the_one_for_tools_too() {
    set_up_chats();
    let list = json!([{"name": "default", "template": "old"}, {"name": "tool_use", "template": "old"}]);
    change_json("tiny/tokenizer_config.json", |config| config["chat_template"] = list);
    write("tiny/additional_chat_templates/tool_use.jinja", "old");
    write("own.jinja", TEMPLATE);
    losses("out", "--chat-template own.jinja --max-steps 0");
    assert_eq!(read("out/model/chat_template.jinja"), TEMPLATE.as_bytes());
    assert!(json_in("out/model/tokenizer_config.json")["chat_template"].is_null());
    assert!(!scratch().join("out/model/additional_chat_templates/tool_use.jinja").exists());
}

#[test]
fn a_run_from_an_adapter_keeps_its_template_and_one_from_weights_asks_for_it() {
    set_up_chats();
    let own = TEMPLATE.replace("'cat'", "'crab'");
    write("own.jinja", &own);
    losses("first", "--chat-template own.jinja --lora 2 --max-steps 1 --resume");
    losses("second", "--adapter first/adapter --max-steps 1");
    assert_eq!(read("second/model/chat_template.jinja"), own.as_bytes());
    let output = crate::run("--weights first/checkpoints --lora 2").failed();
    burn_ddp_testkit::assert_mentions(output, &["--chat-template first/model/chat_template.jinja"]);
}
