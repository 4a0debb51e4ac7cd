//! Packs records into rows of a model's context.
//!
//! A *piece* is what a pack holds of a record. Neighbouring pieces make a *window*, which is packed on its own, longest
//! first, each into the fullest pack that has room. Only where windows start is kept, and reading a pack packs its
//! window again. So the memory does not grow with each record.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataset::{Dataset, DatasetError};

use super::{Entry, TokenDataset, TokenRecord, flatten_ok};
use crate::DdpError;
use crate::error::Result;

/// The pieces in a window.
const WINDOW: usize = 1024;

/// The records that share one row of a batch.
pub type Pack = Vec<TokenRecord>;

/// A [`TokenDataset`] in packs of at most a context's worth of tokens. They do not depend on the number of ranks.
#[derive(Debug, Clone)]
pub struct PackedDataset {
    records: TokenDataset,
    context: usize,
    /// The first tokens of the pieces that are held out.
    held_out: Arc<BTreeSet<usize>>,
    /// Each window's first piece, and the number of its first pack.
    windows: Arc<[(Piece, usize)]>,
    packs: usize,
    cuts: Cuts,
}

/// The records that are longer than the context.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cuts {
    /// Texts. They continue in further packs, so nothing of them is lost.
    pub texts: usize,
    /// Chats, which lose their ends.
    pub chats: usize,
    /// Those of the chats that are left out, since they are cut before their first answer.
    pub chats_left_out: usize,
}

#[derive(Debug, Clone, Default)]
struct Piece {
    record: usize,
    /// The numbers of its tokens in the file.
    span: Range<usize>,
}

impl TokenDataset {
    /// Packs the records whole, where they fit in `context` tokens.
    pub fn packed(&self, context: usize) -> Result<PackedDataset> {
        if context < 2 {
            return Err(DdpError::Config(format!("the context is {context} tokens, but must be at least 2")));
        }
        let records = self.clone();
        let cuts = self.cuts(context)?;
        PackedDataset { records, context, held_out: Arc::default(), windows: Arc::default(), packs: 0, cuts }
            .planned()
    }

    fn cuts(&self, context: usize) -> Result<Cuts> {
        let mut cuts = Cuts::default();
        for entry in self.entries_from(0) {
            let Entry { span, is_chat, .. } = entry?;
            if span.len() <= context {
                continue;
            }
            if is_chat {
                cuts.chats += 1;
                cuts.chats_left_out += usize::from(!self.has_target(span.start..span.start + context)?);
            } else {
                cuts.texts += 1;
            }
        }
        Ok(cuts)
    }
}

impl PackedDataset {
    /// How many records do not fit.
    pub fn cuts(&self) -> Cuts {
        self.cuts
    }

    /// Takes up to `tokens` from all over the data, but at most a tenth of it. It gives the rest, and the packs that it
    /// has taken. Fewer than ten records or pieces of text may give none.
    ///
    /// # Panics
    ///
    /// If the file can no longer be read. [`try_hold_out`](Self::try_hold_out) returns that as an error.
    pub fn hold_out(&self, tokens: usize) -> (Self, Vec<Pack>) {
        self.try_hold_out(tokens).unwrap_or_else(|error| panic!("{error}"))
    }

    /// [`hold_out`](Self::hold_out), with an error if the file can no longer be read.
    pub fn try_hold_out(&self, tokens: usize) -> Result<(Self, Vec<Pack>)> {
        let mut total = 0;
        let mut shortest = None;
        for piece in self.pieces_from(Piece::default()) {
            let piece = piece?;
            total += piece.span.len();
            shortest = shortest.into_iter().chain([piece]).min_by_key(|piece| piece.span.len());
        }
        let mut room = tokens.min(total / 10);
        let stride = (total / room.max(1)).max(1);
        let mut chosen = Vec::new();
        for (number, piece) in self.pieces_from(Piece::default()).enumerate() {
            let piece = piece?;
            if number % stride == stride / 2 && piece.span.len() <= room {
                room -= piece.span.len();
                chosen.push(piece);
            }
        }
        if chosen.is_empty() {
            chosen.extend(shortest.filter(|piece| piece.span.len() <= room));
        }
        let starts = self.held_out.iter().copied().chain(chosen.iter().map(|piece| piece.span.start));
        let rest = Self { held_out: Arc::new(starts.collect()), ..self.clone() }.planned()?;
        Ok((rest, self.pack(chosen).iter().map(|pieces| self.read(pieces)).collect::<Result<_>>()?))
    }

    fn planned(self) -> Result<Self> {
        let mut windows = Vec::new();
        let mut packs = 0;
        let mut pieces = self.pieces_from(Piece::default());
        loop {
            let window: Vec<_> = pieces.by_ref().take(WINDOW).collect::<Result<_>>()?;
            let Some(first) = window.first() else { break };
            windows.push((first.clone(), packs));
            packs += self.pack(window).len();
        }
        drop(pieces);
        Ok(Self { windows: windows.into(), packs, ..self })
    }

    fn pieces_from(&self, first: Piece) -> impl Iterator<Item = Result<Piece>> {
        let of_record = move |Entry { record, span: whole, is_chat }| {
            // A text's piece starts with the last token of the one before, so each token is predicted once.
            let starts =
                (whole.start.max(first.span.start)..whole.end.saturating_sub(1)).step_by(self.context - 1);
            let span = move |start: usize| start..whole.end.min(start.saturating_add(self.context));
            let is_left_out = is_chat && !self.records.has_target(span(whole.start))?;
            let most = if is_chat { usize::from(!is_left_out) } else { usize::MAX };
            let starts = starts.take(most).filter(|start| !self.held_out.contains(start));
            Ok(starts.map(move |start| Piece { record, span: span(start) }))
        };
        flatten_ok(self.records.entries_from(first.record).map(move |entry| entry.and_then(of_record)))
    }

    fn pack(&self, mut pieces: Vec<Piece>) -> Vec<Vec<Piece>> {
        pieces.sort_by_key(|piece| Reverse(piece.span.len()));
        let mut packs: Vec<Vec<Piece>> = Vec::new();
        // Each pack's room, and its number.
        let mut rooms = BTreeSet::new();
        for piece in pieces {
            let fitting = rooms.range((piece.span.len(), 0)..).next().copied();
            let (room, number) = fitting.unwrap_or_else(|| {
                packs.push(Vec::new());
                (self.context, packs.len() - 1)
            });
            rooms.remove(&(room, number));
            rooms.insert((room - piece.span.len(), number));
            packs[number].push(piece);
        }
        packs
    }

    fn read(&self, pieces: &[Piece]) -> Result<Pack> {
        pieces.iter().map(|piece| self.records.read(piece.span.clone())).collect()
    }
}

impl Dataset<Pack> for PackedDataset {
    fn get(&self, index: usize) -> Result<Pack, DatasetError> {
        assert!(index < self.packs, "there is no pack {index}, but only {}", self.packs);
        let (first, first_pack) = &self.windows[self.windows.partition_point(|(_, pack)| *pack <= index) - 1];
        let read = || {
            let packs = self.pack(self.pieces_from(first.clone()).take(WINDOW).collect::<Result<_>>()?);
            self.read(packs.get(index - first_pack).ok_or_else(|| self.records.changed())?)
        };
        read().map_err(DatasetError::new)
    }

    fn len(&self) -> usize {
        self.packs
    }
}

#[cfg(test)]
mod tests {
    use super::super::TokenWriter;
    use super::*;
    use crate::data::SampleRng;

    fn all(packs: &PackedDataset) -> Vec<Pack> {
        (0..packs.len()).map(|index| packs.get(index).unwrap()).collect()
    }

    fn targets(packs: &[Pack]) -> Vec<u32> {
        let pairs = packs.iter().flatten().flat_map(|record| record.tokens.iter().zip(&record.is_trained));
        pairs.filter(|(_, is_trained)| **is_trained).map(|(token, _)| *token).collect()
    }

    fn tokens(packs: &[Pack]) -> usize {
        packs.iter().flatten().map(|record| record.tokens.len()).sum()
    }

    /// Each token is its number in the file, so it shows where it came from.
    #[test]
    fn each_target_is_in_one_pack_and_records_that_fit_stay_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut rng = SampleRng::new(3);
        for round in 0..40 {
            // The first round has several windows.
            let (context, records) =
                if round == 0 { (300, 1500) } else { (2 + rng.below(30), rng.below(60)) };
            let mut writer = TokenWriter::create(folder.path().join("tokens")).unwrap();
            let mut expected = Vec::<u32>::new();
            let mut whole = Vec::new();
            let mut cuts = Cuts::default();
            let mut next = 0;
            for _ in 0..records {
                let len = if rng.below(20) == 0 { rng.below(3 * context) } else { rng.below(30) };
                let record = Vec::from_iter(next..next + len as u32);
                next += len as u32;
                let before = expected.len();
                if rng.below(2) == 0 {
                    writer.push_text(&record[..len / 2]).unwrap();
                    writer.extend_text(&record[len / 2..]).unwrap();
                    expected.extend(record.iter().skip(1));
                    cuts.texts += usize::from(len > context);
                } else {
                    let answer = rng.below(len + 1)..len;
                    writer.push_chat(&record, std::slice::from_ref(&answer)).unwrap();
                    expected.extend(record.iter().take(context).skip(answer.start.max(1)));
                    cuts.chats += usize::from(len > context);
                    cuts.chats_left_out += usize::from(len > context && answer.start >= context);
                }
                if len <= context && expected.len() > before {
                    whole.push(record);
                }
            }
            let packed = writer.finish().unwrap().packed(context).unwrap();
            assert_eq!(packed.cuts(), cuts);
            let (rest, held_out) = packed.hold_out(rng.below(20 * context));
            let packs = [all(&rest), held_out.clone()].concat();
            let mut found = targets(&packs);
            found.sort();
            assert_eq!(found, expected);
            assert!(packs.chunks(1).all(|pack| (2..=context).contains(&tokens(pack))));
            let pieces = BTreeSet::from_iter(packs.iter().flatten().map(|piece| &piece.tokens));
            assert!(whole.iter().all(|record| pieces.contains(record)));
            assert!(10 * tokens(&held_out) <= tokens(&packs));
            assert!(pieces.len() < 10 || !packed.hold_out(usize::MAX).1.is_empty());
            assert!(
                round > 0 || packed.windows.len() > 1 && 100 * tokens(&packs) > 97 * context * packed.len()
            );
        }
    }

    #[test]
    fn a_file_that_is_not_whole_and_a_record_that_cannot_be_stored_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tokens");
        let mut writer = TokenWriter::create(&file).unwrap();
        assert!(writer.push_text(&[1 << 31]).unwrap_err().to_string().contains("below 2^31"));
        assert!(writer.push_chat(&[1, 2], &[0..1, 1..3]).unwrap_err().to_string().contains("1..3"));
        writer.push_text(&[4, 5]).unwrap();
        assert!(!file.exists());
        assert_eq!(
            writer.finish().unwrap().iter().flatten().collect::<Vec<_>>(),
            [TokenRecord::text(vec![4, 5])]
        );
        let bytes = std::fs::read(&file).unwrap();
        let starts_past_the_end = [&bytes[..8], &6u64.to_le_bytes(), &bytes[16..]].concat();
        for damaged in [&bytes[..0], &bytes[1..], &bytes[..bytes.len() - 1], &starts_past_the_end] {
            std::fs::write(&file, damaged).unwrap();
            assert!(TokenDataset::open(&file).unwrap_err().to_string().contains("not a whole file"));
        }
    }

    #[test]
    fn a_chat_is_kept_wherever_its_only_target_is() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = TokenWriter::create(folder.path().join("tokens")).unwrap();
        let chat = Vec::from_iter(0..1100);
        // The file is read in blocks, and these are the ends of each.
        for at in [0, 1, 75, 76, 587, 588, 1099] {
            writer.push_chat(&chat, std::slice::from_ref(&(at..at + 1))).unwrap();
        }
        let packs = all(&writer.finish().unwrap().packed(1100).unwrap());
        assert_eq!((packs.len(), targets(&packs)), (6, vec![1, 75, 76, 587, 588, 1099]));
    }

    #[test]
    fn a_file_that_changes_its_length_while_it_is_open_gives_errors() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("tokens");
        for len in [0, 5000, 1 << 20] {
            let mut writer = TokenWriter::create(&file).unwrap();
            (0..100).for_each(|token| writer.push_text(&[token; 100]).unwrap());
            let records = writer.finish().unwrap();
            let packs = records.packed(256).unwrap();
            std::fs::File::options().write(true).open(&file).unwrap().set_len(len).unwrap();
            for error in [
                records.get(99).unwrap_err().to_string(),
                records.packed(256).unwrap_err().to_string(),
                packs.get(0).unwrap_err().to_string(),
                packs.try_hold_out(500).unwrap_err().to_string(),
            ] {
                assert!(error.contains("tokens was cut short or rewritten while it was open"), "{error}");
            }
        }
    }
}
