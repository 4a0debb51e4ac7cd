//! Renders a model's chat template as `transformers` does.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value};
use regex::Regex;

use super::python::{failure, float, to_json, too_large};
use crate::files::{TEMPLATE, TEMPLATES, TOKENIZER_CONFIG, optional_json, read_text};
use crate::record::{Chat, MOST_CHAT_BYTES};

/// The work that one rendering may take. A unit is an instruction, or 64 bytes of memory.
const FUEL: u64 = 4_000_000;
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
    pub fn new(folder: &Path, file: Option<&Path>) -> Result<Self> {
        let config = optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let mut special_tokens = BTreeMap::new();
        for json in [&optional_json(&folder.join("special_tokens_map.json"))?, &config] {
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
            let own = folder.join(own);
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
        let has_tools = chat.variable("tools").is_some();
        if has_tools && self.sources.contains_key(WITH_TOOLS) { WITH_TOOLS } else { DEFAULT }
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.sources.values().any(|source| source.contains(text))
    }

    /// Renders `messages`, with the variables of `chat`.
    pub fn render(&self, chat: &Chat, messages: &[Value], adds_generation_prompt: bool) -> Result<String> {
        let name = self.name_for(chat);
        self.sources
            .get(name)
            .context("the model has no chat template: give one (--chat-template, `with_chat_template`)")?;
        let own = [
            ("messages".into(), messages.into()),
            ("add_generation_prompt".into(), adds_generation_prompt.into()),
        ];
        let variables = Value::from_pairs(chat.variables.iter().cloned().chain(own));
        let rendered = self.environment.get_template(name).and_then(|template| template.render(variables));
        let text = match rendered {
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                bail!("the chat template takes too much time or memory: {error}")
            }
            rendered => rendered.map_err(|error| anyhow!("the chat template cannot be rendered: {error}"))?,
        };
        ensure!(text.len() <= MOST_CHAT_BYTES, too_large());
        Ok(text)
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
    environment.set_fuel(Some(FUEL));
    environment.add_filter("tojson", to_json);
    let as_in_python = |value: &Value| float(value).map_or_else(|| value.clone(), Value::from);
    environment.set_formatter(move |out, state, value| {
        minijinja::escape_formatter(out, state, &as_in_python(value))
    });
    environment.add_filter("string", move |state: &State, value: &Value| {
        minijinja::filters::string(state, &as_in_python(value))
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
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
