//! `burn_ddp_llm`, as a program of the user's own calls it.

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::Dataset;
use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Tolerance};
use burn_ddp::{GroupConfig, PackBatcher};
use burn_ddp_llm::{LlmError, Pretrained, PretrainedConfig};
use burn_ddp_testkit::{assert_mentions, ranks, scratch};
use serde_json::{Value, json};

use crate::{change_json, chats, messages, set_up_chats};

/// Runs `body` in a process of its own, on the model `tiny` with this `template`.
fn with_base(template: &str, prepare: impl FnOnce(), body: impl FnOnce(Pretrained)) {
    if std::env::var_os("RANK").is_none() {
        set_up_chats();
        change_json("tiny/tokenizer_config.json", |config| config["chat_template"] = template.into());
        prepare();
    }
    ranks(1, || {
        let group = GroupConfig::new().init().unwrap();
        body(PretrainedConfig::new(scratch().join("tiny").to_str().unwrap()).init(&group).unwrap());
    });
}

fn shown(base: &Pretrained, record: Value) -> Vec<String> {
    let sequences = base.tokenizer().sequences([record]).unwrap();
    sequences.iter().map(|sequence| base.tokenizer().show(sequence).unwrap()).collect()
}

/// A turn starts with `crab` for the system, `cat` for the user, and `dog` for the assistant. A call has its town.
const TEMPLATE: &str = "{% for m in messages %}<s> {{ {'system': 'crab', 'user': 'cat', 'tool': 'red', 'assistant': 'dog'}[m.role] }} \
    {{ m.reasoning_content }} {{ m.content }} {% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.town }} \
    {% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s> dog{% endif %}";

#[test]
fn each_form_of_a_chat_gives_the_same_tokens() {
    with_base(
        TEMPLATE,
        || (),
        |base| {
            let said = |from: &str, value: &str| json!({"from": from, "value": value});
            let forms = [
                json!({"system": "old", "messages": messages(&["the a", "sees"])}),
                json!({"conversations": [said("system", "old"), said("human", "the a"), said("gpt", "sees")]}),
                json!({"system": "old", "instruction": "the", "input": "a", "output": "sees", "text": "small"}),
                json!({"system": "old", "prompt": "the a", "completion": "sees"}),
            ];
            for record in forms {
                assert_eq!(shown(&base, record), ["<s> crab old </s> <s> cat the a </s> <s> dog⟦sees </s>⟧"]);
            }

            let function = json!({"name": "finds", "arguments": r#"{"town": "small"}"#});
            let answers = [
                (json!({"content": "sees", "thinking": "old"}), "old sees"),
                (json!({"content": "sees", "reasoning": "old"}), "old sees"),
                (
                    json!({"content": null, "tool_calls": [{"type": "function", "function": function}]}),
                    "finds small",
                ),
                (json!({"tool_calls": [function]}), "finds small"),
                (json!({"function_call": function, "tool_calls": [], "content": ""}), "finds small"),
                (json!({"tool_calls": [{"name": "finds", "args": {"town": "small"}}]}), "finds small"),
                (
                    json!({"content": [{"type": "reasoning", "text": "old"}, {"type": "text", "text": "sees"}]}),
                    "old sees",
                ),
            ];
            for (mut answer, words) in answers {
                answer["role"] = "assistant".into();
                let record = json!({"prompt": "a", "completion": [answer]});
                assert_eq!(shown(&base, record), [format!("<s> cat a </s> <s> dog⟦{words} </s>⟧")]);
            }

            let error =
                base.tokenizer().sequences([json!({"text": "a"}), json!({"messages": 1})]).unwrap_err();
            assert!(matches!(error, LlmError::Data(_)));
            assert_mentions(error, &["record 2", "not a list"]);
        },
    );
}

#[test]
fn a_token_that_only_the_tokenizers_config_lists_stays_whole() {
    let prepare = || {
        change_json("tiny/tokenizer.json", |tokenizer| {
            let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
            let id = vocabulary.remove("sleeps").unwrap();
            vocabulary.insert("<think>".into(), id);
        });
        let listed = json!({"15": {"content": "<think>", "special": false, "normalized": false}});
        change_json("tiny/tokenizer_config.json", |config| config["added_tokens_decoder"] = listed);
    };
    with_base(TEMPLATE, prepare, |base| {
        assert_eq!(
            base.tokenizer().sequences([json!({"text": "a<think>a"})]).unwrap()[0].tokens,
            [4, 15, 4, 1]
        );
    });
}

#[test]
fn each_records_log_probability_in_a_packed_pass_is_that_of_its_logits_alone() {
    with_base(
        crate::TEMPLATE,
        || (),
        |base| {
            let device = Device::flex();
            let model = base.model(40, &device).unwrap();
            let packs = base.tokenizer().packs(chats(5), 40).unwrap();
            let packs = packs.get_many((0..packs.len()).collect()).unwrap();
            let alone = packs.iter().flatten().map(|record| {
                let logits = model.logits(&PackBatcher.batch(vec![vec![record.clone()]], &device));
                let all = Vec::from_iter(log_softmax(logits, 2).into_data().iter::<f32>());
                let trained = (1..record.tokens.len()).filter(|at| record.is_trained[*at]);
                trained.map(|at| all[(at - 1) * base.config().vocab_size + record.tokens[at] as usize]).sum()
            });
            let alone: Vec<f32> = alone.collect();
            assert!(packs.len() < alone.len());
            let packed = model.log_probabilities(&PackBatcher.batch(packs, &device)).into_data();
            packed.assert_approx_eq::<f32>(&alone[..].into(), Tolerance::absolute(1e-4));
        },
    );
}

#[test]
fn a_pair_keeps_its_system_prompt_and_has_its_question_once() {
    with_base(
        TEMPLATE,
        || (),
        |base| {
            let forms = [
                json!({"system": "old", "prompt": "a", "chosen": "sees", "rejected": "finds"}),
                json!({"system": "old", "prompt": "a", "chosen": messages(&["a", "sees"]), "rejected": messages(&["a", "finds"])}),
            ];
            crate::write("pairs.jsonl", format!("\u{feff}{}", crate::json_lines(forms)));
            let pairs = base.pairs(scratch().join("pairs.jsonl")).unwrap();
            let shown =
                Vec::from_iter(pairs.iter().flatten().map(|side| base.tokenizer().show(side).unwrap()));
            let side = |words: &str| format!("<s> crab old </s> <s> cat a </s> <s> dog⟦{words} </s>⟧");
            assert_eq!(shown, ["sees", "finds", "sees", "finds"].map(side));
            crate::write("pairs.jsonl", json!({"chosen": "a", "rejected": "the"}).to_string());
            assert_mentions(
                base.pairs(scratch().join("pairs.jsonl")).unwrap_err(),
                &["line 1 of", "`prompt`"],
            );
        },
    );
}

#[test]
fn the_docs_show_the_dpo_program_as_it_is() {
    let program = include_str!("../../src/bin/dpo.rs");
    assert!(program.lines().count() <= 60);
    assert!(include_str!("../../../../docs/llm.md").contains(program));
}
