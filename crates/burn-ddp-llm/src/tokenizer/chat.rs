//! Renders each answer of a chat after the prompt that the model would be given for it.
//!
//! Many templates render a turn differently once others follow it. Qwen3's drops earlier thoughts, and Mistral's moves
//! the system prompt. So answers share a sequence only while each one's prompt starts with all that came before.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use minijinja::Value;

use super::Tokenizer;
use super::lost::{Losses, Lost};
use super::python::dumps;
use crate::record::{Chat, calls, content, field, with_field, with_thought};

/// A character that Unicode reserves for a program's own use.
pub(super) const STAND_IN: &str = "\u{fdd0}";
const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
/// Of all the sequences of one chat.
pub(super) const MOST_BYTES: usize = 16 << 20;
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

pub struct Rendered {
    pub sequences: Vec<Sequence>,
    pub lost: BTreeSet<Lost>,
}

impl Tokenizer {
    pub(super) fn render(&self, chat: &Chat) -> Result<Rendered> {
        let mut chat = chat.clone();
        if self.template.mentions("reasoning_content") && self.template.mentions(END_THINK) {
            chat.messages = chat.messages.iter().map(with_thought_apart).collect();
        }
        let first = self.render_as_it_is(&chat);
        let has_calls = chat.messages.iter().any(|message| !calls(message).is_empty());
        let keeps_calls = |rendered: &Rendered| !rendered.lost.contains(&Lost::Call);
        if !has_calls || first.as_ref().is_ok_and(keeps_calls) {
            return first;
        }
        // DeepSeek's templates want a call as chat APIs send it. That form has no room for words beside it.
        let messages = chat.messages.iter().map(as_apis_send_it).collect::<Result<Vec<_>>>()?;
        let had_words =
            chat.messages.iter().any(|message| !calls(message).is_empty() && !content(message).is_empty());
        let Some(mut second) = self.render_as_it_is(&Chat { messages, ..chat }).ok().filter(keeps_calls)
        else {
            return first;
        };
        second.lost.extend(had_words.then_some(Lost::Message));
        Ok(second)
    }

    fn render_as_it_is(&self, chat: &Chat) -> Result<Rendered> {
        let mut sequences: Vec<Sequence> = Vec::new();
        let Losses { kinds: mut lost, spoiled } = self.losses(chat)?;
        for &number in chat.answers.iter().filter(|number| !spoiled.contains(number)) {
            let (prompt, answer) = self.turn(chat, &chat.messages[..=number])?;
            let end = self.markers.iter().find(|(_, marker)| answer.ends_with(marker));
            lost.extend(
                end.filter(|(_, end)| answer.matches(end).count() > 1).map(|_| Lost::EndWithinAnswer),
            );
            let continued = sequences.pop_if(|last| prompt.starts_with(&last.text));
            let mut answers = continued.unwrap_or_default().answers;
            answers.push(prompt.len()..prompt.len() + answer.len());
            sequences.push(Sequence { text: prompt + &answer, answers });
            ensure!(
                sequences.iter().map(|sequence| sequence.text.len()).sum::<usize>() <= MOST_BYTES,
                too_long()
            );
        }
        Ok(Rendered { sequences, lost })
    }

    /// The prompt for the last of `messages`, and all that the model would write after it.
    pub(super) fn turn(&self, chat: &Chat, messages: &[Value]) -> Result<(String, String)> {
        self.split_at_answer(chat, messages)
            .with_context(|| format!("the answer in message {}", messages.len()))
    }

    fn split_at_answer(&self, chat: &Chat, messages: &[Value]) -> Result<(String, String)> {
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
        let answer = after_prefill(self.with_thought_restored(message, body), prefill);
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
    fn with_thought_restored(&self, message: &Value, body: &str) -> String {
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

pub(super) fn too_long() -> String {
    format!("each answer needs a prompt of its own, and those may have {} MiB together", MOST_BYTES >> 20)
}

/// An answer that starts with a thought between tags, with that thought in its own field.
fn with_thought_apart(message: &Value) -> Value {
    let text = content(message);
    let is_inline =
        field(message, "role") == Some("assistant".into()) && field(message, "reasoning_content").is_none();
    match text.trim_start().strip_prefix(THINK).and_then(|rest| rest.split_once(END_THINK)) {
        Some((thought, words)) if is_inline => with_field(
            &with_thought(message, thought.trim_matches('\n')),
            "content",
            words.trim_start_matches('\n').into(),
        ),
        _ => message.clone(),
    }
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
