//! What a record means: a text, or a chat.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use minijinja::Value;
use minijinja::value::ValueKind;

/// The fields of a record that are read.
pub const FIELDS: [&str; 13] = [
    "messages",
    "conversations",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "history",
    "text",
    "system",
    "tools",
    "documents",
    "chat_template_kwargs",
];
pub const FORMS: &str = "`messages`, `conversations`, a `prompt` and a `completion`, an `instruction` and an `output`, or a `text`";
/// The bytes of text that are tokenised at a time. A tokenizer needs about 150 times as much memory.
pub const CHUNK_BYTES: usize = 256 << 10;
/// A chat is tokenised whole, and rendered again for each answer.
pub const MOST_CHAT_BYTES: usize = 1 << 20;
const MOST_MESSAGES: usize = 1000;
/// Many templates silently ignore other roles.
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
/// ShareGPT's names for roles.
const SPEAKERS: [(&str, &str); 4] =
    [("human", "user"), ("gpt", "assistant"), ("function_call", "assistant"), ("observation", "tool")];
/// The names under which templates and chat APIs keep an answer's thoughts.
const THOUGHTS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

/// A callback that gets each example of a file.
pub type Emit<'a, 'f> = &'a mut dyn FnMut(Place<'f>, Example) -> Result<()>;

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

pub fn emit<'f>(record: &Value, place: Place<'f>, emit: Emit<'_, 'f>) -> Result<()> {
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
    /// A chat that awaits its first answer.
    pub fn of_a_question() -> Self {
        let messages = vec![said("user", "Why?".into())];
        Self { messages, answers: Vec::new(), variables: Vec::new(), is_plain: false }
    }

    pub fn variable(&self, name: &str) -> Option<&Value> {
        let (_, value) = self.variables.iter().rfind(|(own, _)| own.as_str() == Some(name))?;
        Some(value).filter(|value| !value.is_none())
    }

    /// `None` for a record of another form.
    fn of(record: &Value) -> Result<Option<Self>> {
        let Some((mut messages, counted, is_plain)) = sides(record)? else { return Ok(None) };
        if let Some(system) = field(record, "system").filter(Value::is_true) {
            let system = message(&said("system", system)).context("`system`")?;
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
        let is_answer = |message: &Value| {
            field(message, "role") == Some("assistant".into()) && field(message, "weight") != Some(0.into())
        };
        let answers = Vec::from_iter((first..messages.len()).filter(|at| is_answer(&messages[*at])));
        ensure!(!answers.is_empty(), "its messages have no answer of the assistant's to train on");

        let others = field(record, "chat_template_kwargs").map(parsed);
        let mut variables = others.map_or(Vec::new(), |others| fields(&others));
        for name in ["tools", "documents"] {
            let list = field(record, name).filter(|list| list.as_str() != Some("")).map(parsed);
            let is_text = list.as_ref().is_some_and(|list| list.kind() == ValueKind::String);
            ensure!(!is_text, "`{name}` is neither a list nor JSON");
            variables.insert(0, (name.into(), list.into()));
        }
        Ok(Some(Self { messages, answers, variables, is_plain }))
    }
}

/// The messages that are only a prompt, those whose answers are trained on, and whether both were plain strings.
type Sides = (Vec<Value>, Vec<Value>, bool);

fn sides(record: &Value) -> Result<Option<Sides>> {
    let get = |name: &str| field(record, name);
    for name in ["messages", "conversations"] {
        if let Some(all) = get(name) {
            return Ok(Some((Vec::new(), messages_in(&all, name)?, false)));
        }
    }
    let is_string = |value: &Value| value.kind() == ValueKind::String;
    if let Some((prompt, completion)) = get("prompt").zip(get("completion")) {
        let side = |side: &Value, name: &str, role: &str| {
            if is_string(side) { Ok(vec![said(role, side.clone())]) } else { messages_in(side, name) }
        };
        let is_plain = is_string(&prompt) && is_string(&completion);
        let completion = side(&completion, "completion", "assistant")?;
        return Ok(Some((side(&prompt, "prompt", "user")?, completion, is_plain)));
    }

    // Alpaca's form. Its `text`, where it has one, is these fields in a template of its own.
    let Some((instruction, output)) = get("instruction").zip(get("output")) else { return Ok(None) };
    let parts = [Some(instruction), get("input")].into_iter().flatten().filter(Value::is_true);
    let question = Vec::from_iter(parts.map(|part| part.to_string())).join("\n\n");
    let mut turns = Vec::new();
    for pair in get("history").unwrap_or_default().try_iter().context("`history` is not a list")? {
        ensure!(pair.kind() == ValueKind::Seq && pair.len() == Some(2), "`history` is not a list of pairs");
        turns.extend(pair.try_iter()?);
    }
    turns.extend([question.into(), output]);
    let all =
        turns.into_iter().zip(["user", "assistant"].iter().cycle()).map(|(text, role)| said(role, text));
    Ok(Some((Vec::new(), messages_in(&all.collect(), "instruction")?, false)))
}

fn said(role: &str, content: Value) -> Value {
    Value::from_pairs([("role", Value::from(role)), ("content", content)])
}

/// The object or the list that `value` spells as JSON, or else `value`. Chat APIs send a call's arguments so, and
/// tables keep tools so, since their shapes differ.
fn parsed(value: Value) -> Value {
    let text = value.as_str().filter(|text| text.trim_start().starts_with(['{', '[']));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value)
}

fn messages_in(list: &Value, name: &str) -> Result<Vec<Value>> {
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
    let calls = parsed(value);
    with_field(&given, "tool_calls", if calls.kind() == ValueKind::Seq { calls } else { vec![calls].into() })
}

/// The message without null fields, with its content as one string, and with its thoughts and calls in one form.
fn message(given: &Value) -> Result<Value> {
    let role = field(given, "role").context("it has no `role`")?;
    ensure!(
        role.as_str().is_some_and(|role| ROLES.contains(&role)),
        "its `role` is {role:?}, but must be one of {ROLES:?}"
    );
    let calls = field(given, "tool_calls")
        .map(parsed)
        .or(field(given, "function_call").map(|call| vec![call].into()));
    let calls = calls.unwrap_or_default().try_iter().context("its `tool_calls` is not a list")?;
    let calls = calls.map(call).collect::<Result<Vec<_>>>()?;
    let text = match field(given, "content") {
        None if !calls.is_empty() => Some(String::new()),
        None => bail!("it has no `content`"),
        Some(parts) if parts.kind() == ValueKind::Seq => {
            parts.try_iter()?.map(|part| Some(field(&part, "text")?.as_str()?.to_owned())).collect()
        }
        Some(text) => text.as_str().map(str::to_owned),
    };
    let mut all = fields(given);
    all.retain(|(name, _)| !THOUGHTS.iter().chain(&["tool_calls"]).any(|own| name.as_str() == Some(own)));
    all.push(("content".into(), text.context("its `content` is not text")?.into()));
    if let Some(thought) = THOUGHTS.iter().find_map(|name| field(given, name).filter(Value::is_true)) {
        ensure!(thought.kind() == ValueKind::String, "its thoughts are not text");
        all.extend(THOUGHTS.map(|name| (name.into(), thought.clone())));
    }
    all.extend((!calls.is_empty()).then(|| ("tool_calls".into(), calls.into())));
    Ok(Value::from_pairs(all))
}

/// A call as `transformers` describes one: a `type`, and a `function` with a `name` and its `arguments`.
fn call(given: Value) -> Result<Value> {
    let inner = field(&given, "function");
    let function = inner.clone().unwrap_or(given.clone());
    ensure!(field(&function, "name").is_some(), "a call of a tool has no `name`");
    let arguments = match field(&function, "arguments").filter(|text| text.as_str() != Some("")) {
        Some(arguments) => parsed(arguments),
        None => Value::from_pairs(Vec::<(&str, Value)>::new()),
    };
    let outer = if inner.is_some() { given } else { Value::UNDEFINED };
    let outer = with_field(&outer, "type", field(&outer, "type").unwrap_or("function".into()));
    Ok(with_field(&outer, "function", with_field(&function, "arguments", arguments)))
}
