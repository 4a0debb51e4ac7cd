//! Reads pairs of a chosen and a rejected answer, for preference tuning.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn_ddp::{Pack, TokenRecord};
use burn_ddp_launch::internal::say;
use indicatif::ProgressBar;

use super::writer::Counts;
use super::{describe_lost, files};
use crate::error::typed;
use crate::record::{Item, Record};
use crate::{LlmError, Pretrained};

impl Pretrained {
    /// For each record in this file or folder, a pack of two sequences: its `chosen` answer after its prompt, and then
    /// its `rejected` one. Only each side's last message is trained on. All are held in memory.
    pub fn pairs(&self, path: impl AsRef<Path>) -> Result<Vec<Pack>, LlmError> {
        typed(LlmError::Data, || {
            let inputs = files::list(&[path.as_ref().into()], None, Path::new(""), &[])?;
            let mut pairs = Vec::new();
            let mut counts = Counts::default();
            for file in inputs.iter().flat_map(files::Input::data) {
                file.read(&ProgressBar::hidden(), &mut |place, item| {
                    pairs.push(self.pair(item, &mut counts).with_context(|| place.to_string())?);
                    Ok(())
                })?;
            }
            describe_lost("", &counts).iter().for_each(say::warn_for_job);
            Ok(pairs)
        })
    }

    fn pair(&self, item: Item, counts: &mut Counts) -> Result<Pack> {
        let Item::Record(value) = item else { bail!("it is text, and pairs are records") };
        let mut record = Record::new(value)?;
        let chats = record.pair()?;
        counts.note_unread(&record);
        let most = self.config().longest_context();
        let sequence = |chat| {
            let (mut sequences, lost) = self.tokenizer().chat(chat)?;
            counts.note_lost(lost);
            let (tokens, answers) = sequences.pop().context("the chat template drops its call of a tool")?;
            ensure!(
                tokens.len() <= most,
                "it has {} tokens, but the model was made for at most {most}",
                tokens.len()
            );
            Ok(TokenRecord {
                is_trained: (0..tokens.len()).map(|at| answers[0].contains(&at)).collect(),
                tokens,
            })
        };
        chats.iter().map(sequence).collect()
    }
}
