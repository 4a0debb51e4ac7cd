//! Renders each answer of a chat after the prompt that the model would be given for it.
//!
//! Many templates render a turn differently once others follow it. Qwen3's drops earlier thoughts, and Mistral's moves
//! the system prompt. So answers share a sequence only while each one's prompt starts with all that came before.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::Value;
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use super::python::dumps;
use crate::record::{Chat, calls, content, field, with_field};

/// A character that Unicode reserves for a program's own use.
pub(super) const STAND_IN: &str = "\u{fdd0}";
const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
/// Of all the sequences of one chat.
const MOST_BYTES: usize = 16 << 20;
/// The characters at the end of a prompt that are searched for, where the template has changed the rest.
const ANCHOR: usize = 8;
/// In characters.
const LONGEST_MARKER: usize = 32;

/// A text that ends in an answer.
#[derive(Default)]
pub struct Sequence {
    pub text: String,
    /// In bytes. Each ends in the token that ends its turn.
    pub answers: Vec<Range<usize>>,
}

/// A part of a chat that is in none of its sequences.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lost {
    System,
    Message,
    Thought,
    Call,
    Tools,
    Documents,
    AfterLastAnswer,
}

impl Lost {
    pub fn describe(self, chats: &str) -> String {
        let part = match self {
            Self::AfterLastAnswer => {
                return format!("messages after the last answer are left out of {chats}");
            }
            Self::Call => "calls of tools, whose answers are then not trained on,",
            Self::System => "the system prompt",
            Self::Message => "the text of a message",
            Self::Thought => "thoughts",
            Self::Tools => "`tools`",
            Self::Documents => "`documents`",
        };
        format!("the chat template drops {part} from {chats}")
    }
}

pub struct Rendered {
    pub sequences: Vec<Sequence>,
    pub lost: BTreeSet<Lost>,
}

impl Tokenizer {
    pub(super) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let first = self.render_as(chat, &chat.messages);
        let has_calls = chat.messages.iter().any(|message| !calls(message).is_empty());
        let keeps_calls = |rendered: &Rendered| !rendered.lost.contains(&Lost::Call);
        if !has_calls || first.as_ref().is_ok_and(keeps_calls) {
            return first;
        }
        // DeepSeek's templates want a call as chat APIs send it.
        let messages = chat.messages.iter().map(as_apis_send_it).collect::<Result<Vec<_>>>()?;
        self.render_as(chat, &messages).ok().filter(keeps_calls).map_or(first, Ok)
    }

    fn render_as(&self, chat: &Chat, messages: &[Value]) -> Result<Rendered> {
        let mut sequences: Vec<Sequence> = Vec::new();
        let mut lost = BTreeSet::new();
        for &number in &chat.answers {
            let (prompt, answer) = self
                .turn(chat, &messages[..=number])
                .with_context(|| format!("the answer in message {}", number + 1))?;
            if !call_names(&messages[number]).iter().all(|name| answer.contains(name)) {
                lost.insert(Lost::Call);
                continue;
            }
            let continued = sequences.pop_if(|last| prompt.starts_with(&last.text));
            let mut answers = continued.unwrap_or_default().answers;
            answers.push(prompt.len()..prompt.len() + answer.len());
            sequences.push(Sequence { text: prompt + &answer, answers });
            ensure!(
                sequences.iter().map(|sequence| sequence.text.len()).sum::<usize>() <= MOST_BYTES,
                "the template gives each answer a prompt of its own, and those may have {} MiB together",
                MOST_BYTES >> 20
            );
        }
        if !sequences.is_empty() {
            lost.extend(self.lost_parts(chat, &sequences));
        }
        Ok(Rendered { sequences, lost })
    }

    /// The prompt for the last of `messages`, and all that the model would write after it.
    fn turn(&self, chat: &Chat, messages: &[Value]) -> Result<(String, String)> {
        let (message, history) = messages.split_last().expect("the answer is one");
        let whole = self.template.render(chat, messages, false)?;
        let (opening, end) = self.around_an_answer(chat, history)?;
        let prompt = match self.template.render(chat, history, true) {
            // Few templates can render no messages.
            Err(_) if history.is_empty() => split_prefill(&opening).0.into(),
            prompt => prompt?,
        };
        let (stem, prefill) = split_prefill(&prompt);
        let body = match whole.strip_prefix(stem) {
            Some(body) => body,
            None => {
                let opening = &opening[..after_anchor(&opening, stem).context(NOT_FOUND)?];
                &whole[self.start_of_marker(&whole, common_bytes(&whole, opening))..]
            }
        };
        let answer = after_prefill(self.with_thought(message, body), prefill);
        let answer = self.ended(answer, &end);
        Ok((prompt, answer))
    }

    /// `byte`, or the start of the special token that it lies within.
    fn start_of_marker(&self, text: &str, byte: usize) -> usize {
        let mut starts = text[..byte].char_indices().rev().take(LONGEST_MARKER).map(|(at, _)| at);
        let spans =
            |at: &usize| self.marker_at_start(&text[*at..]).is_some_and(|(_, own)| at + own.len() > byte);
        starts.find(spans).unwrap_or(byte)
    }

    /// What the template writes before an answer's words, and after them up to the token that ends the turn.
    pub(super) fn around_an_answer(&self, chat: &Chat, history: &[Value]) -> Result<(String, String)> {
        let stand_in = Value::from_pairs([("role", "assistant"), ("content", STAND_IN)]);
        let text = self.template.render(chat, &[history, &[stand_in]].concat(), false)?;
        let (before, after) = text.rsplit_once(STAND_IN).context(NOT_FOUND)?;
        let (_, token) = self.marker_at_start(after.trim_start()).context(
            "the chat template ends the assistant's turn with no special token, so a model could not learn to stop",
        )?;
        let len = after.len() - after.trim_start().len() + token.len();
        Ok((before.into(), after[..len].into()))
    }

    /// R1-Distill's template cuts the thoughts from every answer, because it is written for earlier turns.
    fn with_thought(&self, message: &Value, body: &str) -> String {
        let text = content(message);
        let block = match (field(message, "reasoning_content"), text.rfind(END_THINK)) {
            _ if body.contains(END_THINK) || !self.template.mentions(END_THINK) => String::new(),
            (Some(thought), _) => {
                format!("{THINK}\n{}\n{END_THINK}\n\n", thought.to_string().trim_matches('\n'))
            }
            (None, Some(at)) => text[..at + END_THINK.len()].into(),
            (None, None) => String::new(),
        };
        block + body
    }

    /// Cuts `answer` after the token that ends it. It gets `end` if the template has forgotten that.
    fn ended(&self, mut answer: String, end: &str) -> String {
        let after = |token: &str| Some(answer.rfind(token)? + token.len());
        let stops =
            || self.stop_tokens.iter().filter_map(|token| after(&self.inner.id_to_token(*token)?)).max();
        match after(end.trim_start()).or_else(stops) {
            Some(len) => answer.truncate(len),
            None => answer += end,
        }
        answer
    }

    fn lost_parts(&self, chat: &Chat, sequences: &[Sequence]) -> BTreeSet<Lost> {
        let has = |text: &str| sequences.iter().any(|sequence| sequence.text.contains(text));
        // Some templates write a tool's result as a JSON string.
        let lacks = |text: &str| {
            let text = text.trim();
            !has(text) && !dumps(&text.into()).is_ok_and(|json| has(&json[1..json.len() - 1]))
        };
        let last = *chat.answers.last().expect("a chat has an answer");
        let mut lost = BTreeSet::from_iter((last + 1 < chat.messages.len()).then_some(Lost::AfterLastAnswer));
        for (number, message) in chat.messages[..=last].iter().enumerate() {
            let role = field(message, "role").unwrap_or_default().to_string();
            let text = content(message);
            let (inline, words) =
                text.rsplit_once(END_THINK).filter(|_| role == "assistant").unwrap_or(("", &text));
            let thought = field(message, "reasoning_content").map(|thought| thought.to_string());
            let thought = thought.as_deref().unwrap_or(inline.trim_start().trim_start_matches(THINK));
            // A template may drop the thoughts of a turn that is only part of a prompt, as it would in use.
            if chat.answers.contains(&number) && lacks(thought) {
                lost.insert(Lost::Thought);
            }
            if lacks(words) {
                lost.insert(if ["system", "developer"].contains(&&*role) {
                    Lost::System
                } else {
                    Lost::Message
                });
            }
        }
        for (name, part) in [("tools", Lost::Tools), ("documents", Lost::Documents)] {
            if chat.variable(name).is_some_and(Value::is_true) && !self.template.reads(chat, name) {
                lost.insert(part);
            }
        }
        lost
    }
}

const NOT_FOUND: &str = "it cannot be found in what the chat template renders";

/// A prompt, and the opened or empty thought that it ends in.
fn split_prefill(prompt: &str) -> (&str, &str) {
    let is_prefill = |at: &usize| ["", END_THINK].contains(&prompt[at + THINK.len()..].trim());
    prompt.split_at(prompt.rfind(THINK).filter(is_prefill).unwrap_or(prompt.len()))
}

/// What is left of `body` for the model to write, once its prompt has begun the thought.
fn after_prefill(body: String, prefill: &str) -> String {
    if let Some(rest) = body.strip_prefix(prefill) {
        return rest.into();
    }
    match (prefill.contains(END_THINK), body.split_once(END_THINK)) {
        (true, Some((_, words))) => words.trim_start_matches('\n').into(),
        (true, None) => body,
        (false, Some(_)) => body.trim_start().trim_start_matches(THINK).trim_start_matches('\n').into(),
        (false, None) => format!("\n{END_THINK}\n\n{body}"),
    }
}

/// Where the longest end of `prompt` that `text` has ends in `text`.
fn after_anchor(text: &str, prompt: &str) -> Option<usize> {
    let starts = Vec::from_iter(prompt.char_indices().rev().take(ANCHOR));
    starts.iter().rev().find_map(|(at, _)| Some(text.rfind(&prompt[*at..])? + prompt.len() - at))
}

fn common_bytes(own: &str, other: &str) -> usize {
    own.chars()
        .zip(other.chars())
        .take_while(|(own, other)| own == other)
        .map(|(own, _)| own.len_utf8())
        .sum()
}

fn call_names(message: &Value) -> Vec<String> {
    let name = |call: &Value| Some(field(&field(call, "function")?, "name")?.to_string());
    calls(message).iter().filter_map(name).collect()
}

/// A message whose calls have their arguments as JSON text, and which then has no content.
fn as_apis_send_it(message: &Value) -> Result<Value> {
    let as_text = |call: Value| {
        let function = field(&call, "function").unwrap_or_default();
        let arguments = dumps(&field(&function, "arguments").unwrap_or_default())?;
        Ok(with_field(&call, "function", with_field(&function, "arguments", arguments.into())))
    };
    let calls = calls(message).into_iter().map(as_text).collect::<Result<Vec<_>>>()?;
    if calls.is_empty() {
        return Ok(message.clone());
    }
    Ok(with_field(&with_field(message, "tool_calls", calls.into()), "content", Value::from(())))
}
