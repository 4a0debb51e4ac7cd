//! Which rank owns which elements, and where they lie in a flat buffer.
//!
//! A sharded buffer is rank-major: all that rank 0 owns of its parameters, then rank 1's, and so on.
//! An unsharded one has a single such segment, which every rank owns. Under hybrid sharding, rank `r` owns segment
//! `r % segments`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::pack::{Pack, Piece};
use burn_ddp_kernels::{AnyTensor, has_cube_kernels};

use super::{Catalog, Role};

/// CubeCL can view a buffer only from an aligned address. This is 512 bytes of bf16.
pub(crate) const CUBE_ALIGNMENT: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// Every segment has an even slice.
    Sliced,
    /// One segment has it all.
    Segment(usize),
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) catalog: Arc<Catalog>,
    owners: Vec<Owner>,
    segments: usize,
    own: usize,
    alignment: usize,
}

impl Layout {
    pub(crate) fn unsharded(catalog: Arc<Catalog>) -> Self {
        // All ranks must lay a bucket out alike, so a rank on the CPU pads too if another may be on a GPU.
        let alignment =
            if catalog.devices_differ || has_cube_kernels(&catalog.device) { CUBE_ALIGNMENT } else { 1 };
        Self { owners: vec![Owner::Segment(0); catalog.len()], catalog, segments: 1, own: 0, alignment }
    }

    /// Parameters that may not be sliced are [assigned](assign_evenly) whole.
    /// Nothing is padded, since padding for every rank would add to the traffic.
    pub(crate) fn sharded(catalog: Arc<Catalog>, own: usize, segments: usize, sliceable: &[bool]) -> Self {
        let whole = catalog.with_role(Role::Trainable).filter(|index| !sliceable[*index]);
        let mut owners = vec![Owner::Sliced; catalog.len()];
        for (index, segment) in assign_evenly(whole, |index| catalog[index].bytes(), segments) {
            owners[index] = Owner::Segment(segment);
        }
        Self { catalog, owners, segments, own, alignment: 1 }
    }

    /// The layout after freezing or unfreezing. Optimizer state never changes ranks, because only a weight that was
    /// built frozen can get a new owner. That owner does not depend on which other weights have been switched.
    pub(crate) fn switched(&self, catalog: Arc<Catalog>, sliceable: &[bool]) -> Self {
        let mut owners = self.owners.clone();
        for index in catalog.optimized().filter(|index| !sliceable[*index]) {
            if owners[index] == Owner::Sliced {
                let alike =
                    catalog.entries[..index].iter().filter(|entry| entry.shape == catalog[index].shape);
                owners[index] = Owner::Segment(alike.count() % self.segments);
            }
        }
        Self { catalog, owners, ..*self }
    }

    pub(crate) fn has_other_owners_in(&self, other: &Self, index: usize) -> bool {
        self.owners[index] != other.owners[index]
    }

    /// Whether other ranks own elements that this one does not.
    pub(crate) fn is_divided(&self) -> bool {
        self.segments > 1
    }

    pub(crate) fn segments(&self) -> usize {
        self.segments
    }

    fn range(&self, index: usize, segment: usize) -> Range<usize> {
        let len = self.catalog[index].len();
        match self.owners[index] {
            Owner::Sliced => len * segment / self.segments..len * (segment + 1) / self.segments,
            Owner::Segment(owner) => 0..if owner == segment { len } else { 0 },
        }
    }

    /// This rank's elements of a parameter, in row-major order.
    pub(crate) fn own_range(&self, index: usize) -> Range<usize> {
        self.range(index, self.own)
    }

    /// A slice keeps its parameter's number of dimensions, which optimizers may look at.
    pub(crate) fn own_shape(&self, index: usize) -> Vec<usize> {
        let entry = &self.catalog[index];
        let len = self.own_range(index).len();
        if len == entry.len() { entry.shape.clone() } else { slice_shape(entry.shape.len(), len) }
    }

    /// This rank's elements of `whole`, as a view where the backend allows.
    pub(crate) fn own_part(&self, index: usize, whole: AnyTensor) -> Option<AnyTensor> {
        match self.own_range(index) {
            range if range.is_empty() => None,
            range if range.len() == whole.elements() => Some(whole),
            range => Some(
                AnyTensor::from(AnyTensor::section(&whole.flat(), range)).reshape(&self.own_shape(index)),
            ),
        }
    }

    /// A part in memory of its own, since a view keeps all that it was cut from alive.
    pub(crate) fn copy_part(&self, index: usize, part: AnyTensor) -> AnyTensor {
        let pieces = vec![Piece { from: Some((0, 0)), len: part.elements() }];
        let dtype = part.dtype();
        let pack = Pack { sources: vec![part], pieces, keep: 0.0, scale: 1.0 };
        AnyTensor::from(self.run(pack, dtype)).reshape(&self.own_shape(index))
    }

    /// How many elements this rank's part of a parameter takes in its segment, with padding for alignment.
    pub(crate) fn own_room(&self, index: usize) -> usize {
        self.own_range(index).len().next_multiple_of(self.alignment)
    }

    /// Where the segments of a buffer of `params` start and end.
    pub(crate) fn cuts(&self, params: &[usize]) -> Vec<usize> {
        let mut cuts = vec![0];
        for segment in 0..self.segments {
            let room = |index: &usize| self.range(*index, segment).len().next_multiple_of(self.alignment);
            cuts.push(cuts[segment] + params.iter().map(room).sum::<usize>());
        }
        cuts
    }

    pub(crate) fn own_segment(&self, params: &[usize]) -> Range<usize> {
        let cuts = self.cuts(params);
        cuts[self.own]..cuts[self.own + 1]
    }

    /// Packs whole tensors into every segment. Missing ones count as zeros.
    pub(crate) fn pack_whole(
        &self,
        params: &[usize],
        tensor: impl FnMut(usize) -> Option<AnyTensor>,
    ) -> Pack {
        let (sources, pieces) = self.whole_pieces(params, tensor);
        Pack { sources, pieces, keep: 0.0, scale: 1.0 }
    }

    /// The sources and pieces of [`pack_whole`](Self::pack_whole), for buffers of another kind than tensors.
    pub(crate) fn whole_pieces<T>(
        &self,
        params: &[usize],
        source: impl FnMut(usize) -> Option<T>,
    ) -> (Vec<T>, Vec<Piece>) {
        self.pieces(params, 0..self.segments, true, source)
    }

    /// Packs this rank's parts into its segment alone. Missing ones count as zeros.
    pub(crate) fn pack_own(&self, params: &[usize], part: impl FnMut(usize) -> Option<AnyTensor>) -> Pack {
        let (sources, pieces) = self.pieces(params, self.own..self.own + 1, false, part);
        Pack { sources, pieces, keep: 0.0, scale: 1.0 }
    }

    fn pieces<T>(
        &self,
        params: &[usize],
        segments: Range<usize>,
        whole: bool,
        mut tensor: impl FnMut(usize) -> Option<T>,
    ) -> (Vec<T>, Vec<Piece>) {
        let mut sources = Vec::new();
        let mut pieces = Vec::new();
        let mut add = |tensor| {
            sources.push(tensor);
            sources.len() - 1
        };
        let places: Vec<_> = params.iter().map(|index| tensor(*index).map(&mut add)).collect();
        for segment in segments {
            for (index, place) in params.iter().zip(&places) {
                let range = self.range(*index, segment);
                let from = place.map(|place| (place, if whole { range.start } else { 0 }));
                let padding = range.len().next_multiple_of(self.alignment) - range.len();
                pieces.extend([Piece { from, len: range.len() }, Piece { from: None, len: padding }]);
            }
        }
        pieces.retain(|piece| piece.len > 0);
        (sources, pieces)
    }

    /// Views of the parts in this rank's segment, with their parameters. Empty parts are left out.
    pub(crate) fn own_views(&self, params: &[usize], segment: &Tensor<1>) -> Vec<(usize, AnyTensor)> {
        let owned: Vec<_> =
            params.iter().copied().filter(|index| !self.own_range(*index).is_empty()).collect();
        let mut end = 0;
        let place = |index: &usize| {
            end += self.own_room(*index);
            (end - self.own_room(*index), Shape::from(self.own_shape(*index)))
        };
        let views = AnyTensor::views(segment, owned.iter().map(place).collect());
        owned.into_iter().zip(views).collect()
    }

    /// The whole tensors in a sharded buffer that holds every segment.
    pub(crate) fn unpack(&self, params: &[usize], buffer: Tensor<1>) -> Vec<AnyTensor> {
        if let [index] = params {
            return vec![AnyTensor::from(buffer).reshape(&self.catalog[*index].shape)];
        }
        let device = buffer.device();
        let dtype = buffer.dtype();
        let alignment = if has_cube_kernels(&device) { CUBE_ALIGNMENT } else { 1 };
        let mut cursors = self.cuts(params);
        let mut pieces = Vec::new();
        let mut views = Vec::new();
        let mut end = 0;
        for entry in params.iter().map(|index| (*index, &self.catalog[*index])) {
            let (index, entry) = entry;
            for (segment, cursor) in cursors[..self.segments].iter_mut().enumerate() {
                let len = self.range(index, segment).len();
                pieces.push(Piece { from: Some((0, *cursor)), len });
                *cursor += len;
            }
            pieces.push(Piece { from: None, len: entry.len().next_multiple_of(alignment) - entry.len() });
            views.push((end, Shape::from(entry.shape.clone())));
            end += entry.len().next_multiple_of(alignment);
        }
        pieces.retain(|piece| piece.len > 0);
        let pack = Pack { sources: vec![buffer.into()], pieces, keep: 0.0, scale: 1.0 };
        AnyTensor::views(&self.run(pack, dtype), views)
    }

    /// Packs into a new buffer.
    pub(crate) fn run(&self, pack: Pack, dtype: DType) -> Tensor<1> {
        pack.run(None, dtype, &self.catalog.device).0
    }
}

/// `[1, .., 1, len]`.
pub(crate) fn slice_shape(dimensions: usize, len: usize) -> Vec<usize> {
    std::iter::repeat_n(1, dimensions - 1).chain([len]).collect()
}

/// A rank for each of the `params`. They go, costliest first, to the rank that has least so far.
pub(crate) fn assign_evenly(
    params: impl Iterator<Item = usize>,
    cost: impl Fn(usize) -> usize,
    ranks: usize,
) -> BTreeMap<usize, usize> {
    let mut params = Vec::from_iter(params);
    params.sort_by_key(|index| std::cmp::Reverse(cost(*index)));
    let mut loads = vec![0; ranks];
    let assign = |index| {
        let lightest = (0..ranks).min_by_key(|rank| loads[*rank]).expect("at least one rank");
        loads[lightest] += cost(index);
        (index, lightest)
    };
    params.into_iter().map(assign).collect()
}

#[cfg(test)]
mod tests {
    use burn::module::Param;
    use burn::tensor::{Device, Distribution};
    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn model(sizes: impl IntoIterator<Item = usize>) -> (Vec<Param<Tensor<2>>>, Arc<Catalog>) {
        let device = Device::flex().autodiff();
        let param = |rows| Param::from_tensor(Tensor::random([rows, 3], Distribution::Default, &device));
        let model: Vec<_> = sizes.into_iter().map(param).collect();
        let catalog = Arc::new(Catalog::of(&model).unwrap());
        (model, catalog)
    }

    #[test]
    fn the_ranks_parts_join_into_the_whole_tensors() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..100 {
            let count = rng.random_range(1..6);
            let world_size = rng.random_range(1..9);
            let (model, catalog) = model((0..count).map(|_| rng.random_range(1..9)));
            let sliceable: Vec<bool> = (0..count).map(|_| rng.random()).collect();
            let params: Vec<_> = (0..count).rev().collect();
            let layouts: Vec<_> = (0..world_size)
                .map(|rank| Layout::sharded(catalog.clone(), rank, world_size, &sliceable))
                .collect();
            let whole = |index: usize| AnyTensor::from(model[index].val());
            let segment = |layout: &Layout| {
                layout.run(layout.pack_own(&params, |index| layout.own_part(index, whole(index))), DType::F32)
            };
            let joined =
                Tensor::cat(layouts.iter().map(segment).filter(|part| part.dims() != [0]).collect(), 0);
            let packed =
                layouts[0].run(layouts[0].pack_whole(&params, |index| Some(whole(index))), DType::F32);
            assert_eq!(joined.to_data(), packed.to_data());
            for (index, tensor) in params.iter().zip(layouts[0].unpack(&params, joined)) {
                assert_eq!(tensor.typed::<2>().to_data(), model[*index].to_data());
            }
        }
    }

    #[test]
    fn a_huge_parameter_is_balanced_by_slices_and_whole_ones_by_size() {
        let (_, catalog) = model([1000, 4, 3, 3, 2, 2, 2]);
        let layout = Layout::sharded(catalog, 0, 2, &[true, false, false, false, false, false, false]);
        assert_eq!(layout.cuts(&[0, 1, 2, 3, 4, 5, 6]), [0, 1524, 3048]);
    }
}
