//! The images and weights that a convolution reads. Those in bf16 are paired or widened a patch at a time, while that is in cache.

use std::ops::Range;

use half::bf16;

use crate::cpu::buffer::Scratch;
use crate::cpu::matrix::{Mat, MatMut, copy};
use crate::cpu::pairs::RowPairs;
use crate::cpu::product::Ahead;
use crate::cpu::simd::{Isa, vectorized};

/// Some planes, and the same pixels of each.
pub(super) type Region = (Range<usize>, Range<usize>);

/// A row for each plane.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Floats(Mat<'a>),
    Halves(Mat<'a, bf16>),
    Pairs(RowPairs<'a>),
}

pub(super) fn planes<T>(values: &[T], area: usize) -> Mat<'_, T> {
    Mat::new(values, [values.len() / area, area], area)
}

impl<'a> Source<'a> {
    pub(super) fn read(self, isa: Isa, (planes, pixels): Region, scratch: &'a mut Scratch) -> Mat<'a> {
        match self {
            Self::Floats(values) => values.block(planes, pixels),
            Self::Halves(values) => {
                let shape = [planes.len(), pixels.len()];
                let widened = scratch.room(shape[0] * shape[1]);
                vectorized!(isa, copy(values.block(planes, pixels), MatMut::new(widened, shape, shape[1])));
                Mat::new(widened, shape, shape[1])
            }
            Self::Pairs(pairs) => pairs.block(isa, planes, pixels, scratch),
        }
    }

    pub(super) fn prefetch(self, (planes, pixels): Region, ahead: &mut Ahead) {
        match self {
            Self::Floats(values) => ahead.add(values.block(planes, pixels)),
            Self::Halves(values) => ahead.add(values.block(planes, pixels)),
            Self::Pairs(pairs) => ahead.add(pairs.source_of(planes, pixels)),
        }
    }
}
