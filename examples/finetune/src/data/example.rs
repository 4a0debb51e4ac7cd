//! What a record means: a text, or a chat.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

/// The fields of a record that are read.
pub const FIELDS: [&str; 7] =
    ["messages", "prompt", "completion", "text", "tools", "documents", "chat_template_kwargs"];
pub const FORMS: &str = "`messages`, a `prompt` and a `completion`, or a `text`";
/// The bytes of text that are tokenised at a time. A tokenizer needs about 150 times as much memory.
pub const CHUNK_BYTES: usize = 256 << 10;
/// A chat is tokenised whole, and rendered again for each answer.
pub const MOST_CHAT_BYTES: usize = 1 << 20;
const MOST_MESSAGES: usize = 1000;
/// Many templates silently ignore other roles.
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];

/// A callback that gets each example of a file.
pub type Emit<'a, 'f> = &'a mut dyn FnMut(Place<'f>, Example) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Place<'a> {
    file: &'a Path,
    unit: &'static str,
    pub number: usize,
}

impl<'a> Place<'a> {
    pub fn line(file: &'a Path, number: usize) -> Self {
        Self { file, unit: "line", number }
    }

    pub fn row(file: &'a Path, number: usize) -> Self {
        Self { file, unit: "row", number }
    }
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.unit, self.number, self.file.display())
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

pub fn emit_record<'f>(record: &Value, place: Place<'f>, emit: Emit<'_, 'f>) -> Result<()> {
    ensure!(record.kind() == ValueKind::Map, "{place} is not a JSON object");
    if let Some(chat) = Chat::of(record).with_context(|| place.to_string())? {
        let example = Example::Chat(chat);
        ensure!(
            example.bytes() <= MOST_CHAT_BYTES,
            "{place}: a chat may have at most {} MiB",
            MOST_CHAT_BYTES >> 20
        );
        return emit(place, example);
    }
    let Some(text) = field(record, "text") else {
        let names = Vec::from_iter(fields(record).into_iter().take(10).map(|(name, _)| name.to_string()));
        bail!("{place} has the fields {names:?}, but a record needs {FORMS}");
    };
    let mut rest = text.as_str().with_context(|| format!("{place}: `text` is not a string"))?;
    let mut opens = true;
    while !(rest.is_empty() || opens && rest.trim_start().is_empty()) {
        let chunk;
        (chunk, rest) = rest.split_at(chunk_len(rest.as_bytes()));
        emit(place, Example::Text { text: chunk.into(), opens, ends: rest.is_empty() })?;
        opens = false;
    }
    Ok(())
}

impl Chat {
    /// `None` for a record of another form.
    fn of(record: &Value) -> Result<Option<Self>> {
        let is_string = |value: &Value| value.kind() == ValueKind::String;
        let pair = field(record, "prompt").zip(field(record, "completion"));
        let (mut messages, counted, is_plain) = match (field(record, "messages"), pair) {
            (Some(all), _) => (Vec::new(), messages_in(&all, "messages")?, false),
            (None, Some((prompt, completion))) => {
                let side = |side: &Value, name: &str, role: &str| {
                    if is_string(side) {
                        Ok(vec![Value::from_pairs([("role", Value::from(role)), ("content", side.clone())])])
                    } else {
                        messages_in(side, name)
                    }
                };
                let is_plain = is_string(&prompt) && is_string(&completion);
                (side(&prompt, "prompt", "user")?, side(&completion, "completion", "assistant")?, is_plain)
            }
            (None, None) => return Ok(None),
        };
        let first = messages.len();
        messages.extend(counted);
        ensure!(messages.len() <= MOST_MESSAGES, "a chat may have at most {MOST_MESSAGES} messages");
        let is_answer = |message: &Value| {
            field(message, "role") == Some("assistant".into()) && field(message, "weight") != Some(0.into())
        };
        let answers = Vec::from_iter((first..messages.len()).filter(|at| is_answer(&messages[*at])));
        ensure!(!answers.is_empty(), "its messages have no answer of the assistant's to train on");

        let mut variables =
            field(record, "chat_template_kwargs").map_or(Vec::new(), |others| fields(&others));
        for name in ["tools", "documents"] {
            let list = match field(record, name) {
                // A table cannot hold tools of differing shapes, so datasets keep them as JSON text.
                Some(text) if name == "tools" && is_string(&text) => {
                    serde_json::from_str(&text.to_string()).context("`tools` is neither a list nor JSON")?
                }
                list => list.into(),
            };
            variables.insert(0, (name.into(), list));
        }
        Ok(Some(Self { messages, answers, variables, is_plain }))
    }
}

fn messages_in(list: &Value, name: &str) -> Result<Vec<Value>> {
    ensure!(list.kind() == ValueKind::Seq, "`{name}` is not a list of messages");
    let checked = |(given, number): (Value, usize)| {
        message(&given).with_context(|| format!("message {number} of `{name}`"))
    };
    list.try_iter()?.zip(1..).map(checked).collect()
}

/// The message without null fields, and with its content as one string.
fn message(given: &Value) -> Result<Value> {
    let role = field(given, "role").context("it has no `role`")?;
    ensure!(
        role.as_str().is_some_and(|role| ROLES.contains(&role)),
        "its `role` is {role:?}, but must be one of {ROLES:?}"
    );
    let mut all = fields(given);
    all.retain(|(name, value)| name.as_str() != Some("tool_calls") || value.is_true());
    let calls_tools = field(given, "tool_calls").is_some_and(|calls| calls.is_true());
    let text = match field(given, "content") {
        None if calls_tools => Some(String::new()),
        None => bail!("it has no `content`"),
        Some(parts) if parts.kind() == ValueKind::Seq => {
            parts.try_iter()?.map(|part| Some(field(&part, "text")?.as_str()?.to_owned())).collect()
        }
        Some(text) => text.as_str().map(str::to_owned),
    };
    let text = text.context("its `content` is not text")?;
    all.push(("content".into(), text.into()));
    Ok(Value::from_pairs(all))
}
