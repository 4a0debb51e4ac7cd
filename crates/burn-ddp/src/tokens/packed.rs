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

use super::{TokenDataset, TokenRecord};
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
}

/// The records that are longer than the context.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cuts {
    /// Texts. They go on in further packs, so nothing of them is lost.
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
            return Err(DdpError::Config(format!("the context is {context}, but must be at least 2")));
        }
        let records = self.clone();
        Ok(PackedDataset { records, context, held_out: Arc::default(), windows: Arc::default(), packs: 0 }
            .planned())
    }
}

impl PackedDataset {
    /// How many records do not fit.
    pub fn cuts(&self) -> Cuts {
        let mut cuts = Cuts::default();
        for record in (0..self.records.len()).filter(|record| self.records.span(*record).len() > self.context)
        {
            if self.records.is_chat(record) {
                let start = self.records.span(record).start;
                cuts.chats += 1;
                cuts.chats_left_out += usize::from(!self.records.has_target(start..start + self.context));
            } else {
                cuts.texts += 1;
            }
        }
        cuts
    }

    /// Takes up to `tokens` from all over the data, but at most a tenth of it. It gives the rest, and the packs that it
    /// has taken. Fewer than ten records or pieces of text may give none.
    pub fn hold_out(&self, tokens: usize) -> (Self, Vec<Pack>) {
        let all = || self.pieces_from(Piece::default());
        let total: usize = all().map(|piece| piece.span.len()).sum();
        let mut room = tokens.min(total / 10);
        let stride = (total / room.max(1)).max(1);
        let mut chosen = Vec::new();
        for piece in all().skip(stride / 2).step_by(stride) {
            if let Some(left) = room.checked_sub(piece.span.len()) {
                room = left;
                chosen.push(piece);
            }
        }
        if chosen.is_empty() {
            chosen
                .extend(all().min_by_key(|piece| piece.span.len()).filter(|piece| piece.span.len() <= room));
        }
        let starts = self.held_out.iter().copied().chain(chosen.iter().map(|piece| piece.span.start));
        let rest = Self { held_out: Arc::new(starts.collect()), ..self.clone() }.planned();
        (rest, self.pack(chosen).iter().map(|pieces| self.read(pieces)).collect())
    }

    fn planned(self) -> Self {
        let mut windows = Vec::new();
        let mut packs = 0;
        let mut pieces = self.pieces_from(Piece::default()).peekable();
        while let Some(first) = pieces.peek() {
            windows.push((first.clone(), packs));
            packs += self.pack(pieces.by_ref().take(WINDOW).collect()).len();
        }
        drop(pieces);
        Self { windows: windows.into(), packs, ..self }
    }

    fn pieces_from(&self, first: Piece) -> impl Iterator<Item = Piece> {
        let of_record = move |record: usize| {
            let whole = self.records.span(record);
            let is_chat = self.records.is_chat(record);
            // A text's piece starts with the last token of the one before, so each token is predicted once.
            let starts =
                (whole.start.max(first.span.start)..whole.end.saturating_sub(1)).step_by(self.context - 1);
            let spans = starts.map(move |start| start..whole.end.min(start.saturating_add(self.context)));
            let spans = spans.take(if is_chat { 1 } else { usize::MAX });
            spans
                .filter(move |span| !is_chat || self.records.has_target(span.clone()))
                .map(move |span| Piece { record, span })
        };
        let pieces = (first.record..self.records.len()).flat_map(of_record);
        pieces.filter(|piece| !self.held_out.contains(&piece.span.start))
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

    fn read(&self, pieces: &[Piece]) -> Pack {
        pieces.iter().map(|piece| self.records.read(piece.span.clone())).collect()
    }
}

impl Dataset<Pack> for PackedDataset {
    fn get(&self, index: usize) -> Result<Pack, DatasetError> {
        assert!(index < self.packs, "there is no pack {index}, but only {}", self.packs);
        let (first, first_pack) = &self.windows[self.windows.partition_point(|(_, pack)| *pack <= index) - 1];
        let packs = self.pack(self.pieces_from(first.clone()).take(WINDOW).collect());
        Ok(self.read(&packs[index - first_pack]))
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
        for damaged in [&bytes[..0], &bytes[1..], &bytes[..bytes.len() - 1]] {
            std::fs::write(&file, damaged).unwrap();
            assert!(TokenDataset::open(&file).unwrap_err().to_string().contains("not a whole file"));
        }
    }
}
