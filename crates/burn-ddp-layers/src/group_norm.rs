//! Group norm.

use burn::nn::GroupNorm;
use burn::tensor::Tensor;

use crate::arguments::{Groups, RowNorm};
use crate::engine::{Choice, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::path::Reason;
use crate::shapes::require;

/// `module.forward(input)`, for an input of `[batch, channels, ..]`.
#[track_caller]
pub fn group_norm<const D: usize>(module: &GroupNorm, input: Tensor<D>) -> Tensor<D> {
    const LAYER: &str = "group_norm";
    let shape = input.dims();
    let dtype = input.dtype();
    let channels = module.num_channels;
    let shapes = [("input", &shape[..]), ("norm's [groups, channels]", &[module.num_groups, channels][..])];
    let fits =
        D >= 2 && shape[1] == channels && module.num_groups > 0 && channels.is_multiple_of(module.num_groups);
    require(fits, LAYER, shapes, "the input must have those channels, and the groups must divide them");
    let [gamma, beta] = if module.affine { [module.gamma.as_ref(), module.beta.as_ref()] } else { [None; 2] };
    let is_complete =
        |vector: Option<&Tensor<1>>| !module.affine || vector.is_some_and(|own| own.dims() == [channels]);
    let [of_gamma, of_beta] = [gamma, beta].map(|vector| vector.map(|vector| &**vector));
    let choice = Choice::new(Family::Norms, LAYER, &input).with(of_gamma).with(of_beta);
    let Some(engine) =
        choice.unless(!is_complete(of_gamma) || !is_complete(of_beta), Reason::Module).engine()
    else {
        return module.forward(input);
    };

    let options = (&input.device().without_autodiff(), dtype);
    let gamma = gamma.map_or_else(|| Tensor::ones([channels], options), |gamma| gamma.val());
    let beta = beta.map_or_else(|| Tensor::zeros([channels], options), |beta| beta.val());
    let node = Node::new([Input::new(input), Input::new(gamma), Input::new(beta)].map(Some));
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let groups = Groups {
        norm: RowNorm { centers: true, epsilon: module.epsilon },
        count: module.num_groups,
        members: channels / module.num_groups,
        area: shape[2..].iter().product(),
    };
    let y = run!(engine, group_norm::forward(groups, [0, 1, 2].map(|index| node.input(index).value())));
    node.finish(y, [true, true, false], move |dy, pass| {
        let inputs = [dy, pass.take(0), pass.take(1)];
        pass.give_all(run!(engine, group_norm::backward(groups, inputs)));
    })
}
