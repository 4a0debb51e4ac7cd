//! Finds the parts of a chat that its template drops.
//!
//! A copy of the chat is rendered in which each part has a tag of its own. A search for the part itself could find
//! the same words elsewhere.

use std::collections::BTreeSet;

use minijinja::Value;
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use super::chat::END_THINK;
use crate::record::{Chat, calls, content, field, with_field, with_thought};

/// What has happened to a part of a chat.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lost {
    System,
    Message,
    Thought,
    Call,
    Tools,
    Documents,
    AfterLastAnswer,
    EndWithinAnswer,
}

impl Lost {
    pub fn describe(self, chats: &str) -> String {
        let part = match self {
            Self::AfterLastAnswer => {
                return format!("messages after the last answer are left out of {chats}");
            }
            Self::EndWithinAnswer => {
                return format!(
                    "an answer spells out the token that ends a turn in {chats}: is it templated already?"
                );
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

/// The chat's variables that a template may ignore.
pub const VARIABLES: [(&str, Lost); 2] = [("tools", Lost::Tools), ("documents", Lost::Documents)];

#[derive(Default)]
pub struct Losses {
    pub kinds: BTreeSet<Lost>,
    /// The answers that lack one of their calls.
    pub spoiled: BTreeSet<usize>,
}

/// Each tag's part, and that part's message.
#[derive(Default)]
struct Tags(Vec<(Lost, usize)>);

fn tag(number: usize) -> String {
    format!("zq{number}qz")
}

impl Tags {
    fn add(&mut self, text: &str, part: Lost, message: usize) -> String {
        if text.trim().is_empty() {
            return text.into();
        }
        self.0.push((part, message));
        text.to_owned() + &tag(self.0.len() - 1)
    }

    fn add_all(&mut self, message: &Value, number: usize) -> Value {
        let role = field(message, "role").unwrap_or_default().to_string();
        let part = if ["system", "developer"].contains(&&*role) { Lost::System } else { Lost::Message };
        let text = content(message);
        let tagged = match text.rsplit_once(END_THINK).filter(|_| role == "assistant") {
            Some((thought, words)) if thought.trim() != "<think>" => {
                self.add(thought, Lost::Thought, number) + END_THINK + &self.add(words, part, number)
            }
            _ => self.add(&text, part, number),
        };
        // A content that is null stays so.
        let tagged =
            if text.is_empty() { message.get_attr("content").unwrap_or_default() } else { tagged.into() };
        let mut message = message.clone();
        if let Some(thought) = field(&message, "reasoning_content") {
            message = with_thought(&message, &self.add(&thought.to_string(), Lost::Thought, number));
        }
        let calls = Vec::from_iter(calls(&message).iter().map(|call| {
            let function = field(call, "function").unwrap_or_default();
            let name =
                self.add(&field(&function, "name").unwrap_or_default().to_string(), Lost::Call, number);
            with_field(call, "function", with_field(&function, "name", name.into()))
        }));
        if !calls.is_empty() {
            message = with_field(&message, "tool_calls", calls.into());
        }
        with_field(&message, "content", tagged)
    }
}

impl Tokenizer {
    pub(super) fn losses(&self, chat: &Chat) -> anyhow::Result<Losses> {
        let last = *chat.answers.last().expect("a chat has an answer");
        let messages = &chat.messages[..=last];
        let mut tags = Tags::default();
        let tagged =
            Vec::from_iter(messages.iter().zip(0..).map(|(message, number)| tags.add_all(message, number)));
        let mut missing = BTreeSet::from_iter(0..tags.0.len());
        let mut losses = Losses::default();
        for &number in &chat.answers {
            let (prompt, answer) = self.turn(chat, &tagged[..=number])?;
            missing.retain(|at| {
                let (part, message) = tags.0[*at];
                let is_there =
                    message <= number && (answer.contains(&tag(*at)) || prompt.contains(&tag(*at)));
                losses
                    .spoiled
                    .extend((!is_there && (part, message) == (Lost::Call, number)).then_some(number));
                !is_there
            });
        }
        // A template may drop the thoughts of a turn that is only part of a prompt, as it would in use.
        let missing = missing.into_iter().map(|at| tags.0[at]);
        let missing =
            missing.filter(|(part, message)| *part != Lost::Thought || chat.answers.contains(message));
        losses.kinds.extend(missing.map(|(part, _)| part));
        losses.kinds.extend((!losses.spoiled.is_empty()).then_some(Lost::Call));
        losses.kinds.extend((last + 1 < chat.messages.len()).then_some(Lost::AfterLastAnswer));
        for (name, part) in
            VARIABLES.into_iter().filter(|(name, _)| chat.variable(name).is_some_and(Value::is_true))
        {
            let mut without = chat.clone();
            without.variables.push((name.into(), Value::from(())));
            let [with, without] = [chat, &without].map(|chat| self.turn(chat, messages).ok());
            losses.kinds.extend((with == without).then_some(part));
        }
        Ok(losses)
    }
}
