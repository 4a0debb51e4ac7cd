//! Renders a model's chat template as `transformers` does.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::example::Chat;
use crate::pretrained::{Pretrained, TEMPLATE, TEMPLATES, read_text};

/// The names of the templates that `transformers` chooses by itself.
const DEFAULT: &str = "default";
const WITH_TOOLS: &str = "tool_use";

#[derive(Clone)]
pub struct Template {
    /// The templates, by name.
    pub sources: BTreeMap<&'static str, String>,
    /// The special tokens, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    environment: Environment<'static>,
}

impl Template {
    /// `file` replaces the model's own template. A mistake in it shows when a chat is rendered.
    pub fn new(base: &Pretrained, file: Option<&Path>) -> Result<Self> {
        let config = base.optional_json("tokenizer_config.json")?;
        let mut special_tokens = BTreeMap::new();
        for json in [&base.optional_json("special_tokens_map.json")?, &config] {
            for (name, token) in
                json.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"))
            {
                let text = token.as_str().or(token["content"].as_str());
                special_tokens.extend(text.map(|text| (name.clone(), text.to_owned())));
            }
        }
        let mut sources = BTreeMap::new();
        for (name, own) in
            [(DEFAULT, TEMPLATE.into()), (WITH_TOOLS, format!("{TEMPLATES}/{WITH_TOOLS}.jinja"))]
        {
            let own = base.folder.join(own);
            let source = match (file, &config["chat_template"]) {
                (Some(file), _) => Some(read_text(file)?),
                _ if own.is_file() => Some(read_text(&own)?),
                (_, serde_json::Value::Array(list)) => list
                    .iter()
                    .find(|entry| entry["name"] == name)
                    .and_then(|entry| entry["template"].as_str())
                    .map(Into::into),
                (_, only) => only.as_str().filter(|_| name == DEFAULT).map(Into::into),
            };
            sources.extend(source.map(|source| (name, source)));
        }
        let environment = environment(sources.clone(), &special_tokens)?;
        Ok(Self { sources, special_tokens, environment })
    }

    fn name_for(&self, chat: &Chat) -> &'static str {
        let has_tools =
            chat.variables.iter().any(|(name, value)| name.as_str() == Some("tools") && !value.is_none());
        if has_tools && self.sources.contains_key(WITH_TOOLS) { WITH_TOOLS } else { DEFAULT }
    }

    /// Whether the template can write a generation prompt, which opens an answer.
    pub fn has_generation_prompt(&self, chat: &Chat) -> bool {
        self.sources.get(self.name_for(chat)).is_some_and(|source| source.contains("add_generation_prompt"))
    }

    /// Renders `messages`, with the variables of `chat`.
    pub fn render(&self, chat: &Chat, messages: &[Value], adds_generation_prompt: bool) -> Result<String> {
        let name = self.name_for(chat);
        self.sources.get(name).context("the model has no chat template: give one with --chat-template")?;
        let own = [
            ("messages".into(), messages.into()),
            ("add_generation_prompt".into(), adds_generation_prompt.into()),
        ];
        let variables = Value::from_pairs(chat.variables.iter().cloned().chain(own));
        let rendered = self.environment.get_template(name).and_then(|template| template.render(variables));
        rendered.map_err(|error| anyhow!("the chat template cannot be rendered: {error}"))
    }
}

fn environment(
    sources: BTreeMap<&'static str, String>,
    tokens: &BTreeMap<String, String>,
) -> Result<Environment<'static>> {
    // These tags of `transformers` only mark the answers, which are found here without them.
    let marker = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")?;
    let mut environment = Environment::new();
    environment.set_loader(move |name| {
        let source = sources.get(name).map(|source| source.replace("\r\n", "\n"));
        Ok(source.map(|source| marker.replace_all(&source, "${1}${2}with${3}").into_owned()))
    });
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |reason: String| Err::<(), _>(failure(reason)));
    let now = jiff::ZonedDateTime::now();
    environment.add_function("strftime_now", move |format: &str| {
        jiff::fmt::strtime::format(format, &now).map_err(failure)
    });
    for (name, token) in tokens {
        environment.add_global(name.clone(), token.clone());
    }
    Ok(environment)
}

fn failure(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

/// Python's `json.dumps`, which `transformers` puts in the place of Jinja's filter. It escapes nothing for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let style = JsonStyle {
        separators: match separators.as_deref() {
            Some([item, key]) => [item.clone(), key.clone()],
            _ => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
        },
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        indent,
    };
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("`ensure_ascii` is not implemented"));
    }
    options.assert_all_used()?;
    style.write(value, 0)
}

struct JsonStyle {
    indent: Option<usize>,
    /// The separators after an item, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, close, items): (_, _, Result<Vec<_>, Error>) = match value.kind() {
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let own = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(self.write(&key.to_string().into(), depth)? + &self.separators[1] + &own)
                };
                ('{', '}', keys.iter().map(entry).collect())
            }
            ValueKind::Seq | ValueKind::Iterable => {
                ('[', ']', value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect())
            }
            _ => return serde_json::to_string(value).map_err(failure),
        };
        let items = items?;
        let line = |depth: usize| match self.indent.filter(|_| !items.is_empty()) {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        };
        let inner = items.join(&(self.separators[0].clone() + &line(depth + 1)));
        Ok(format!("{open}{}{inner}{}{close}", line(depth + 1), line(depth)))
    }
}
