//! Linear layers on a GPU, where several that share an input are one node, and a residual joins the product.

use burn::nn::{Linear, RotaryEncoding, SwiGlu};
use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::{AnyTensor, is_like_cuda};

use crate::AttentionMask;
use crate::arguments::{Pairing, Weighting};
use crate::attention;
use crate::cube::attention::Arrangement;
use crate::cube::linear::{Each, MOST, Wanted};
use crate::cube::{self, Gpu};
use crate::engine::{Choice, Engine};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::provided;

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
            if is_wanted(weight_places[layer]) { weights[layer].clone() } else { None }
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

/// The GPU, if it can give the outputs of `modules` side by side. It then records their calls.
#[track_caller]
fn joining_gpu<const D: usize>(modules: &[&Linear], input: &Tensor<D>) -> Option<Gpu> {
    // Other runtimes cannot bind a buffer at just any offset.
    if !is_like_cuda(&input.device()) {
        return None;
    }
    let choices = Vec::from_iter(modules.iter().map(|module| Choice::of_linear(module, input)));
    let gpus = choices.iter().zip(modules).map(|(choice, module)| plain_gpu(choice, module, input));
    let gpu = gpus.reduce(Option::and)??;
    choices.into_iter().for_each(|choice| _ = choice.engine());
    Some(gpu)
}

/// `module.forward(input)`, as one product and one kernel. `None` if a GPU cannot serve both.
#[track_caller]
pub(crate) fn swiglu<const D: usize>(module: &SwiGlu, input: &Tensor<D>) -> Option<Tensor<D>> {
    let modules = [&module.linear_inner, &module.linear_outer];
    let gate = Choice::new(Family::Activations, "silu_mul", input);
    if gate.peek().is_none() || modules[0].weight.dims() != modules[1].weight.dims() {
        return None;
    }
    let joined =
        project::<D, { LAYERS + 2 * 2 }>(joining_gpu(&modules, input)?, &modules, input.clone(), None);
    gate.engine();
    let node = Node::new([Some(Input::new(joined))]);
    let y = cube::activation::gate_joined(node.input(0).value());
    Some(node.finish(y, [true], |dy, pass| {
        let joined = pass.take(0);
        pass.give(0, cube::activation::gate_joined_backward(dy, joined));
    }))
}

/// An attention's context, `[batch, positions, heads * width]`, with its query, key and value in one tensor
/// throughout. `None` if a GPU cannot serve every part.
///
/// `rotary` has a row for each token of the batch.
#[track_caller]
pub(crate) fn attend(
    modules: [&Linear; MOST],
    width: usize,
    rotary: Option<&RotaryEncoding>,
    input: &Tensor<3>,
    mask: &AttentionMask,
    dropout: f64,
) -> Option<Tensor<3>> {
    let choice = Choice::new(Family::Attention, mask.layer(), input).multiplying();
    let Some(Engine::Cube(for_attention)) = choice.peek() else { return None };
    let rotary = rotary.map(|rotary| (crate::rotary::choose(rotary, input), rotary));
    let [queries, keys, values] = modules.map(|module| module.weight.dims()[1]);
    let fits = width > 0 && keys.is_multiple_of(width) && queries.is_multiple_of(keys) && values == keys;
    if !fits || rotary.as_ref().is_some_and(|(choice, _)| choice.peek().is_none()) {
        return None;
    }
    attention::check_dropout(mask.layer(), dropout);
    let mut joined =
        project::<3, { LAYERS + 2 * MOST }>(joining_gpu(&modules, input)?, &modules, input.clone(), None);
    if let Some((choice, rotary)) = rotary {
        choice.engine();
        joined = turn_first((queries + keys) / width, rotary, joined);
    }
    let [batch, positions, _] = input.dims();
    let weighting = Weighting::new(mask.spans(batch, positions, positions), dropout, input);
    let arrangement = Arrangement::Joined { heads: queries / width, key_heads: keys / width, width };
    let node = Node::new([Some(Input::new(joined)), None, None]);
    Some(attention::on_gpu(choice, for_attention, weighting, arrangement, node))
}

/// Turns the first `heads` of each token, which are the query's and the key's.
fn turn_first(heads: usize, rotary: &RotaryEncoding, joined: Tensor<3>) -> Tensor<3> {
    let shape @ [.., columns] = joined.dims();
    let table = rotary.freq_complex.clone().without_autodiff().cast(DType::F32);
    let [tokens, width, _] = table.dims();
    let turn = move |x: AnyTensor, direction: f32| {
        let x = x.reshape(&[1, tokens, columns / width, width]).typed();
        AnyTensor::from(cube::rotary::turn_first(heads, x, table.clone(), Pairing::Halves, direction))
            .reshape(&shape)
    };
    let node = Node::new([Some(Input::new(joined))]);
    let y = turn(node.input(0).value(), 1.0);
    node.finish(y, [false], move |dy, pass| pass.give(0, turn(dy, -1.0)))
}
