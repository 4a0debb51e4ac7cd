//! Work down the columns of a matrix. A team takes one *tile* of columns, over one *lot* of rows.

use burn::tensor::DType;
use burn_ddp_kernels::cube::buffer::{allocate_shaped, vector_size};
use burn_ddp_kernels::cube::team::{self, Team};
use burn_ddp_kernels::cube::{CubeTensor, element, flat_arg};
use cubecl::prelude::*;

use super::layout::{pitch, sizes};

const UNITS: usize = 512;
/// Eight vectors fill a line of the cache.
const WIDEST_TILE: usize = 8;
/// Two for each multiprocessor of a large GPU. It is fixed, so that sums round alike on all.
const ENOUGH_TEAMS: usize = 264;

/// How a matrix is divided, as a kernel sees it.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
pub(super) struct Tiling {
    pub(super) rows: usize,
    /// The vectors in a row.
    pub(super) vectors: usize,
    pub(super) tiles: usize,
    pub(super) lots: usize,
    /// The rows in each lot but the last.
    pub(super) share: usize,
}

/// One unit's part in a [`Tiling`].
#[derive(CubeType, Clone, Copy)]
pub(super) struct Part {
    pub(super) lot: usize,
    /// Its column, in vectors. A unit past the last column repeats that one, so that it can take part in its team's
    /// sums.
    pub(super) column: usize,
    /// False for a unit past the last column.
    pub(super) is_inside: bool,
    /// Its place among the units that have this column.
    pub(super) turn: usize,
    /// It takes every `team.depth()`th row from `first` to `end`.
    pub(super) first: usize,
    pub(super) end: usize,
}

#[cube]
impl Tiling {
    pub(super) fn part(&self, #[comptime] team: Team) -> Part {
        let lanes = comptime![team.lanes];
        let lot = team::position() / self.tiles;
        let column = team::position() % self.tiles * lanes + team::unit() % lanes;
        let turn = team::unit() / lanes;
        Part {
            lot,
            column: min(column, self.vectors - 1),
            is_inside: column < self.vectors && lot < self.lots,
            turn,
            first: lot * self.share + turn,
            end: min((lot + 1) * self.share, self.rows),
        }
    }
}

/// How a matrix is divided, as its launch sees it.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    pub(super) team: Team,
    pub(super) vector: usize,
    tiling: Tiling,
}

impl Columns {
    /// For matrices of one shape, which kernels take together.
    pub(super) fn new(matrices: &[&CubeTensor]) -> Self {
        Self::with_tiles_of(WIDEST_TILE, matrices)
    }

    fn with_tiles_of(lanes: usize, matrices: &[&CubeTensor]) -> Self {
        let [rows, width] = sizes(matrices[0]);
        let vector = vector_size(matrices.iter().copied());
        let vectors = width / vector;
        let team = Team::new(&matrices[0].client, UNITS, vectors.min(lanes));
        let tiles = vectors.div_ceil(team.lanes);
        let share = rows.div_ceil(ENOUGH_TEAMS.div_ceil(tiles)).max(2 * team.depth());
        Self { team, vector, tiling: Tiling { rows, vectors, tiles, lots: rows.div_ceil(share), share } }
    }

    fn in_lots_of(self, share: usize) -> Self {
        Self { tiling: Tiling { lots: self.tiling.rows.div_ceil(share), share, ..self.tiling }, ..self }
    }

    pub(super) fn lots(self) -> usize {
        self.tiling.lots
    }

    /// A team for each tile of the first `lots`.
    pub(super) fn grid(self, client: &Client, lots: usize) -> (CubeCount, CubeDim) {
        self.team.grid(client, lots * self.tiling.tiles)
    }

    pub(super) fn argument(self) -> TilingLaunch {
        let Tiling { rows, vectors, tiles, lots, share } = self.tiling;
        TilingLaunch::new(rows, vectors, tiles, lots, share)
    }
}

#[cube(launch)]
fn sum_columns<I: Float, O: Float, N: Size>(
    matrix: &[Vector<I, N>],
    sums: &mut [Vector<O, N>],
    tiling: &Tiling,
    pitch: usize,
    scale: f32,
    #[comptime] team: Team,
    #[define(I, O)] _dtypes: [ElemType; 2],
) {
    let part = tiling.part(team);
    let mut sum = Vector::<f32, N>::new(0.0f32);
    for row in range_stepped(part.first, part.end, comptime![team.depth()]) {
        sum += Vector::cast_from(matrix[row * pitch + part.column]);
    }
    let sum = team::sum_lane::<N>(sum, team);
    if part.is_inside && part.turn == 0 {
        sums[part.lot * tiling.vectors + part.column] = Vector::cast_from(sum * Vector::new(scale));
    }
}

/// Writes each lot's sums, times `scale`, to a row of `sums`.
fn launch(columns: Columns, matrix: &CubeTensor, scale: f32, sums: &CubeTensor) {
    let (count, dim) = columns.grid(&matrix.client, columns.lots());
    sum_columns::launch(
        &matrix.client,
        count,
        dim,
        columns.vector,
        flat_arg(matrix),
        flat_arg(sums),
        columns.argument(),
        pitch(matrix, columns.vector),
        scale,
        columns.team,
        [matrix.dtype, sums.dtype].map(element),
    );
}

/// Writes the sum of each column of `matrix` to `sums`.
pub(super) fn sum(matrix: &CubeTensor, sums: &CubeTensor) {
    /// With narrow tiles, a wide matrix has enough teams to be summed in one launch.
    const NARROW_TILE: usize = 2;
    const MOST_ROWS_PER_UNIT: usize = 32;
    let [rows, width] = sizes(matrix);
    let narrow = Columns::with_tiles_of(NARROW_TILE, &[matrix, sums]);
    let wide = Columns::new(&[matrix]);
    if rows <= MOST_ROWS_PER_UNIT * narrow.team.depth() || wide.lots() == 1 {
        return launch(narrow.in_lots_of(rows), matrix, 1.0, sums);
    }
    let parts = allocate_shaped(matrix, &[wide.lots(), width], DType::F32);
    launch(wide, matrix, 1.0, &parts);
    sum(&parts, sums);
}

/// Writes the mean of each run of `share` rows of `matrix` to a row of `means`.
pub(super) fn average(matrix: &CubeTensor, share: usize, means: &CubeTensor) {
    launch(Columns::new(&[matrix, means]).in_lots_of(share), matrix, 1.0 / share as f32, means);
}
