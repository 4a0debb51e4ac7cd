//! Turns packs into the tensors that a causal language model trains on.

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::{Device, IndexingUpdateOp, Int, Tensor, TensorData};
use burn_ddp_layers::AttentionMask;

use super::Pack;

/// Sizes are rounded up to multiples of this, so that a GPU meets few shapes.
const ROUND: usize = 16;

/// A row for each pack, padded to one length.
#[derive(Debug, Clone)]
pub struct PackedBatch {
    /// `[rows, positions]`.
    pub tokens: Tensor<2, Int>,
    /// Each token's position in its own record.
    pub positions: Tensor<2, Int>,
    /// Causal, and no record sees another.
    pub mask: AttentionMask,
    /// The next token for each row that [`predictors`](Self::predictors) gives, or -1 where there is none to train on.
    pub targets: Tensor<1, Int>,
    /// The number of targets that are not -1.
    pub count: usize,
    /// Flat indices of the tokens that have a target. `None` keeps every token.
    indices: Option<Tensor<1, Int>>,
    /// For each of the `targets`, its record's number in the batch. That is `records` where there is no target.
    owners: Vec<i32>,
    records: usize,
}

impl PackedBatch {
    /// The rows of `features`, `[rows, positions, width]`, that the output layer needs. In chats those are the few that
    /// come before a token of an answer.
    pub fn predictors(&self, features: Tensor<3>) -> Tensor<2> {
        let all = features.flatten(0, 1);
        match &self.indices {
            Some(indices) => all.select(0, indices.clone()),
            None => all,
        }
    }

    /// Adds up `values`, one for each of the [`targets`](Self::targets), within each record. The records of the first
    /// row come first.
    pub fn sum_by_record(&self, values: Tensor<1>) -> Tensor<1> {
        let device = values.device();
        let sums = Tensor::<1>::zeros([self.records + 1], (&device, values.dtype()));
        let owners = Tensor::from_data(&self.owners[..], &device);
        sums.select_assign(0, owners, values, IndexingUpdateOp::Add).narrow(0, 0, self.records)
    }
}

/// Makes a [`PackedBatch`].
#[derive(Debug, Clone, Copy, Default)]
pub struct PackBatcher;

impl Batcher<Pack, PackedBatch> for PackBatcher {
    fn batch(&self, packs: Vec<Pack>, device: &Device) -> PackedBatch {
        let lengths = |pack: &Pack| Vec::from_iter(pack.iter().map(|record| record.tokens.len()));
        let lengths = Vec::from_iter(packs.iter().map(lengths));
        let longest: usize = lengths.iter().map(|row| row.iter().sum()).max().unwrap_or(0);
        let width = longest.next_multiple_of(ROUND);
        let len = packs.len() * width;
        let mut tokens = vec![0; len];
        let mut positions = vec![0; len];
        let mut targets = vec![-1; len];
        let records = packs.iter().map(Vec::len).sum();
        let mut owners = vec![records as i32; len];
        let mut record = 0;
        for (row, pack) in packs.iter().enumerate() {
            let mut start = row * width;
            for own in pack {
                let predicts = |position: &usize| own.is_trained[*position];
                (1..own.tokens.len())
                    .filter(predicts)
                    .for_each(|position| owners[start + position - 1] = record);
                start += own.tokens.len();
                record += 1;
            }
            let all = pack.iter().flat_map(|record| record.tokens.iter().zip(&record.is_trained).enumerate());
            for (index, (position, (token, is_trained))) in (row * width..).zip(all) {
                tokens[index] = *token as i32;
                positions[index] = position as i32;
                if *is_trained && position > 0 {
                    targets[index - 1] = *token as i32;
                }
            }
        }

        let mut indices = Vec::from_iter((0..len as i32).filter(|index| targets[*index as usize] >= 0));
        let count = indices.len();
        let rounded = count.max(1).next_multiple_of(ROUND);
        // Picking out nearly all rows would cost more than it saves.
        let picks = 8 * rounded < 7 * len;
        if picks {
            targets.retain(|target| *target >= 0);
            targets.resize(rounded, -1);
            indices.resize(rounded, 0);
            owners.retain(|owner| *owner < record);
            owners.resize(rounded, record);
        }
        let rows =
            |values: Vec<i32>| Tensor::from_data(TensorData::new(values, [packs.len(), width]), device);
        PackedBatch {
            tokens: rows(tokens),
            positions: rows(positions),
            mask: AttentionMask::causal().with_documents(lengths),
            targets: Tensor::from_data(&targets[..], device),
            count,
            indices: picks.then(|| Tensor::from_data(&indices[..], device)),
            owners,
            records,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TokenRecord;

    #[test]
    fn each_target_follows_its_predictor_within_one_record() {
        let chat = TokenRecord { tokens: vec![20, 21, 22, 23], is_trained: vec![true, false, true, false] };
        let text = |tokens: std::ops::Range<u32>| TokenRecord::text(tokens.collect());
        let sparse = (vec![vec![text(10..13), chat], vec![text(30..32)]], vec![11, 12, 22, 31]);
        let dense = (vec![vec![text(0..16)]], (1..16).collect());
        for (packs, expected) in [sparse, dense] {
            let batch = PackBatcher.batch(packs, &Device::flex());
            let before = batch.predictors(batch.tokens.clone().float().unsqueeze_dim(2)).into_data();
            let sums =
                Vec::from_iter(batch.sum_by_record(batch.targets.clone().float()).into_data().iter::<i32>());
            assert_eq!(sums, if expected.len() == 4 { vec![23, 22, 31] } else { vec![120] });
            let targets = batch.targets.into_data();
            let pairs = Vec::from_iter(
                before.iter::<i32>().zip(targets.iter::<i32>()).filter(|(_, next)| *next >= 0),
            );
            assert_eq!(pairs, Vec::from_iter(expected.iter().map(|next: &i32| (next - 1, *next))));
            assert_eq!(batch.count, expected.len());
            let fourth = batch.positions.into_data().iter::<i32>().nth(3);
            assert_eq!(fourth, Some(if expected.len() == 4 { 0 } else { 3 }));
        }
    }
}
