//! The products of PowerSGD, on the host. Their sums have a fixed order, so every processor gives the same bits.
//!
//! A matrix is stored by rows. A *factor* is a few vectors, one after another. A left factor's vectors have an element
//! for each row, and a right factor's for each column.

use super::widest;

/// Independent partial sums, which let the compiler vectorise a sum without reordering it.
const LANES: usize = 32;
/// A vector that keeps less of its length after the earlier ones are taken out of it has no direction of its own.
const LEAST_REMAINDER: f64 = 1e-12;

/// The left factor `matrix · right`.
pub fn times_right(matrix: &[f32], columns: usize, right: &[f32]) -> Vec<f32> {
    let rows = matrix.len() / columns;
    let mut left = vec![0.0; rows * (right.len() / columns)];
    widest(
        #[inline(always)]
        || {
            for (row, values) in matrix.chunks_exact(columns).enumerate() {
                for (number, vector) in right.chunks_exact(columns).enumerate() {
                    left[number * rows + row] = dot(values, vector);
                }
            }
        },
    );
    left
}

/// The right factor `matrixᵀ · left`.
pub fn times_left(matrix: &[f32], columns: usize, left: &[f32]) -> Vec<f32> {
    let rows = matrix.len() / columns;
    let mut right = vec![0.0; columns * (left.len() / rows)];
    widest(
        #[inline(always)]
        || {
            for (row, values) in matrix.chunks_exact(columns).enumerate() {
                for (number, vector) in right.chunks_exact_mut(columns).enumerate() {
                    add_scaled(vector, left[number * rows + row], values);
                }
            }
        },
    );
    right
}

/// Sets `matrix` to `left · rightᵀ`.
pub fn set_product(matrix: &mut [f32], columns: usize, left: &[f32], right: &[f32]) {
    add_product::<true>(matrix, columns, left, right);
}

/// Subtracts `left · rightᵀ` from `matrix`.
pub fn subtract_product(matrix: &mut [f32], columns: usize, left: &[f32], right: &[f32]) {
    add_product::<false>(matrix, columns, &Vec::from_iter(left.iter().map(|value| -value)), right);
}

fn add_product<const CLEARS: bool>(matrix: &mut [f32], columns: usize, left: &[f32], right: &[f32]) {
    let rows = matrix.len() / columns;
    widest(
        #[inline(always)]
        || {
            for (row, values) in matrix.chunks_exact_mut(columns).enumerate() {
                if CLEARS {
                    values.fill(0.0);
                }
                for (number, vector) in right.chunks_exact(columns).enumerate() {
                    add_scaled(values, left[number * rows + row], vector);
                }
            }
        },
    );
}

/// Makes a factor's vectors of `len` elements orthonormal, by Gram and Schmidt's method. One that has no direction of
/// its own becomes zero.
pub fn orthonormalize(factor: &mut [f32], len: usize) {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut done = Vec::<Vec<f64>>::new();
    for vector in factor.chunks_exact_mut(len) {
        let mut wide: Vec<_> = vector.iter().copied().map(f64::from).collect();
        let before = dot(&wide, &wide).sqrt();
        // A second pass removes what the rounding of the first has left.
        for earlier in done.iter().chain(&done) {
            let share = dot(&wide, earlier);
            wide.iter_mut().zip(earlier).for_each(|(value, earlier)| *value -= share * earlier);
        }
        let after = dot(&wide, &wide).sqrt();
        let scale = if after <= LEAST_REMAINDER * before { 0.0 } else { 1.0 / after };
        wide.iter_mut().for_each(|value| *value *= scale);
        vector.iter_mut().zip(&wide).for_each(|(narrow, value)| *narrow = *value as f32);
        done.push(wide);
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_blocks, a_tail) = a.as_chunks::<LANES>();
    let (b_blocks, b_tail) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

#[inline(always)]
fn add_scaled(target: &mut [f32], scale: f32, values: &[f32]) {
    for (target, value) in target.iter_mut().zip(values) {
        *target += scale * value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_of_low_rank_comes_back_whole_even_with_vectors_to_spare() {
        let wave =
            |len: usize, seed: usize| Vec::from_iter((0..len).map(|at| ((at * at + seed) as f32).sin()));
        for (rows, columns, rank, spare) in [(9, 70, 2, 0), (40, 33, 1, 3), (6, 6, 0, 2)] {
            let mut matrix = vec![f32::NAN; rows * columns];
            set_product(&mut matrix, columns, &wave(rows * rank, 1), &wave(columns * rank, 2));
            let mut left = times_right(&matrix, columns, &wave(columns * (rank + spare), 3));
            orthonormalize(&mut left, rows);
            let right = times_left(&matrix, columns, &left);
            subtract_product(&mut matrix, columns, &left, &right);
            assert!(matrix.iter().all(|rest| rest.abs() < 1e-4), "{rows} by {columns}: {matrix:?}");
        }
    }
}
