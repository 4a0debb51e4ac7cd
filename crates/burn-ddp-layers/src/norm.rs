//! Layer norm and RMS norm.

use burn::module::{Content, DisplaySettings, ModuleDisplay, Param};
use burn::nn::{LayerNorm, RmsNorm};
use burn::tensor::Tensor;

use crate::arguments::RowNorm;
use crate::engine::{Choice, Engine, run};
use crate::family::Family;
use crate::node::{Input, Node};
use crate::path::Reason;
use crate::shapes::require;

type Vector = Param<Tensor<1>>;

/// `module.forward(input)`.
#[track_caller]
pub fn layer_norm<const D: usize>(module: &LayerNorm, input: Tensor<D>) -> Tensor<D> {
    let epsilon = epsilon_of(module);
    let beta = module.beta.as_ref();
    let choice = choose("layer_norm", &input, &module.gamma, beta).unless(epsilon.is_none(), Reason::Module);
    match choice.engine().zip(epsilon) {
        Some((engine, epsilon)) => {
            fused(engine, RowNorm { centers: true, epsilon }, input, &module.gamma, beta)
        }
        None => module.forward(input),
    }
}

/// `module.forward(input)`.
#[track_caller]
pub fn rms_norm<const D: usize>(module: &RmsNorm, input: Tensor<D>) -> Tensor<D> {
    let norm = RowNorm { centers: false, epsilon: module.epsilon };
    match choose("rms_norm", &input, &module.gamma, None).engine() {
        Some(engine) => fused(engine, norm, input, &module.gamma, None),
        None => module.forward(input),
    }
}

/// The field is private, but the module's description has it with all its digits.
fn epsilon_of(module: &LayerNorm) -> Option<f64> {
    let description = module.custom_content(Content::new(DisplaySettings::new()))?;
    description.attributes.iter().find(|attribute| attribute.name == "epsilon")?.value.parse().ok()
}

#[track_caller]
fn choose<const D: usize>(
    layer: &'static str,
    input: &Tensor<D>,
    gamma: &Vector,
    beta: Option<&Vector>,
) -> Choice {
    let shape = input.dims();
    for (name, size) in [("gamma", Some(gamma)), ("beta", beta)] {
        if let Some(size) = size.map(|vector| vector.dims()) {
            require(
                shape[D - 1] == size[0],
                layer,
                [("input", &shape), (name, &size)],
                "their last sizes must be equal",
            );
        }
    }
    Choice::new(Family::Norms, layer, input).with(&**gamma).with(beta.map(|beta| &**beta))
}

fn fused<const D: usize>(
    engine: Engine,
    norm: RowNorm,
    x: Tensor<D>,
    gamma: &Vector,
    beta: Option<&Vector>,
) -> Tensor<D> {
    let shape = x.dims();
    let dtype = x.dtype();
    let node = Node::new([
        Some(Input::new(x)),
        Some(Input::new(gamma.val())),
        beta.map(|beta| Input::new(beta.val())),
    ]);
    if shape.contains(&0) {
        return node.zeros(&shape, dtype);
    }
    let gamma = node.input(1).typed();
    let beta = node.optional(2).map(Input::typed);
    let y = run!(engine, norm::forward(norm, node.input(0).value(), gamma, beta));
    node.finish(y, [true, true, false], move |dy, pass| {
        let x = pass.take(0);
        let gamma = pass.take(1).typed();
        pass.give_all(run!(engine, norm::backward(norm, dy, x, gamma)));
    })
}
