//! Turns texts and chats into the tokens that `transformers` gives them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokenizers::{Encoding, Tokenizer};

use super::chat::{self, Answer};
use super::example::{Chat, content};
use super::template::Template;
use crate::pretrained::{Pretrained, TOKENIZER, read_text};

#[derive(Clone)]
pub struct Encoder {
    tokenizer: Arc<Tokenizer>,
    pub tokenizer_digest: String,
    template: Template,
    vocabulary: usize,
    /// The token that ends a document.
    end_token: Option<u32>,
    /// The tokens at which the model stops writing.
    stop_tokens: Vec<u32>,
}

impl Encoder {
    pub fn new(base: &Pretrained, template: Option<&Path>) -> Result<Self> {
        let json = as_transformers_reads_it(base, read_text(&base.folder.join(TOKENIZER))?)?;
        Self::of(base, &json, template)
    }

    /// An encoder with the tokenizer exactly as its file has it.
    pub fn as_stored(base: &Pretrained) -> Result<Self> {
        Self::of(base, &read_text(&base.folder.join(TOKENIZER))?, None)
    }

    fn of(base: &Pretrained, json: &str, template: Option<&Path>) -> Result<Self> {
        let file = base.folder.join(TOKENIZER);
        let mut tokenizer: Tokenizer =
            json.parse().map_err(|error| anyhow!("{} is not a tokenizer: {error}", file.display()))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let template = Template::new(base, template)?;
        let mut stop_tokens = base.config.end_tokens().to_vec();
        stop_tokens
            .extend(template.special_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)));
        let stops = &base.optional_json("generation_config.json")?["eos_token_id"];
        let stops = stops.as_array().map_or(std::slice::from_ref(stops), Vec::as_slice);
        stop_tokens.extend(stops.iter().filter_map(|token| u32::try_from(token.as_u64()?).ok()));
        Ok(Self {
            tokenizer: Arc::new(tokenizer),
            tokenizer_digest: format!("{:.8x}", Sha256::digest(json)),
            template,
            vocabulary: base.config.vocab_size,
            end_token: base.config.end_tokens().first().copied(),
            stop_tokens,
        })
    }

    /// A digest of everything that affects the tokens.
    pub fn digest(&self) -> String {
        let Template { sources, special_tokens, .. } = &self.template;
        let all = json!([
            self.tokenizer_digest,
            sources,
            special_tokens,
            self.vocabulary,
            self.end_token,
            self.stop_tokens
        ]);
        format!("{:.16x}", Sha256::digest(all.to_string()))
    }

    pub fn is_stop(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(|error| anyhow!(error))
    }

    fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Encoding> {
        let encoding = self.tokenizer.encode(text, adds_special_tokens).map_err(|error| anyhow!(error))?;
        match encoding.get_ids().iter().find(|token| **token as usize >= self.vocabulary) {
            Some(token) => {
                bail!("{TOKENIZER} gives token {token}, but the model has only {}", self.vocabulary)
            }
            None => Ok(encoding),
        }
    }

    /// A chunk of a document, which has the tokenizer's opening and ends in the end token. A text that spells out
    /// either does not get a second.
    pub fn text(&self, text: &str, opens: bool, ends: bool) -> Result<Vec<u32>> {
        let end = self.end_token.and_then(|token| self.tokenizer.id_to_token(token));
        let is_ended = end.is_some_and(|end| text.trim_end().ends_with(&end));
        let encoding = self.encode(if is_ended && ends { text.trim_end() } else { text }, opens)?;
        let all = encoding.get_ids();
        let added = encoding.get_special_tokens_mask();
        let start = added.iter().position(|is_added| *is_added == 0).unwrap_or(all.len());
        let end = added.iter().rposition(|is_added| *is_added == 0).map_or(start, |last| last + 1);
        let opening = &all[..start];
        let own = &all[start..end];
        let mut tokens = [if own.starts_with(opening) { &[] } else { opening }, own].concat();
        if ends && tokens.last().copied() != self.end_token {
            tokens.extend(self.end_token);
        }
        Ok(tokens)
    }

    /// A chat's tokens, and which of them are answers.
    pub fn chat(&self, chat: &Chat) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        if chat.is_plain && self.template.sources.is_empty() {
            return self.completion(&content(&chat.messages[0]), &content(&chat.messages[1]));
        }
        let (text, answers) = chat::render(&self.template, chat)?;
        let encoding = self.encode(&text, false)?;
        let tokens_of = |(answer, number): (&Answer, &usize)| {
            self.tokens_of(answer, &text, &encoding).with_context(|| {
                format!(
                    "the chat template ends the assistant's turn in message {} with no special token, \
                     so a model could not learn to stop",
                    number + 1
                )
            })
        };
        let answers = answers.iter().zip(&chat.answers).map(tokens_of).collect::<Result<_>>()?;
        Ok((encoding.get_ids().to_vec(), answers))
    }

    /// The tokens of an answer's words, and the token that ends its turn. Only whitespace may lie between.
    fn tokens_of(&self, answer: &Answer, text: &str, encoding: &Encoding) -> Option<Range<usize>> {
        let tokens = encoding.get_ids();
        let offsets = encoding.get_offsets();
        let reaching_past = |byte: usize| offsets.partition_point(|(_, end)| *end <= byte);
        let first = reaching_past(answer.start);
        let last = match answer.end {
            None => (first..tokens.len()).find(|at| self.is_stop(tokens[*at]))?,
            Some(end) => {
                let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
                let ends_turn = |at: &usize| self.is_stop(tokens[*at]) || added.contains_key(&tokens[*at]);
                let is_blank =
                    |at: usize| text.get(end..offsets[at].1).is_some_and(|text| text.trim().is_empty());
                (reaching_past(end)..tokens.len()).find(|at| !is_blank(*at)).filter(ends_turn)?
            }
        };
        Some(first..last + 1)
    }

    /// For a model without a template, a prompt and its completion are one document. A token that spans both counts.
    fn completion(&self, prompt: &str, completion: &str) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let tokens = self.text(&[prompt, completion].concat(), true, true)?;
        let alone = self.text(prompt, true, false)?;
        let answer =
            alone.iter().zip(&tokens).take_while(|(alone, joined)| alone == joined).count()..tokens.len();
        Ok((tokens, vec![answer]))
    }
}

/// For Llama's SentencePiece tokenizers, `transformers` decides by itself where a space is added before a text. Older
/// files would add one after each special token too.
fn as_transformers_reads_it(base: &Pretrained, text: String) -> Result<String> {
    let config = base.optional_json("tokenizer_config.json")?;
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if base.json["model_type"] != "llama" || !class.starts_with("LlamaTokenizer") {
        return Ok(text);
    }
    let mut json: Value = serde_json::from_str(&text).unwrap_or_default();
    if json["model"]["byte_fallback"] != true {
        return Ok(text);
    }
    let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
        (Some(false), _) => "never",
        (_, Some(true)) => "always",
        _ => "first",
    };
    json["normalizer"] = Value::Null;
    json["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    Ok(json.to_string())
}
