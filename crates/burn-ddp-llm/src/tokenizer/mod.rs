//! Turns texts and chats into the tokens that `transformers` gives them.

mod chat;
mod loading;
mod lost;
pub(crate) mod python;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use burn::data::dataset::Dataset;
use burn_ddp::{PackedDataset, TokenDataset, TokenRecord, TokenWriter};
use burn_ddp_launch::internal::say;
use serde::Serialize;
use tokenizers::Encoding;

use self::chat::{STAND_IN, Sequence};
pub(crate) use self::lost::Lost;
use self::template::Template;
use crate::LlmError;
use crate::data::{Writer, describe_cuts, describe_lost};
use crate::error::{printable, typed};
use crate::files::TOKENIZER;
use crate::record::{Chat, Item, Place, content};

/// A model's tokenizer, with its chat template.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    template: Template,
    vocabulary: usize,
    /// The token that ends a document.
    end_token: Option<u32>,
    /// The tokens at which the model stops writing, by its own files.
    stop_tokens: Vec<u32>,
    /// The tokens that can end a turn, with their text.
    markers: Arc<[(u32, String)]>,
    /// A digest of the files and settings that affect the tokens.
    pub(crate) digest: String,
    file_digest: String,
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tokenizer({})", self.digest)
    }
}

/// A sequence's tokens, and which of them are answers.
pub(crate) type Answered = (Vec<u32>, Vec<Range<usize>>);

impl Tokenizer {
    /// Tokenises `records`, and packs them into rows of up to `context` tokens.
    ///
    /// A record is anything that serialises as a line of a data file does, such as a chat's `messages`. What the
    /// template drops and what `context` cuts is warned of.
    ///
    /// A `serde_json::Value` sorts its keys, and templates write a tool's keys as they come. To keep their order, give a
    /// struct, a `RawValue` or a file.
    pub fn packs(
        &self,
        records: impl IntoIterator<Item = impl Serialize>,
        context: usize,
    ) -> Result<PackedDataset, LlmError> {
        typed(LlmError::Data, || {
            let tokens = self.tokenise(records)?;
            let packs = tokens.packed(context)?;
            describe_cuts("", &tokens, &packs, context).iter().for_each(say::warn_for_job);
            Ok(packs)
        })
    }

    /// The tokens of each of `records`, in order, as [`packs`](Self::packs) takes them.
    ///
    /// A chat with one answer gives one sequence. One with several gives as many as its template needs.
    pub fn sequences(
        &self,
        records: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<Vec<TokenRecord>, LlmError> {
        typed(LlmError::Data, || {
            let tokens = self.tokenise(records)?;
            Ok(tokens.get_many((0..tokens.len()).collect())?)
        })
    }

    /// The file is removed at once, and stays open.
    fn tokenise(&self, records: impl IntoIterator<Item = impl Serialize>) -> Result<TokenDataset> {
        let folder = tempfile::tempdir()?;
        let mut writer = Writer::new(self, TokenWriter::create(folder.path().join("tokens.bin"))?);
        for (record, number) in records.into_iter().zip(1..) {
            let place = Place::record(number);
            // JSON text keeps the order of a struct's fields.
            let record = serde_json::to_string(&record).and_then(|text| serde_json::from_str(&text));
            let record = record.with_context(|| place.to_string())?;
            writer.push(place, Item::Record(record))?;
        }
        let (tokens, counts) = writer.finish()?;
        describe_lost("", &counts).iter().for_each(say::warn_for_job);
        Ok(tokens)
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, LlmError> {
        self.inner.decode(tokens, false).map_err(|error| LlmError::Data(error.to_string()))
    }

    /// The text of `record` for a terminal, with `⟦` and `⟧` around what is trained on.
    pub fn show(&self, record: &TokenRecord) -> Result<String, LlmError> {
        let pairs = Vec::from_iter(record.tokens.iter().copied().zip(&record.is_trained));
        let show = |run: &[(u32, &bool)]| {
            let text = printable(&self.decode(&Vec::from_iter(run.iter().map(|(token, _)| *token)))?);
            Ok(if *run[0].1 { format!("⟦{text}⟧") } else { text })
        };
        pairs.chunk_by(|first, second| first.1 == second.1).map(show).collect()
    }

    /// The tokens at which a tuned model has finished writing.
    pub fn stop_tokens(&self) -> BTreeSet<u32> {
        self.stop_tokens.iter().copied().chain(self.learned_stops()).collect()
    }

    /// The tokens that training ends a text and a turn with.
    pub(crate) fn learned_stops(&self) -> impl Iterator<Item = u32> {
        let chat = Chat::of_a_question();
        let around = self.around_an_answer(&chat, &chat.messages).ok();
        let turn_end = around.and_then(|(_, end)| Some(self.marker_at_start(end.trim_start())?.0));
        self.end_token.into_iter().chain(turn_end)
    }

    /// Whether this is the source of one of its chat templates.
    pub fn has_template(&self, source: &str) -> bool {
        self.template.sources.values().any(|own| own == source)
    }

    fn marker_at_start(&self, text: &str) -> Option<&(u32, String)> {
        let found = self.markers.iter().filter(|(_, marker)| text.starts_with(marker));
        found.max_by_key(|(_, marker)| marker.len())
    }

    fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Encoding> {
        let encoding = self.inner.encode(text, adds_special_tokens).map_err(|error| anyhow!(error))?;
        let largest = encoding.get_ids().iter().max().copied().unwrap_or(0);
        let size = self.vocabulary;
        ensure!(
            (largest as usize) < size,
            "{TOKENIZER} gives token {largest}, but the model has only {size}"
        );
        Ok(encoding)
    }

    /// The tokens of a chunk of a document. The first chunk `opens` with the tokenizer's opening, and the last `ends`
    /// in the end token. A text that spells out either does not get a second.
    pub fn chunk(&self, text: &str, opens: bool, ends: bool) -> Result<Vec<u32>, LlmError> {
        typed(LlmError::Data, || self.text(text, opens, ends))
    }

    pub(crate) fn text(&self, text: &str, opens: bool, ends: bool) -> Result<Vec<u32>> {
        let end = self.end_token.and_then(|token| self.inner.id_to_token(token));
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

    pub(crate) fn chat(&self, chat: &Chat) -> Result<(Vec<Answered>, BTreeSet<Lost>)> {
        if chat.is_plain && self.template.sources.is_empty() {
            let texts = Vec::from_iter(chat.messages.iter().map(content));
            let (completion, prompt) = texts.split_last().expect("it has a completion");
            let given = lost::VARIABLES.into_iter().filter(|(name, _)| chat.variable(name).is_some());
            return Ok((
                vec![self.completion(&prompt.join("\n\n"), completion)?],
                given.map(|(_, part)| part).collect(),
            ));
        }
        let rendered = self.render(chat)?;
        let sequences = rendered.sequences.iter().map(|sequence| self.sequence(sequence));
        Ok((sequences.collect::<Result<Vec<_>>>()?.concat(), rendered.lost))
    }

    /// In use a prompt is tokenised before its answer exists. An answer that would change its prompt's tokens gets a
    /// sequence of its own, and is only a part of later prompts.
    fn sequence(&self, Sequence { text, answers }: &Sequence) -> Result<Vec<Answered>> {
        let whole = self.encode(text, false)?;
        let (tokens, spans) = (whole.get_ids(), whole.get_offsets());
        let starting_before = |byte: usize| spans.partition_point(|(start, _)| *start < byte);
        let mut shared = Vec::new();
        let mut sequences = Vec::new();
        let (mut done, mut repeated) = (0, 0);
        for answer in answers {
            // The token that has ended the last turn parts the text, whatever follows it.
            let settled = starting_before(done);
            let turn_end = tokens[..settled].last().and_then(|token| self.inner.id_to_token(*token));
            let rest = self.after(&turn_end.unwrap_or_default(), &text[done..answer.start])?;
            let own = starting_before(answer.start)..starting_before(answer.end);
            done = answer.end;
            if tokens[settled..own.start] == rest {
                shared.push(own);
                continue;
            }
            repeated += answer.end;
            ensure!(repeated <= chat::MOST_BYTES, chat::too_long());
            let starts_a_token = spans.get(own.start).is_some_and(|(start, _)| *start == answer.start);
            let own = if starts_a_token {
                tokens[own].to_vec()
            } else {
                self.after(STAND_IN, &text[answer.clone()])?
            };
            sequences.push(answered([&tokens[..settled], &rest].concat(), &own));
        }
        sequences.extend(shared.last().map(|last| (tokens[..last.end].to_vec(), shared.clone())));
        Ok(sequences)
    }

    /// The tokens of `text` where it follows `lead`. Some tokenizers would put a space before a text that stands alone.
    fn after(&self, lead: &str, text: &str) -> Result<Vec<u32>> {
        let both = self.encode(&[lead, text].concat(), false)?;
        let first = both.get_offsets().partition_point(|(start, _)| *start < lead.len());
        Ok(both.get_ids()[first..].to_vec())
    }

    /// For a model without a template, a prompt and its completion are one document.
    fn completion(&self, prompt: &str, completion: &str) -> Result<Answered> {
        let joined = self.text(&[prompt, completion].concat(), true, true)?;
        let alone = self.text(prompt, true, false)?;
        if let Some(own) = joined.strip_prefix(&alone[..]) {
            return Ok(answered(alone, own));
        }
        let mut own = self.after(STAND_IN, completion)?;
        own.extend(self.end_token.filter(|end| own.last() != Some(end)));
        Ok(answered(alone, &own))
    }
}

fn answered(mut tokens: Vec<u32>, answer: &[u32]) -> Answered {
    let range = tokens.len()..tokens.len() + answer.len();
    tokens.extend(answer);
    (tokens, vec![range])
}

/// How many chats have lost each kind of part.
pub(crate) type LostCounts = BTreeMap<Lost, usize>;
