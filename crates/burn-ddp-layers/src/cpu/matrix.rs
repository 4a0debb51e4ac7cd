//! Matrices as views of a slice, and copies between them.
#![allow(unsafe_code, reason = "blocks of columns interleave in memory, which slices cannot express")]

use std::marker::PhantomData;
use std::ops::Range;

use burn::tensor::DType;

use super::buffer::{Slot, Target};
use super::float::Float;
use super::simd::{self, Vector};

#[derive(Debug, Clone, Copy)]
pub(super) struct Mat<'a, T = f32> {
    pub(super) values: &'a [T],
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) row_stride: usize,
    pub(super) col_stride: usize,
}

impl<'a, T> Mat<'a, T> {
    /// Rows that start `stride` apart.
    #[inline(always)]
    pub(super) fn new(values: &'a [T], [rows, cols]: [usize; 2], stride: usize) -> Self {
        Self { values, rows, cols, row_stride: stride, col_stride: 1 }
    }

    #[inline(always)]
    pub(super) fn transposed(self) -> Self {
        let Self { values, rows, cols, row_stride, col_stride } = self;
        Self { values, rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride }
    }

    #[inline(always)]
    pub(super) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let start = (rows.start * self.row_stride + cols.start * self.col_stride).min(self.values.len());
        Self { values: &self.values[start..], rows: rows.len(), cols: cols.len(), ..self }
    }

    /// The columns must be adjacent in memory.
    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &'a [T] {
        debug_assert!(self.col_stride == 1 || self.cols <= 1);
        &self.values[row * self.row_stride..][..self.cols]
    }
}

/// A writable matrix whose columns are adjacent. Its blocks can go to different threads.
///
/// It can also be read unless `T` is a slot.
pub(super) struct MatMut<'a, T: Target = Slot> {
    start: *mut T,
    rows: usize,
    cols: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: like the slice that it was made from, it is the only way to its elements.
unsafe impl<T: Target + Send> Send for MatMut<'_, T> {}

impl<'a, T: Float> MatMut<'a, Slot<T>> {
    /// A view of `values`, which need not have been written yet.
    #[inline(always)]
    pub(super) fn new(values: &'a mut [impl Target<Value = T>], shape: [usize; 2], stride: usize) -> Self {
        let MatMut { start, rows, cols, stride, .. } = MatMut::of(values, shape, stride);
        Self { start: start.cast(), rows, cols, stride, borrow: PhantomData }
    }

    /// Itself, if it is of f32.
    #[inline(always)]
    pub(super) fn in_f32(&mut self) -> Option<MatMut<'_>> {
        let Self { start, rows, cols, stride, .. } = *self;
        (T::dtype() == DType::F32).then_some(MatMut {
            start: start.cast(),
            rows,
            cols,
            stride,
            borrow: PhantomData,
        })
    }
}

impl<'a, T: Target> MatMut<'a, T> {
    #[inline(always)]
    pub(super) fn of(values: &'a mut [T], [rows, cols]: [usize; 2], stride: usize) -> Self {
        assert!(cols <= stride && (rows == 0 || (rows - 1) * stride + cols <= values.len()));
        Self { start: values.as_mut_ptr(), rows, cols, stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub(super) fn shape(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    /// Its first element, and the distance between rows.
    #[inline(always)]
    pub(super) fn raw(&mut self) -> (*mut T::Value, usize) {
        (self.start.cast(), self.stride)
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        // SAFETY: the row lies within the view, which stays borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    #[inline(always)]
    pub(super) fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatMut<'_, T> {
        // SAFETY: this view stays borrowed for as long as the block lives.
        unsafe { self.alias(rows, cols) }
    }

    /// Cuts it into blocks of at most this many rows and columns, in reading order, each with its ranges.
    pub(super) fn into_blocks(
        self,
        [height, width]: [usize; 2],
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>, Self)> {
        let cols = self.cols;
        let ranges = ranges(self.rows, height)
            .flat_map(move |rows| ranges(cols, width).map(move |cols| (rows.clone(), cols)));
        // SAFETY: the blocks do not overlap, and this view is used for nothing else.
        ranges.map(move |(rows, cols)| (rows.clone(), cols.clone(), unsafe { self.alias(rows, cols) }))
    }

    /// # Safety
    /// While the result lives, no other view of its elements may be used.
    #[inline(always)]
    unsafe fn alias(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let start = self.start.wrapping_add(rows.start * self.stride + cols.start);
        Self { start, rows: rows.len(), cols: cols.len(), stride: self.stride, borrow: PhantomData }
    }
}

/// `0..len` in pieces of at most `size`.
#[inline(always)]
pub(super) fn ranges(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = size.max(1);
    (0..len).step_by(size).map(move |start| start..len.min(start.saturating_add(size)))
}

/// The size that cuts `len` into even pieces of about `most` at most, as a multiple of `unit`.
pub(super) fn even_size(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most.max(1)).max(1)).max(1).next_multiple_of(unit)
}

/// Copies between matrices of one shape, whatever their types and the strides of `from`.
#[inline(always)]
pub(super) fn copy<V: Vector>(from: Mat<impl Float>, mut to: MatMut<Slot<impl Float>>) {
    assert_eq!([from.rows, from.cols], to.shape());
    if from.col_stride == 1 {
        for row in 0..from.rows {
            simd::copy::<V>(from.row(row), to.row(row));
        }
    } else if from.row_stride == 1 && from.rows > 1 {
        transpose::<V, _, _>(from.transposed(), to);
    } else {
        for row in 0..from.rows {
            for (col, value) in to.row(row).iter_mut().enumerate() {
                value.set(Float::narrow(from.values[row * from.row_stride + col * from.col_stride].widen()));
            }
        }
    }
}

/// Works in squares of one vector's width, which are turned in registers.
#[inline(always)]
fn transpose<V: Vector, A: Float, B: Float>(from: Mat<A>, mut to: MatMut<Slot<B>>) {
    if from.rows == 0 || from.cols == 0 {
        return;
    }
    assert!((from.rows - 1) * from.row_stride + from.cols <= from.values.len());
    assert_eq!([from.cols, from.rows], to.shape());
    let (start, stride) = to.raw();
    let is_in_f32 = [A::dtype(), B::dtype()] == [DType::F32; 2];
    // Rows that lie far apart compete for a few cache sets, so those are finished before the next ones start.
    let follows_target = stride * size_of::<B>() > from.row_stride * size_of::<A>();
    let [slow, fast] = if follows_target { [from.cols, from.rows] } else { [from.rows, from.cols] };
    for outer in V::starts(slow) {
        for inner in V::starts(fast) {
            let [top, left] = if follows_target { [inner, outer] } else { [outer, inner] };
            // A last square overlaps the one before it if it can, since whole ones are much quicker.
            let top = top.min(from.rows.saturating_sub(V::LANES));
            let left = left.min(from.cols.saturating_sub(V::LANES));
            let height = V::LANES.min(from.rows - top);
            let width = V::LANES.min(from.cols - left);
            // SAFETY: the square's corners lie within both matrices, whose extents were checked above.
            unsafe {
                let source = (from.values.as_ptr().add(top * from.row_stride + left), from.row_stride);
                let target = (start.add(left * stride + top).cast::<Slot<B>>(), stride);
                if height < V::LANES || width < V::LANES {
                    transpose_square::<V>(source, target, height, width);
                } else if !(is_in_f32
                    && V::transpose_square((source.0.cast(), source.1), (target.0.cast(), stride)))
                {
                    // With constants for sizes, this call compiles without a branch.
                    transpose_square::<V>(source, target, V::LANES, V::LANES);
                }
            }
        }
    }
}

/// # Safety
/// `height` rows of `width` must be readable at the source's pointer and stride, and `width` rows of
/// `height` writable at the target's.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds keep the square in registers")]
unsafe fn transpose_square<V: Vector>(
    (from, from_stride): (*const impl Float, usize),
    (to, to_stride): (*mut Slot<impl Float>, usize),
    height: usize,
    width: usize,
) {
    const MOST_LANES: usize = 16;
    let mut square = [V::zero(); MOST_LANES];
    for row in 0..V::LANES {
        if row < height {
            // SAFETY: the caller vouches for this row.
            square[row] = V::read(unsafe { std::slice::from_raw_parts(from.add(row * from_stride), width) });
        }
    }
    for _ in 0..V::LANES.ilog2() {
        let before = square;
        for row in 0..V::LANES / 2 {
            (square[2 * row], square[2 * row + 1]) = before[row].zip(before[row + V::LANES / 2]);
        }
    }
    for row in 0..V::LANES {
        if row < width {
            // SAFETY: the caller vouches for this row.
            square[row].write(unsafe { std::slice::from_raw_parts_mut(to.add(row * to_stride), height) });
        }
    }
}
