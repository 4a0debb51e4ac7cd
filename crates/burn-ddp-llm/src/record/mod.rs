//! What a record means: a text, or a chat.

mod forms;
mod message;

use std::fmt;
use std::path::Path;

use anyhow::Result;
use minijinja::Value;

pub use self::forms::{FIELDS, FORMS, Record};
pub use self::message::with_thought;

/// The bytes of text that are tokenised at a time. A tokenizer needs about 150 times as much memory.
pub const CHUNK_BYTES: usize = 256 << 10;
/// A chat is tokenised whole, and rendered again for each answer.
pub const MOST_CHAT_BYTES: usize = 1 << 20;
const MOST_MESSAGES: usize = 1000;

/// A callback that gets each item of a file.
pub type Emit<'a, 'f> = &'a mut dyn FnMut(Place<'f>, Item) -> Result<()>;

pub enum Item {
    Record(Value),
    /// A chunk of a text file.
    Chunk(Example),
}

#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// `None` for a record that the program has made.
    file: Option<&'a Path>,
    unit: &'static str,
    pub number: usize,
}

impl<'a> Place<'a> {
    pub fn line(file: &'a Path, number: usize) -> Self {
        Self { file: Some(file), unit: "line", number }
    }

    pub fn row(file: &'a Path, number: usize) -> Self {
        Self { file: Some(file), unit: "row", number }
    }

    pub fn record(number: usize) -> Self {
        Self { file: None, unit: "record", number }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.unit, self.number)?;
        self.file.iter().try_for_each(|file| write!(f, " of {}", file.display()))
    }
}

pub enum Example {
    /// A chunk of a document.
    Text {
        text: String,
        opens: bool,
        ends: bool,
    },
    Chat(Chat),
}

#[derive(Clone)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// The indices of the messages that are trained on.
    pub answers: Vec<usize>,
    /// What else the template gets, such as `tools`.
    pub variables: Vec<(Value, Value)>,
    /// Whether it was given as a string of prompt and a string of completion.
    pub is_plain: bool,
}

impl Example {
    /// The example's approximate size in bytes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::Chat(chat) => chat.messages.iter().map(|message| content(message).len()).sum(),
        }
    }
}

/// A field that is null counts as absent.
pub fn field(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

/// The text of one of a [`Chat`]'s messages.
pub fn content(message: &Value) -> std::sync::Arc<str> {
    field(message, "content").and_then(|content| content.to_str()).unwrap_or_default()
}

/// The calls of tools in one of a [`Chat`]'s messages.
pub fn calls(message: &Value) -> Vec<Value> {
    field(message, "tool_calls").and_then(|calls| calls.try_iter().ok()).into_iter().flatten().collect()
}

pub fn with_field(object: &Value, name: &str, value: Value) -> Value {
    Value::from_pairs(fields(object).into_iter().chain([(name.into(), value)]))
}

/// An object's fields, without those that are null.
pub fn fields(object: &Value) -> Vec<(Value, Value)> {
    let pairs = object.as_object().and_then(|object| object.try_iter_pairs());
    pairs.into_iter().flatten().filter(|(_, value)| !value.is_none()).collect()
}

/// Where the first chunk of `text` ends: after a line, or else before a space, or else before a character.
pub fn chunk_len(text: &[u8]) -> usize {
    if text.len() <= CHUNK_BYTES {
        return text.len();
    }
    let last = |is_cut: &dyn Fn(usize) -> bool| (1..=CHUNK_BYTES).rfind(|at| is_cut(*at));
    let starts_character = |at: usize| text[at] & 0xc0 != 0x80 && text[at] != b'\n';
    let cut = last(&|at| text[at - 1] == b'\n').or_else(|| last(&|at| text[at] == b' '));
    cut.or_else(|| last(&starts_character)).unwrap_or(CHUNK_BYTES)
}

impl Chat {
    /// A chat that awaits its first answer.
    pub fn of_a_question() -> Self {
        let messages = vec![message::said("user", "Why?".into())];
        Self { messages, answers: Vec::new(), variables: Vec::new(), is_plain: false }
    }

    pub fn variable(&self, name: &str) -> Option<&Value> {
        let (_, value) = self.variables.iter().rfind(|(own, _)| own.as_str() == Some(name))?;
        Some(value).filter(|value| !value.is_none())
    }
}
