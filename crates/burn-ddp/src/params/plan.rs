//! Groups parameters into buckets, in the order their gradients arrive.

use std::collections::HashMap;
use std::sync::Arc;

use burn::tensor::DType;

use super::{Catalog, Role};

/// The size of the first bucket, so that traffic starts early, and of the last few, so that it ends soon.
const SMALL_BYTES: usize = 1 << 20;

/// Parameters of one dtype that travel together.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) params: Arc<[usize]>,
    pub(crate) dtype: DType,
}

/// The buckets and their order. It is the same on every rank.
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    pub(crate) buckets: Vec<Bucket>,
    /// The observed order of arrival, or `None` while the buckets follow a guess.
    pub(crate) order: Option<Vec<usize>>,
    /// The most gradients that each parameter has had in one backward pass, and at least 1.
    pub(crate) uses: Vec<u32>,
    pub(crate) bucket_of: Vec<Option<usize>>,
}

/// The last bucket cannot overlap with anything, so by default it is kept to an eighth of the model.
pub(crate) fn bucket_cap(catalog: &Catalog, chosen: Option<usize>) -> usize {
    chosen.unwrap_or_else(|| eighth(catalog, catalog.with_role(Role::Trainable)))
}

/// How many bytes of weights are gathered ahead: a bucket's worth, with the frozen ones counted in.
pub(crate) fn gather_window(catalog: &Catalog, chosen: Option<usize>) -> usize {
    chosen.unwrap_or_else(|| eighth(catalog, catalog.weights()))
}

fn eighth(catalog: &Catalog, indices: impl Iterator<Item = usize>) -> usize {
    indices.map(|index| catalog[index].bytes()).sum::<usize>().div_ceil(8).clamp(4 << 20, 25 << 20)
}

impl Plan {
    /// `order` may repeat parameters or leave some out, which then come last.
    pub(crate) fn new(catalog: &Catalog, cap: usize, order: Option<Vec<usize>>, uses: Vec<u32>) -> Self {
        // Burn reshapes most vectors before use, which holds their gradients back until the end.
        let mut guess: Vec<_> = catalog.with_role(Role::Trainable).rev().collect();
        guess.sort_by_key(|index| catalog[*index].shape.len() == 1);
        let mut listed = vec![false; catalog.len()];
        let is_new = |index: &usize| {
            catalog[*index].role == Role::Trainable && !std::mem::replace(&mut listed[*index], true)
        };
        let full: Vec<_> = order.iter().flatten().copied().chain(guess).filter(is_new).collect();

        let buckets = group(catalog, &full, |room| {
            let cap = if room.bucket == 0 { SMALL_BYTES.min(cap) } else { cap };
            // A bias would still fit into this bucket, but the bucket would then wait a whole layer for it.
            let is_nearly_full = room.held >= SMALL_BYTES.max(cap - cap / 16);
            // Whatever still travels when backward ends is waited for, so buckets shrink toward the end.
            let outweighs_the_rest = room.held >= SMALL_BYTES.max(room.to_come);
            room.held + room.next <= cap && !is_nearly_full && !outweighs_the_rest
        });
        let mut bucket_of = vec![None; catalog.len()];
        for (position, bucket) in buckets.iter().enumerate() {
            bucket.params.iter().for_each(|index| bucket_of[*index] = Some(position));
        }
        Self { buckets, order: order.map(|_| full), uses, bucket_of }
    }
}

impl Bucket {
    /// Buckets of at most `cap` bytes for `params`.
    pub(crate) fn group(catalog: &Catalog, params: &[usize], cap: usize) -> Vec<Self> {
        group(catalog, params, |room| room.held + room.next <= cap)
    }
}

/// What decides whether the next parameter joins the open bucket of its dtype. Sizes are in bytes.
struct Room {
    bucket: usize,
    held: usize,
    next: usize,
    /// The next parameter and all after it.
    to_come: usize,
}

/// A parameter that fits nowhere gets a bucket of its own. Buckets are ordered by their last member.
fn group(catalog: &Catalog, params: &[usize], fits: impl Fn(Room) -> bool) -> Vec<Bucket> {
    struct Open {
        params: Vec<usize>,
        bytes: usize,
        last: usize,
    }
    let mut all = Vec::<Open>::new();
    let mut open = HashMap::new();
    let mut to_come: usize = params.iter().map(|index| catalog[*index].bytes()).sum();
    for (position, index) in params.iter().enumerate().filter(|(_, index)| catalog[**index].len() > 0) {
        let entry = &catalog[*index];
        let fits =
            |at: &usize| fits(Room { bucket: *at, held: all[*at].bytes, next: entry.bytes(), to_come });
        let at = open.get(&entry.dtype).copied().filter(fits).unwrap_or_else(|| {
            all.push(Open { params: Vec::new(), bytes: 0, last: 0 });
            all.len() - 1
        });
        open.insert(entry.dtype, at);
        all[at].params.push(*index);
        all[at].bytes += entry.bytes();
        all[at].last = position;
        to_come -= entry.bytes();
    }
    all.sort_by_key(|open| open.last);
    all.into_iter()
        .map(|open| Bucket { dtype: catalog[open.params[0]].dtype, params: open.params.into() })
        .collect()
}

#[cfg(test)]
mod tests {
    use burn::module::Param;
    use burn::tensor::{Device, Tensor};
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn a_nearly_full_bucket_does_not_wait_for_the_next_layers_bias() {
        let device = Device::flex().autodiff();
        let param = |rows| Param::from_tensor(Tensor::<2>::zeros([rows, 1024], &device));
        let catalog = Catalog::of(&[1, 512].repeat(4).into_iter().map(param).collect::<Vec<_>>()).unwrap();
        let plan = Plan::new(&catalog, 513 * 4096, Some((0..8).collect()), vec![1; 8]);
        let members: Vec<_> = plan.buckets.iter().map(|bucket| &bucket.params[..]).collect();
        assert_eq!(members, [&[0][..], &[1], &[2, 3], &[4, 5], &[6, 7]]);
    }

    #[test]
    fn buckets_shrink_toward_the_end_of_backward() {
        let device = Device::flex().autodiff();
        let mebibyte = |_| Param::from_tensor(Tensor::<2>::zeros([512, 512], &device));
        let catalog = Catalog::of(&(0..33).map(mebibyte).collect::<Vec<_>>()).unwrap();
        let plan = Plan::new(&catalog, 8 << 20, None, vec![1; 33]);
        let sizes: Vec<_> = plan.buckets.iter().map(|bucket| bucket.params.len()).collect();
        assert_eq!(sizes, [1, 8, 8, 8, 4, 2, 1, 1]);
    }

    #[test]
    fn every_parameter_is_in_one_bucket_of_its_dtype_within_the_cap() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        let device = Device::flex().autodiff();
        for _ in 0..200 {
            let count = rng.random_range(1..30);
            let cap = rng.random_range(1..400);
            let mut param = || {
                let dtype = [DType::F32, DType::F16][rng.random_range(0..2)];
                Param::from_tensor(Tensor::<1>::zeros([rng.random_range(1..60)], (&device, dtype)))
            };
            let catalog = Catalog::of(&(0..count).map(|_| param()).collect::<Vec<_>>()).unwrap();
            let order: Vec<_> = (0..count).map(|_| rng.random_range(0..count)).collect();
            let plan = Plan::new(&catalog, cap, Some(order.clone()), vec![1; count]);
            assert_eq!(plan.order.as_ref().unwrap()[0], order[0]);
            let mut members: Vec<_> = plan.buckets.iter().flat_map(|bucket| bucket.params.to_vec()).collect();
            members.sort();
            assert_eq!(members, (0..count).collect::<Vec<_>>());
            for bucket in &plan.buckets {
                let entries = || bucket.params.iter().map(|index| &catalog[*index]);
                assert!(entries().all(|entry| entry.dtype == bucket.dtype));
                assert!(
                    bucket.params.len() == 1 || entries().map(|entry| entry.bytes()).sum::<usize>() <= cap
                );
            }
            // A checkpoint keeps the order alone.
            assert_eq!(Plan::new(&catalog, cap, plan.order.clone(), vec![1; count]).buckets, plan.buckets);
        }
    }
}
