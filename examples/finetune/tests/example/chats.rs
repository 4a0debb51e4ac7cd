//! Which tokens of a chat are trained on, and the chats and templates that are refused.

use burn_ddp_testkit::{assert_mentions, scratch};
use serde_json::{Value, json};

use crate::{
    TEMPLATE, WORDS, change_json, chats, json_lines, losses, messages, read, run, set_up_chats, write,
};

/// The words of each record, with `_` for those that the loss does not count.
fn trained(out: &str, records: Vec<Value>, flags: &str) -> Vec<String> {
    write("valid.jsonl", json_lines(records));
    losses(out, &format!("--validation valid.jsonl --max-steps 0 --context 40{flags}"));
    let labels: Vec<Vec<i64>> =
        serde_json::from_slice(&read(&format!("{out}/held-out-labels.json"))).unwrap();
    let word =
        |label: &i64| usize::try_from(*label).map_or("_", |token| WORDS.split(' ').nth(token).unwrap());
    let mut records =
        Vec::from_iter(labels.iter().map(|labels| Vec::from_iter(labels.iter().map(word)).join(" ")));
    records.sort();
    records
}

#[test]
fn the_loss_counts_the_assistants_words_and_the_token_that_ends_its_turn() {
    set_up_chats();
    let mut weighted = messages(&["a", "red", "a", "small"]);
    weighted[1]["weight"] = 0.into();
    weighted[3]["content"] = json!([{"type": "text", "text": "small"}]);
    let records = vec![
        json!({"messages": messages(&["crab", "crab", "the", "old crab", "and"]), "prompt": "unused"}),
        json!({"prompt": "the cat", "completion": "sleeps ."}),
        json!({"prompt": messages(&["a", "red", "a"]), "completion": [{"role": "assistant", "content": "finds"}]}),
        json!({"messages": weighted}),
        json!({"text": "a crab sees"}),
    ];
    let expected = [
        "_ _ _ _ _ _ _ _ _ _ _ _ _ _ finds </s>",
        "_ _ _ _ _ _ _ _ _ _ _ _ _ _ small </s>",
        "_ _ _ _ _ _ _ sleeps . </s>",
        "_ _ _ _ _ _ crab </s> _ _ _ _ _ _ old crab </s>",
        "_ crab sees </s>",
    ];
    assert_eq!(trained("out", records, ""), expected);
}

#[test]
fn a_model_without_a_template_takes_plain_completions_or_a_template_that_it_then_keeps() {
    set_up_chats();
    change_json("tiny/tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    let plain = vec![json!({"prompt": "the cat", "completion": " sleeps"})];
    assert_eq!(trained("plain", plain.clone(), ""), ["_ _ sleeps </s>"]);
    write("chats.jsonl", json_lines(chats(1)));
    assert_mentions(run("--text chats.jsonl").failed(), &["line 1 of chats.jsonl", "--chat-template"]);
    write("own.jinja", TEMPLATE);
    assert_eq!(trained("own", plain, " --chat-template own.jinja"), ["_ _ _ _ _ _ _ sleeps </s>"]);
    assert_eq!(read("own/model/chat_template.jinja"), TEMPLATE.as_bytes());
}

#[test]
fn a_template_or_a_chat_that_cannot_be_used_is_named_before_training() {
    set_up_chats();
    write("chats.jsonl", json_lines(chats(20)));
    for (template, cause) in [
        ("{% for %}", "cannot be rendered"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% for c in range(99999) %}{% endfor %}{% endfor %}{% endfor %}",
            "too much time",
        ),
        (
            "{% set n = namespace(s='ab') %}{% for a in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "too much time",
        ),
        ("{% set n = namespace() %}{% set n.n = n %}{{ n | tojson }}", "contains itself"),
        ("{{ raise_exception('\u{1b}[2J') }}", "\\u{1b}[2J"),
        ("{{ messages[0].content }} </s>", "cannot be found"),
        ("{% for message in messages %}{{ message.content }} . {% endfor %}", "no special token"),
    ] {
        write("own.jinja", template);
        let output = run("--ranks 2 --text chats.jsonl --chat-template own.jinja");
        let output = output.failed();
        assert!(!output.contains('\u{1b}'));
        assert_mentions(output, &["line 1 of chats.jsonl", cause]);
    }
    for (record, cause) in [
        (json!({"messages": [{"role": "bot", "content": "a"}]}), "bot"),
        (json!({"messages": [{"role": "user"}]}), "no `content`"),
        (json!({"messages": messages(&["a"])}), "no answer"),
        (json!({"messages": "a"}), "not a list"),
        (json!({"prompt": "a", "completion": "a", "label": false}), "`label` is false"),
        (json!({"prompt": {"0": "a"}, "completion": {"0": "a"}}), "by columns"),
        (
            json!({"messages": [{"role": "assistant", "tool_calls": [{"name": "a", "with": {}}]}]}),
            "no `arguments`",
        ),
        (json!({"dialogue": []}), "dialogue"),
        (json!({"prompt": "a", "completion": "a ".repeat(1 << 20)}), "at most 1 MiB"),
    ] {
        write("bad.jsonl", json_lines(chats(2).into_iter().chain([record])));
        assert_mentions(run("--text bad.jsonl").failed(), &["line 3 of bad.jsonl", cause]);
    }
    assert!(!scratch().join("runs").exists());
}

#[test]
fn chats_that_are_too_long_are_cut_and_counted_and_three_chats_are_enough_to_train() {
    set_up_chats();
    let long = "the ".repeat(20);
    let turns = [["a", "cat"], ["a", &long], [&long, "cat"]];
    write("chats.jsonl", json_lines(turns.map(|turns| json!({"messages": messages(&turns)}))));
    let output = run("--text chats.jsonl").succeeded();
    let said = ["context of 12 has cut 2 chats, 1 before any answer", "has 27 tokens", "too little data"];
    assert_mentions(output, &said);
    assert!(scratch().join("runs/finetune/model/model.safetensors").exists());
}

#[test]
fn a_dry_run_marks_the_trained_tokens_and_counts_what_is_dropped_with_no_weights_and_no_folder() {
    set_up_chats();
    std::fs::remove_file(scratch().join("tiny/model.safetensors")).unwrap();
    let mut thinking = messages(&["a crab", "sleeps", "and"]);
    thinking[1]["thinking"] = "old dog".into();
    write(
        "data/chats.jsonl",
        json_lines([json!({"messages": thinking, "tools": [{"name": "a"}], "source": "red"})]),
    );
    write("data/LICENSE", "the red dog");
    let said = [
        "<s> cat a crab </s> <s> dog⟦sleeps </s>⟧",
        "reading 1 file: data/chats.jsonl",
        "leaving out 1 file: data/LICENSE",
        "1 record of 9 tokens",
        "drops thoughts from 1 chat",
        "drops `tools` from 1 chat",
        "not read: [\"source\"]",
        "after the last answer are left out of 1 chat",
    ];
    assert_mentions(run("--text data --dry-run").succeeded(), &said);
    assert!(!scratch().join("runs").exists());
}

#[test]
fn an_answer_whose_call_is_dropped_is_not_trained_on_although_it_names_the_tool() {
    set_up_chats();
    let mut calling = messages(&["a", "the crab finds", "red", "sees"]);
    calling[1]["tool_calls"] = json!([{"function": {"name": "finds", "arguments": {}}}]);
    write("chats.jsonl", json_lines([json!({"messages": calling})]));
    let output = run("--text chats.jsonl --dry-run --context 32").succeeded();
    assert_mentions(
        output,
        &["dog the crab finds </s> <s> cat red </s> <s> dog⟦sees </s>⟧", "drops calls of tools"],
    );
}
