//! Linear layers on a GPU, where several that share an input are one node, and a residual joins the product.

use burn::nn::Linear;
use burn::nn::attention::MultiHeadAttention;
use burn::tensor::{Shape, Tensor};
use burn_ddp_kernels::{is_like_cuda, provided};

use crate::AttentionMask;
use crate::attention::Weighting;
use crate::cube::linear::{Each, MOST, Wanted};
use crate::cube::{self, Gpu};
use crate::dropout::probability;
use crate::engine::{Choice, Engine};
use crate::family::Family;
use crate::node::{Input, Node};

/// The node's inputs. Each layer's weight and bias follow.
const X: usize = 0;
const RESIDUAL: usize = 1;
const LAYERS: usize = 2;

/// The GPU, if [`project`] can serve this call: it takes no adapter, no weight of another dtype, and nothing empty.
pub(crate) fn plain_gpu<const D: usize>(choice: &Choice, module: &Linear, input: &Tensor<D>) -> Option<Gpu> {
    let Some(Engine::Cube(gpu)) = choice.peek() else { return None };
    let is_empty = input.dims().contains(&0) || module.weight.dims().contains(&0);
    let is_plain = provided::parts(&module.weight).1.is_none() && module.weight.dtype() == input.dtype();
    (is_plain && !is_empty).then_some(gpu)
}

/// The outputs of `modules` side by side, plus `residual`. The node has `N` inputs: two, and two for each module.
pub(crate) fn project<const D: usize, const N: usize>(
    gpu: Gpu,
    modules: &[&Linear],
    input: Tensor<D>,
    residual: Option<Tensor<D>>,
) -> Tensor<D> {
    let x_shape = input.shape();
    let weights: Each<Shape> = std::array::from_fn(|layer| Some(modules.get(layer)?.weight.shape()));
    let widths = weights.each_ref().map(|weight| Some(weight.as_ref()?[1]));
    let mut shape = x_shape.clone();
    shape[D - 1] = widths.iter().flatten().sum();

    let of_layers = modules.iter().flat_map(|module| {
        [
            Some(Input::without_adapter(&module.weight)),
            module.bias.as_ref().map(|bias| Input::new(bias.val())),
        ]
    });
    let mut inputs = [Some(Input::new(input)), residual.map(Input::new)].into_iter().chain(of_layers);
    let node = Node::<N>::new(std::array::from_fn(|_| inputs.next().expect("there are N inputs")));
    let value = |index: Option<usize>| node.optional(index?).map(Input::value);
    let [weight_places, bias_places] = [0, 1].map(places::<N>);
    let x = node.input(X).value();
    let y = cube::linear::forward(
        gpu,
        x,
        weight_places.map(value),
        bias_places.map(value),
        value(Some(RESIDUAL)),
        shape,
    );

    let wants = node.wanted();
    let is_wanted = |place: Option<usize>| place.is_some_and(|place| wants[place]);
    let wanted = Wanted {
        x: wants[X].then_some(x_shape),
        weights: std::array::from_fn(|layer| {
            weights[layer].clone().filter(|_| is_wanted(weight_places[layer]))
        }),
        biases: bias_places.map(is_wanted),
        widths,
    };
    let keep = std::array::from_fn(|index| match index {
        X => wanted.weights.iter().any(Option::is_some),
        _ => wants[X] && weight_places.contains(&Some(index)),
    });
    node.finish(y, keep, move |dy, pass| {
        let weights = weight_places.map(|place| pass.optional(place?));
        let gradients = cube::linear::backward(gpu, dy.clone(), pass.optional(X), weights, wanted);
        if wants[RESIDUAL] {
            pass.give(RESIDUAL, dy);
        }
        let places = [Some(X)].into_iter().chain(weight_places).chain(bias_places);
        for (place, gradient) in places.zip(gradients).filter_map(|(place, gradient)| place.zip(gradient)) {
            pass.give(place, gradient);
        }
    })
}

/// Where each layer's weight is among a node's `N` inputs, or with an `offset` of 1 its bias.
fn places<const N: usize>(offset: usize) -> Each<usize> {
    std::array::from_fn(|layer| Some(LAYERS + 2 * layer + offset).filter(|place| *place < N))
}

/// The attention's context before its output layer, as two nodes. `None` if a GPU cannot serve both.
#[track_caller]
pub(crate) fn attend(
    module: &MultiHeadAttention,
    input: &Tensor<3>,
    mask: &AttentionMask,
) -> Option<Tensor<3>> {
    let modules: [_; MOST] = [&module.query, &module.key, &module.value];
    let attention = Choice::new(Family::Attention, mask.layer(), input).multiplying();
    let Some(Engine::Cube(for_attention)) = attention.peek() else { return None };
    let choices = modules.map(|module| crate::linear::choose(module, input));
    let [gpu, for_key, for_value] =
        std::array::from_fn(|layer| plain_gpu(&choices[layer], modules[layer], input));
    let heads = module.n_heads;
    let is_even = modules.iter().all(|layer| layer.weight.dims()[1] == heads * module.d_k);
    // Other runtimes cannot bind a buffer at just any offset.
    let takes_offsets = is_like_cuda(&input.device());
    let gpu = gpu.and(for_key).and(for_value).filter(|_| is_even && takes_offsets)?;
    for choice in choices.into_iter().chain([attention]) {
        choice.engine();
    }

    let [batch, positions, _] = input.dims();
    let weighting =
        Weighting::new(mask.spans(batch, positions, positions), probability(&module.dropout), input);
    let node = Node::new([Some(Input::new(project::<3, { LAYERS + 2 * MOST }>(
        gpu,
        &modules,
        input.clone(),
        None,
    )))]);
    let context = cube::attention::forward_joined(for_attention, &weighting, node.input(0).value(), heads);
    Some(node.finish(context, [true], move |dy, pass| {
        let joined = pass.take(0);
        pass.give(0, cube::attention::backward_joined(for_attention, &weighting, dy, joined, heads));
    }))
}
