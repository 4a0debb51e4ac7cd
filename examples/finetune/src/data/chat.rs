//! Finds the assistant's words in a rendered chat.
//!
//! Few templates mark them, and many render a turn differently once others follow it. So the chat is rendered again
//! with one answer replaced, and the answer is where the two differ.

use anyhow::{Context, Result, ensure};
use minijinja::Value;

use super::example::{Chat, MOST_CHAT_BYTES, field};
use super::template::Template;

/// A character that Unicode reserves for a program's own use.
const STAND_IN: char = '\u{fdd0}';

/// Where an answer lies in the text, in bytes.
pub struct Answer {
    pub start: usize,
    /// Where its words end. `None` for a tool call.
    pub end: Option<usize>,
}

pub fn render(template: &Template, chat: &Chat) -> Result<(String, Vec<Answer>)> {
    let text = template.render(chat, &chat.messages, false)?;
    ensure!(text.len() <= MOST_CHAT_BYTES, "a chat may have at most {} MiB", MOST_CHAT_BYTES >> 20);
    let find = |number: &usize| {
        locate(template, chat, &text, *number).with_context(|| {
            format!(
                "the assistant's turn in message {} cannot be found in what the chat template renders",
                number + 1
            )
        })
    };
    let answers = chat.answers.iter().map(find).collect::<Result<_>>()?;
    Ok((text, answers))
}

fn locate(template: &Template, chat: &Chat, text: &str, number: usize) -> Option<Answer> {
    // A model writes all that follows its prompt. That can be more than the message, such as the tags around thoughts.
    let prompt =
        template.render(chat, &chat.messages[..number], true).ok().filter(|prompt| text.starts_with(prompt));
    let after_prompt = prompt.map(|prompt| prompt.len());
    if field(&chat.messages[number], "tool_calls").is_some() {
        return Some(Answer { start: after_prompt?, end: None });
    }
    let mut messages = chat.messages.clone();
    messages[number] = Value::from_pairs([("role", "assistant".into()), ("content", Value::from(STAND_IN))]);
    let other = template.render(chat, &messages, false).ok().filter(|other| other.contains(STAND_IN))?;
    let start = common_bytes(text.chars(), other.chars());
    let end = text.len() - common_bytes(text[start..].chars().rev(), other[start..].chars().rev());
    let after_prompt = after_prompt.filter(|_| template.has_generation_prompt(chat));
    Some(Answer { start: after_prompt.map_or(start, |after| after.min(start)), end: Some(end) })
}

fn common_bytes(own: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    own.zip(other).take_while(|(own, other)| own == other).map(|(own, _)| own.len_utf8()).sum()
}
