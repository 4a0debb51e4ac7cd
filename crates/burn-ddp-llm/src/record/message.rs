//! Brings a message, as any chat API or dataset writes it, into the form that `transformers` describes.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::{MOST_MESSAGES, field, fields, with_field};
use crate::tokenizer::python::dumps;

/// Many templates silently ignore other roles.
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
/// ShareGPT's names for roles.
const SPEAKERS: [(&str, &str); 4] =
    [("human", "user"), ("gpt", "assistant"), ("function_call", "assistant"), ("observation", "tool")];
/// The names under which templates and chat APIs keep an answer's thoughts.
const THOUGHTS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// The names of a call's arguments, in OpenAI's, Llama's, LangChain's and Anthropic's logs.
const ARGUMENTS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// A message is not trained on if one of these is 0 or false.
const SWITCHES: [&str; 4] = ["weight", "loss", "train", "training"];

pub fn said(role: &str, content: Value) -> Value {
    Value::from_pairs([("role", Value::from(role)), ("content", content)])
}

/// The object or the list that `value` spells as JSON, or else `value`. Chat APIs send a call's arguments so, and
/// tables keep tools so, since their shapes differ.
pub fn parsed(value: Value) -> Value {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['{', '[']));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

pub fn is_trained(message: &Value) -> bool {
    field(message, "role") == Some("assistant".into())
        && SWITCHES.iter().all(|name| field(message, name).is_none_or(|switch| switch.is_true()))
}

pub fn with_thought(message: &Value, thought: &str) -> Value {
    THOUGHTS.iter().fold(message.clone(), |message, name| with_field(&message, name, thought.into()))
}

pub fn messages_in(list: &Value, name: &str) -> Result<Vec<Value>> {
    ensure!(list.kind() == ValueKind::Seq, "`{name}` is not a list of messages");
    ensure!(list.len() <= Some(MOST_MESSAGES), "a chat may have at most {MOST_MESSAGES} messages");
    let checked = |(given, number): (Value, usize)| {
        message(&from_share_gpt(given)).with_context(|| format!("message {number} of `{name}`"))
    };
    list.try_iter()?.zip(1..).map(checked).collect()
}

/// ShareGPT's messages have `from` and `value`.
fn from_share_gpt(given: Value) -> Value {
    let (None, Some(speaker), Some(value)) =
        (field(&given, "role"), field(&given, "from"), field(&given, "value"))
    else {
        return given;
    };
    let role = SPEAKERS.iter().find(|(name, _)| speaker.as_str() == Some(name));
    let given = with_field(&given, "role", role.map_or(speaker.clone(), |(_, role)| (*role).into()));
    if speaker.as_str() != Some("function_call") {
        return with_field(&given, "content", value);
    }
    let (given, calls) = match value.as_str().and_then(|text| text.split_once("</think>")) {
        Some((thought, calls)) => {
            (with_thought(&given, thought.trim().trim_start_matches("<think>").trim()), calls.into())
        }
        None => (given, value),
    };
    let calls = parsed(calls);
    with_field(&given, "tool_calls", if calls.kind() == ValueKind::Seq { calls } else { vec![calls].into() })
}

/// The message without null fields, with its content as one string, and with its thoughts and calls in one form.
pub fn message(given: &Value) -> Result<Value> {
    let role = field(given, "role").context("it has no `role`")?;
    ensure!(
        role.as_str().is_some_and(|role| ROLES.contains(&role)),
        "its `role` is {role:?}, but must be one of {ROLES:?}"
    );
    for (name, switch) in SWITCHES.iter().filter_map(|name| Some((name, field(given, name)?))) {
        ensure!(
            switch.kind() != ValueKind::String,
            "its `{name}` is the text {switch:?}, but must be 0 or 1"
        );
    }
    let calls = field(given, "tool_calls").map(parsed).filter(Value::is_true);
    let calls = calls.or(field(given, "function_call").map(|call| vec![call].into()));
    let calls = calls.unwrap_or_default().try_iter().context("its `tool_calls` is not a list")?;
    let calls = calls.map(call).collect::<Result<Vec<_>>>()?;

    let own_thought = THOUGHTS.iter().find_map(|name| field(given, name).filter(Value::is_true));
    let mut thought = own_thought
        .map_or(Some(String::new()), |own| own.as_str().map(Into::into))
        .context("its thoughts are not text")?;
    let is_result = ["tool", "function", "ipython"].iter().any(|own| role.as_str() == Some(own));
    let words =
        field(given, "content").filter(|words| words.as_str() != Some("")).or(field(given, "refusal"));
    let text = match words.or(field(given, "content")) {
        None if !calls.is_empty() => String::new(),
        None => bail!("it has no `content`"),
        Some(words) => match text_of(&words, &mut thought) {
            None if is_result => dumps(&words)?,
            text => text.context("its `content` is not text")?,
        },
    };

    let mut all = fields(given);
    all.retain(|(name, _)| !THOUGHTS.iter().chain(&["tool_calls"]).any(|own| name.as_str() == Some(own)));
    all.push(("content".into(), text.into()));
    all.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
    let message = Value::from_pairs(all);
    Ok(if thought.is_empty() { message } else { with_thought(&message, &thought) })
}

/// A string, or the parts of a list joined. Parts that are thoughts go to `thought`.
fn text_of(content: &Value, thought: &mut String) -> Option<String> {
    if content.kind() != ValueKind::Seq {
        return content.as_str().map(Into::into);
    }
    let mut text = String::new();
    for part in content.try_iter().ok()? {
        let kind = field(&part, "type").unwrap_or_default().to_string();
        let is_thought = THOUGHTS.contains(&kind.as_str());
        let own = field(&part, "text").or_else(|| field(&part, &kind).filter(|_| is_thought))?;
        if is_thought { &mut *thought } else { &mut text }.push_str(own.as_str()?);
    }
    Some(text)
}

/// A `type`, and a `function` with a `name` and its `arguments`.
fn call(given: Value) -> Result<Value> {
    let inner = field(&given, "function");
    let function = inner.clone().unwrap_or(given.clone());
    let name = field(&function, "name").context("a call of a tool has no `name`")?;
    let arguments = match ARGUMENTS
        .iter()
        .find_map(|name| field(&function, name))
        .filter(|text| text.as_str() != Some(""))
    {
        Some(arguments) => parsed(arguments),
        None => {
            let is_known = |key: &Value| {
                ["name", "id", "type", "index"].iter().chain(&ARGUMENTS).any(|own| key.as_str() == Some(own))
            };
            if let Some((key, _)) = fields(&function).iter().find(|(key, _)| !is_known(key)) {
                bail!("a call of a tool has `{key}`, but no `arguments`");
            }
            Value::from_pairs(Vec::<(&str, Value)>::new())
        }
    };
    let outer = match inner {
        Some(_) => with_field(&given, "type", field(&given, "type").unwrap_or("function".into())),
        None => Value::from_pairs(
            field(&given, "id").map(|id| ("id", id)).into_iter().chain([("type", "function".into())]),
        ),
    };
    Ok(with_field(&outer, "function", Value::from_pairs([("name", name), ("arguments", arguments)])))
}
