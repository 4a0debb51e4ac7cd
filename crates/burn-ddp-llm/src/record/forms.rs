//! The forms that a record can have, and what each becomes.

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

use super::message::{self, messages_in, parsed, said};
use super::{Chat, Example, MOST_CHAT_BYTES, MOST_MESSAGES, chunk_len, content, field, fields, with_field};

/// The fields that some form reads.
pub const FIELDS: [&str; 18] = [
    "messages",
    "conversations",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "instruction",
    "input",
    "output",
    "history",
    "text",
    "system",
    "system_prompt",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
    "label",
];
pub const FORMS: &str = "`messages`, `conversations`, a `prompt` and a `completion`, an `instruction` and an `output`, or a `text`";

/// A record, and the fields that have been taken from it.
pub struct Record {
    value: Value,
    taken: Vec<&'static str>,
}

/// The messages that are only a prompt, those whose answers are trained on, and whether both were plain strings.
type Sides = (Vec<Value>, Vec<Value>, bool);

impl Record {
    pub fn new(value: Value) -> Result<Self> {
        ensure!(value.kind() == ValueKind::Map, "it is not a JSON object");
        let is_column = |(_, own): &(Value, Value)| {
            own.kind() == ValueKind::Map && own.get_attr("0").is_ok_and(|first| !first.is_undefined())
        };
        let all = fields(&value);
        ensure!(
            all.is_empty() || !all.iter().all(is_column),
            "it is a table by columns: in pandas, write it with `orient=\"records\"`"
        );
        Ok(Self { value, taken: Vec::new() })
    }

    fn take(&mut self, name: &'static str) -> Option<Value> {
        self.taken.push(name);
        field(&self.value, name)
    }

    /// Both fields, or neither.
    fn take_both(&mut self, names: [&'static str; 2]) -> Option<(Value, Value)> {
        let both = field(&self.value, names[0]).zip(field(&self.value, names[1]))?;
        self.taken.extend(names);
        Some(both)
    }

    /// The names of the fields that say something, and have not been taken.
    pub fn unread(&self) -> impl Iterator<Item = String> {
        let filled = fields(&self.value).into_iter().filter(|(_, value)| value.len() != Some(0));
        filled.map(|(name, _)| name.to_string()).filter(|name| !self.taken.contains(&name.as_str()))
    }

    /// One chat, or the chunks of a text.
    pub fn examples(&mut self) -> Result<Vec<Example>> {
        if let Some(sides) = self.sides()? {
            return Ok(vec![Example::Chat(self.chat(sides)?)]);
        }
        let Some(text) = self.take("text") else {
            let names =
                Vec::from_iter(fields(&self.value).into_iter().take(10).map(|(name, _)| name.to_string()));
            bail!("it has the fields {names:?}, but a record needs {FORMS}");
        };
        let mut rest = text.as_str().context("`text` is not a string")?;
        let mut chunks = Vec::new();
        while !(rest.is_empty() || chunks.is_empty() && rest.trim_start().is_empty()) {
            let chunk;
            (chunk, rest) = rest.split_at(chunk_len(rest.as_bytes()));
            chunks.push(Example::Text {
                text: chunk.into(),
                opens: chunks.is_empty(),
                ends: rest.is_empty(),
            });
        }
        Ok(chunks)
    }

    /// The chats that end in its `chosen` and in its `rejected` answer.
    pub fn pair(&mut self) -> Result<[Chat; 2]> {
        let (chosen, rejected) =
            self.take_both(["chosen", "rejected"]).context("a pair needs `chosen` and `rejected`")?;
        let prompt = self.take("prompt");
        let is_plain = [prompt.as_ref(), Some(&chosen)].iter().all(|side| side.is_some_and(is_string));
        let prompt = prompt.map(|prompt| side(&prompt, "prompt", "user")).transpose()?;
        let [chosen, rejected] = [(chosen, "chosen"), (rejected, "rejected")].map(|(own, name)| {
            let mut history = side(&own, name, "assistant")?;
            let answer = history.pop().with_context(|| format!("`{name}` is empty"))?;
            // Many datasets have the whole chat on each side, and its question as `prompt` again.
            if !history.iter().any(|message| field(message, "role") == Some("user".into())) {
                history.splice(..0, prompt.clone().context("a pair needs a `prompt`")?);
            }
            self.chat((history, vec![answer], is_plain))
        });
        Ok([chosen?, rejected?])
    }

    fn sides(&mut self) -> Result<Option<Sides>> {
        for name in ["messages", "conversations"] {
            if let Some(all) = self.take(name) {
                return Ok(Some((Vec::new(), messages_in(&all, name)?, false)));
            }
        }
        if let Some((prompt, completion)) = self.take_both(["prompt", "completion"]) {
            let is_plain = is_string(&prompt) && is_string(&completion);
            let completion = side(&completion, "completion", "assistant")?;
            return Ok(Some((side(&prompt, "prompt", "user")?, completion, is_plain)));
        }

        // Alpaca's form. Its `text`, where it has one, is these fields in a template of its own.
        let Some((instruction, output)) = self.take_both(["instruction", "output"]) else { return Ok(None) };
        let parts =
            [Some(instruction), self.take("input")].into_iter().flatten().map(|part| part.to_string());
        let question = Vec::from_iter(parts.filter(|part| !part.is_empty())).join("\n\n");
        let mut turns = Vec::new();
        for pair in self.take("history").unwrap_or_default().try_iter().context("`history` is not a list")? {
            ensure!(
                pair.kind() == ValueKind::Seq && pair.len() == Some(2),
                "`history` is not a list of pairs"
            );
            turns.extend(pair.try_iter()?);
        }
        turns.extend([question.into(), output]);
        let all =
            turns.into_iter().zip(["user", "assistant"].iter().cycle()).map(|(text, role)| said(role, text));
        Ok(Some((Vec::new(), messages_in(&all.collect(), "instruction")?, false)))
    }

    fn chat(&mut self, (mut messages, counted, is_plain): Sides) -> Result<Chat> {
        let is_rejected = field(&self.value, "label") == Some(false.into());
        ensure!(
            !is_rejected,
            "its `label` is false, which marks a bad answer: remove such records, or that field"
        );
        if let Some(system) =
            self.take("system").or_else(|| self.take("system_prompt")).filter(Value::is_true)
        {
            let system = message::message(&said("system", system)).context("`system`")?;
            let first = messages.first().or(counted.first());
            match first.filter(|first| field(first, "role") == Some("system".into())) {
                Some(first) => ensure!(
                    content(first) == content(&system),
                    "it has a `system`, and a system message that says something else"
                ),
                None => messages.insert(0, system),
            }
        }
        let first = messages.len();
        messages.extend(counted);
        ensure!(messages.len() <= MOST_MESSAGES, "a chat may have at most {MOST_MESSAGES} messages");
        let bytes: usize = messages.iter().map(|message| content(message).len()).sum();
        ensure!(bytes <= MOST_CHAT_BYTES, "a chat may have at most {} MiB", MOST_CHAT_BYTES >> 20);
        let answers =
            Vec::from_iter((first..messages.len()).filter(|at| message::is_trained(&messages[*at])));
        ensure!(!answers.is_empty(), "its messages have no answer of the assistant's to train on");

        let mut structured = |name: &'static str, kind: ValueKind| {
            let own = self.take(name).filter(|own| own.as_str() != Some("")).map(parsed);
            ensure!(
                own.as_ref().is_none_or(|own| own.kind() == kind),
                "`{name}` is neither a {kind} nor its JSON"
            );
            Ok(own)
        };
        let as_tool = |function| with_field(&Value::from_pairs([("type", "function")]), "function", function);
        let tools = match structured("tools", ValueKind::Seq)? {
            None => structured("functions", ValueKind::Seq)?
                .and_then(|all| Some(all.try_iter().ok()?.map(as_tool).collect())),
            tools => tools,
        };
        let mut variables = vec![
            ("tools".into(), tools.into()),
            ("documents".into(), structured("documents", ValueKind::Seq)?.into()),
        ];
        variables.extend(fields(&structured("chat_template_kwargs", ValueKind::Map)?.unwrap_or_default()));
        Ok(Chat { messages, answers, variables, is_plain })
    }
}

fn is_string(value: &Value) -> bool {
    value.kind() == ValueKind::String
}

/// A string is one message of this `role`.
fn side(given: &Value, name: &str, role: &str) -> Result<Vec<Value>> {
    if is_string(given) { Ok(vec![said(role, given.clone())]) } else { messages_in(given, name) }
}
