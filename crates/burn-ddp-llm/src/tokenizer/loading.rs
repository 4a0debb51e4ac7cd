//! Builds a tokenizer from a model's files, as `AutoTokenizer` does.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokenizers::AddedToken;

use super::Tokenizer;
use super::template::Template;
use crate::error::typed;
use crate::files::{GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, optional_json, read_text};
use crate::{LlamaConfig, LlmError, Pretrained};

impl Tokenizer {
    pub(crate) fn new(folder: &Path, model: &LlamaConfig, template: Option<&Path>) -> Result<Self> {
        let config = optional_json(&folder.join(TOKENIZER_CONFIG))?;
        let json = with_llamas_spaces(model, &config, read_text(&folder.join(TOKENIZER))?);
        let mut tokenizer = Self::parse(folder, model, &json, template)?;
        let inner = Arc::get_mut(&mut tokenizer.inner).expect("it is new");
        let known = inner.get_added_vocabulary().get_vocab().clone();
        let mut added = listed_tokens(&config, &optional_json(&folder.join("added_tokens.json"))?);
        added.extend(tokenizer.template.special_tokens.values().map(|token| AddedToken::from(token, true)));
        added.retain(|token| !known.contains_key(&token.content));
        inner.add_tokens(added).map_err(|error| anyhow!(error))?;

        let named =
            tokenizer.template.special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token));
        tokenizer.stop_tokens.extend(named);
        tokenizer.end_token = tokenizer.end_token.or(named).or(tokenizer.stop_tokens.first().copied());
        let added = inner.get_added_tokens_decoder().into_keys();
        let markers = added.chain(tokenizer.stop_tokens.iter().copied());
        let markers = markers.filter_map(|token| Some((token, inner.id_to_token(token)?)));
        tokenizer.markers = markers.filter(|(_, text)| !text.trim().is_empty()).collect();
        Ok(tokenizer)
    }

    /// The tokenizer exactly as `tokenizer.json` has it, and that file's digest. Runs of checkpoint format 4 began
    /// with it.
    #[doc(hidden)]
    pub fn as_stored(base: &Pretrained) -> Result<(Self, String), LlmError> {
        typed(LlmError::Model, || {
            let own =
                Self::parse(&base.folder, base.config(), &read_text(&base.folder.join(TOKENIZER))?, None)?;
            let digest = own.file_digest.clone();
            Ok((own, digest))
        })
    }

    fn parse(folder: &Path, model: &LlamaConfig, json: &str, template: Option<&Path>) -> Result<Self> {
        let file = folder.join(TOKENIZER);
        let mut inner: tokenizers::Tokenizer =
            json.parse().map_err(|error| anyhow!("{} is not a tokenizer: {error}", file.display()))?;
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let template = Template::new(folder, template)?;
        let mut stop_tokens = model.end_tokens().to_vec();
        stop_tokens
            .extend(template.special_tokens.get("eos_token").and_then(|token| inner.token_to_id(token)));
        let stops = &optional_json(&folder.join(GENERATION_CONFIG))?["eos_token_id"];
        let stops = stops.as_array().map_or(std::slice::from_ref(stops), Vec::as_slice);
        stop_tokens.extend(stops.iter().filter_map(|token| u32::try_from(token.as_u64()?).ok()));

        // Checkpoints keep these digests, so their formulas must not change.
        let file_digest = format!("{:.8x}", Sha256::digest(json));
        let end_token = model.end_tokens().first().copied();
        let Template { sources, special_tokens, .. } = &template;
        let all = json!([file_digest, sources, special_tokens, model.vocab_size, end_token, stop_tokens]);
        Ok(Self {
            digest: format!("{:.16x}", Sha256::digest(all.to_string())),
            file_digest,
            inner: inner.into(),
            template,
            vocabulary: model.vocab_size,
            end_token,
            stop_tokens,
            markers: Arc::default(),
        })
    }
}

/// The tokens that the tokenizer's config and `added_tokens.json` add, in the order of their ids.
fn listed_tokens(config: &Value, older: &Value) -> Vec<AddedToken> {
    let mut by_id = BTreeMap::new();
    for (text, id) in older.as_object().into_iter().flatten() {
        by_id.extend(id.as_u64().map(|id| (id, AddedToken::from(text, false))));
    }
    for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten() {
        let flag = |name: &str| token[name] == true;
        let own = token["content"].as_str().map(|text| {
            let own = AddedToken::from(text, flag("special")).single_word(flag("single_word"));
            own.lstrip(flag("lstrip")).rstrip(flag("rstrip")).normalized(flag("normalized"))
        });
        by_id.extend(id.parse().ok().zip(own));
    }
    let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| config[key].as_array());
    let special = lists.into_iter().flatten().flatten().filter_map(Value::as_str);
    by_id.into_values().chain(special.map(|text| AddedToken::from(text, true))).collect()
}

/// For Llama's SentencePiece tokenizers, `transformers` decides by itself where a space is added before a text. Older
/// files would add one after each special token too.
fn with_llamas_spaces(model: &LlamaConfig, config: &Value, text: String) -> String {
    let class = config["tokenizer_class"].as_str().unwrap_or_default();
    if !model.is_llama() || !class.starts_with("LlamaTokenizer") {
        return text;
    }
    let mut json: Value = serde_json::from_str(&text).unwrap_or_default();
    if json["model"]["byte_fallback"] != true {
        return text;
    }
    let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
        (Some(false), _) => "never",
        (_, Some(true)) => "always",
        _ => "first",
    };
    json["normalizer"] = Value::Null;
    json["pre_tokenizer"] =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    json.to_string()
}
