//! The sum of several small f32 tensors, as one launch of one team.

use burn::tensor::{DType, Shape, Tensor};
use cubecl::prelude::*;

use super::team::{self, Team};
use super::{CubeTensor, allocate, flat_arg, queue, sources_per_launch};

#[cube(launch)]
fn add_up(parts: &Sequence<Box<[f32]>>, total: &mut [f32], #[comptime] team: Team) {
    let mut sum = 0.0f32;
    #[unroll]
    for index in 0..parts.len() {
        for at in range_stepped(team::unit(), parts[index].len(), comptime![team.units]) {
            sum += parts[index][at];
        }
    }
    let sum = team::sum::<Const<1>>(Vector::new(sum), team);
    if UNIT_POS == 0 {
        total[0] = sum;
    }
}

/// There must be at least one part.
pub(crate) fn of(parts: Vec<Tensor<1>>) -> Tensor<1> {
    let inputs = parts.into_iter().map(Tensor::into_dispatch).collect();
    let outputs = vec![(Shape::new([1]), DType::F32)];
    Tensor::from_dispatch(queue("burn_ddp_total", inputs, outputs, |parts| vec![launch(&parts)]).remove(0))
}

fn launch(parts: &[CubeTensor]) -> CubeTensor {
    let most = sources_per_launch(&parts[0].client);
    if parts.len() > most {
        return launch(&Vec::from_iter(parts.chunks(most).map(launch)));
    }
    let total = allocate(&parts[0], 1, DType::F32);
    let team = Team::new(&total.client, 512, 1);
    let (count, dim) = team.grid(&total.client, 1);
    let arguments = SequenceArg { values: parts.iter().map(flat_arg).collect() };
    add_up::launch(&total.client, count, dim, arguments, flat_arg(&total), team);
    total
}
