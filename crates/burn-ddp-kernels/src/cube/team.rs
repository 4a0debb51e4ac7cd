//! Reductions over a *team*: the units of a cube, or of one plane, that work on the same rows.

use cubecl::ir::features::Plane;
use cubecl::prelude::*;

/// The most units in a team. Each can then have 128 registers.
const MOST_UNITS: usize = 512;
/// CubeCL's CPU runtime gives each unit a thread.
const MOST_THREADS: usize = 4;
/// Teams of one plane share a cube, where a plane has a barrier of its own.
const PLANES_PER_CUBE: usize = 4;

/// Its units lie along a cube's x. All three numbers are powers of two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Team {
    pub units: usize,
    /// How many reductions run side by side. Unit `u` takes part in number `u % lanes`.
    pub lanes: usize,
    /// The units that can exchange values without shared memory.
    plane: usize,
}

impl Team {
    /// A team with as near to this many `units` and `lanes` as the device allows.
    pub fn new(client: &Client, units: usize, lanes: usize) -> Self {
        let properties = client.properties();
        let hardware = &properties.hardware;
        let has_planes = properties.features.plane.contains(Plane::Ops)
            && hardware.plane_size_min == hardware.plane_size_max;
        let plane = if has_planes { hardware.plane_size_max as usize } else { 1 };
        let most = if hardware.num_cpu_cores.is_some() { MOST_THREADS } else { MOST_UNITS };
        let most = 1 << most.min(hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize).ilog2();
        let units = units.next_power_of_two().clamp(plane, most);
        Self { units, lanes: lanes.next_power_of_two().min(units), plane }
    }

    /// For one row of `width` elements.
    pub fn for_row(client: &Client, width: usize) -> Self {
        const ELEMENTS_PER_UNIT: usize = 16;
        Self::new(client, width.div_ceil(ELEMENTS_PER_UNIT), 1)
    }

    /// A grid of at least this many teams. Kernels check their [`position`].
    pub fn grid(self, client: &Client, teams: usize) -> (CubeCount, CubeDim) {
        // In WGSL a plane's barrier is that of the whole cube, which a team that has left would never reach.
        let has_own_barrier = client.properties().features.plane.contains(Plane::Sync);
        let shares = self.plane > 1 && self.units == self.plane && has_own_barrier;
        let dim = CubeDim::new_2d(self.units as u32, if shares { PLANES_PER_CUBE as u32 } else { 1 });
        (cubecl::calculate_cube_count_elemwise(client, teams * self.units, dim), dim)
    }

    /// The units in each lane.
    pub fn depth(self) -> usize {
        self.units / self.lanes
    }

    /// The units whose values plane operations bring together.
    fn group(self) -> usize {
        self.plane.max(self.lanes)
    }
}

/// A grid of at least one unit for each of `items`.
pub fn unit_each(client: &Client, items: usize) -> (CubeCount, CubeDim) {
    let dim = CubeDim::new(client, items);
    (cubecl::calculate_cube_count_elemwise(client, items, dim), dim)
}

/// The number of this unit's team.
#[cube]
pub fn position() -> usize {
    CUBE_POS * CUBE_DIM_Y as usize + UNIT_POS_Y as usize
}

/// The number of this unit in its team.
#[cube]
pub fn unit() -> usize {
    UNIT_POS_X as usize
}

#[cube]
fn combine<N: Size>(
    first: Vector<f32, N>,
    second: Vector<f32, N>,
    #[comptime] largest: bool,
) -> Vector<f32, N> {
    if largest { max(first, second) } else { first + second }
}

/// Joins the values of `count` neighbouring units of each lane, which must be in one plane.
#[cube]
fn shuffle<N: Size>(
    own: Vector<f32, N>,
    #[comptime] lanes: usize,
    #[comptime] count: usize,
    #[comptime] largest: bool,
) -> Vector<f32, N> {
    let mut value = own;
    if comptime![count > 1] {
        // A shuffle takes in only the units that are running together.
        sync_plane();
        #[unroll]
        for round in 0..comptime![count.ilog2() as usize] {
            value =
                combine::<N>(value, plane_shuffle_xor(value, comptime![(lanes << round) as u32]), largest);
        }
    }
    value
}

/// Every unit must call it. All the units of a lane get the same bits.
#[cube]
fn reduce<N: Size>(own: Vector<f32, N>, #[comptime] team: Team, #[comptime] largest: bool) -> Vector<f32, N> {
    let lanes = comptime![team.lanes];
    let group = comptime![team.group()];
    let groups = comptime![team.units / group];
    let mut value = shuffle::<N>(own, lanes, comptime![group / lanes], largest);
    if comptime![groups > 1] {
        let mut shared = Shared::<[Vector<f32, N>]>::new_slice(comptime![groups * lanes]);
        if unit() % group < lanes {
            shared[unit() / group * lanes + unit() % lanes] = value;
        }
        sync_cube();
        // Reading every group's value would fill a unit's registers, so neighbours share that work.
        let readers = comptime![groups.min(group / lanes)];
        let first = unit() % comptime![readers * lanes];
        value = shared[first];
        #[unroll]
        for turn in 1..comptime![groups / readers] {
            value = combine::<N>(value, shared[first + turn * readers * lanes], largest);
        }
        value = shuffle::<N>(value, lanes, readers, largest);
        // The next use of this memory must not start before everyone has read it.
        sync_cube();
    }
    value
}

/// The sum of the vectors of this unit's lane.
#[cube]
pub fn sum_lane<N: Size>(own: Vector<f32, N>, #[comptime] team: Team) -> Vector<f32, N> {
    reduce::<N>(own, team, false)
}

#[cube]
fn reduce_elements<N: Size>(own: Vector<f32, N>, #[comptime] team: Team, #[comptime] largest: bool) -> f32 {
    let mut value = Vector::<f32, Const<1>>::new(own.extract(0usize));
    #[unroll]
    for index in 1..N::value() {
        value = combine::<Const<1>>(value, Vector::new(own.extract(index)), largest);
    }
    reduce::<Const<1>>(value, team, largest).extract(0usize)
}

/// The sum of all elements of all units' vectors, in a team of one lane.
#[cube]
pub fn sum<N: Size>(own: Vector<f32, N>, #[comptime] team: Team) -> f32 {
    reduce_elements::<N>(own, team, false)
}

/// The largest element of all units' vectors, in a team of one lane.
#[cube]
pub fn largest<N: Size>(own: Vector<f32, N>, #[comptime] team: Team) -> f32 {
    reduce_elements::<N>(own, team, true)
}
