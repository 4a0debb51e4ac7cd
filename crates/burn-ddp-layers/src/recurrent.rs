//! LSTMs and GRUs. The input's part of every step's gates is one product, and the rest is one node of the graph.

use burn::module::{Param, ParamId};
use burn::nn::activation::Activation;
use burn::nn::{GateController, Gru, Linear, Lstm, LstmState, PRelu};
use burn::tensor::{DType, Tensor};

use crate::cpu::host::{self, Host};
use crate::cpu::linear::product;
use crate::cpu::recurrent::{Cell, Recurrence};
use crate::cpu::simd::Isa;
use crate::engine::Choice;
use crate::family::Family;
use crate::linear;
use crate::node::{Input, Node};
use crate::path::Reason;
use crate::shapes::{is_half, require};

/// `module.forward(input, state)`.
///
/// A GPU, a clip, a coupled forget gate and other activations than the default take Burn's operations.
#[track_caller]
pub fn lstm(module: &Lstm, input: Tensor<3>, state: Option<LstmState<2>>) -> (Tensor<3>, LstmState<2>) {
    let is_usual = module.clip.is_none()
        && !module.input_forget
        && are_usual(&module.gate_activation, &[&module.cell_activation, &module.hidden_activation]);
    let forget = module.forget_gate.as_ref().unwrap_or(&module.input_gate);
    let gates = [&module.input_gate, forget, &module.output_gate, &module.cell_gate];
    let dtype = input.dtype();
    let Some(isa) = choose("lstm", &gates, &input, is_usual) else {
        let wide = Lstm {
            input_gate: widened(&module.input_gate),
            forget_gate: module.forget_gate.as_ref().map(widened),
            output_gate: widened(&module.output_gate),
            cell_gate: widened(&module.cell_gate),
            gate_activation: widened_activation(&module.gate_activation),
            cell_activation: widened_activation(&module.cell_activation),
            hidden_activation: widened_activation(&module.hidden_activation),
            ..module.clone()
        };
        let (output, state) = wide.forward(widen(input), state.map(|state| state.map_state(widen)));
        return (output.cast(dtype), state.map_state(|state| state.cast(dtype)));
    };
    let by_steps = |x: Tensor<3>| if module.batch_first { x.swap_dims(0, 1) } else { x };
    let in_order = |x: Tensor<3>| if module.reverse { x.flip([0]) } else { x };
    let start = state.map(|state| [state.hidden, state.cell]);
    let (output, [hidden, cell]) = run(isa, Cell::Lstm, &gates, in_order(by_steps(input)), start);
    (by_steps(in_order(output)), LstmState::new(cell, hidden))
}

/// `module.forward(input, state)`.
///
/// A GPU, a clip, a reset before the product and other activations than the default take Burn's operations.
#[track_caller]
pub fn gru(module: &Gru, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
    let is_usual = module.clip.is_none()
        && module.reset_after
        && are_usual(&module.gate_activation, &[&module.hidden_activation]);
    let gates = [&module.update_gate, &module.reset_gate, &module.new_gate];
    let dtype = input.dtype();
    let Some(isa) = choose("gru", &gates, &input, is_usual) else {
        let [update_gate, reset_gate, new_gate] = gates.map(widened);
        let [gate_activation, hidden_activation] =
            [&module.gate_activation, &module.hidden_activation].map(widened_activation);
        let wide = Gru { update_gate, reset_gate, new_gate, gate_activation, hidden_activation, ..*module };
        return wide.forward(widen(input), state.map(widen)).cast(dtype);
    };
    let start = state.map(|hidden| [hidden.clone(), hidden.zeros_like()]);
    run(isa, Cell::Gru, &gates, input.swap_dims(0, 1), start).0.swap_dims(0, 1)
}

fn are_usual(of_gates: &Activation, others: &[&Activation]) -> bool {
    matches!(of_gates, Activation::Sigmoid(_))
        && others.iter().all(|other| matches!(other, Activation::Tanh(_)))
}

fn choose(layer: &'static str, gates: &[&GateController], input: &Tensor<3>, is_usual: bool) -> Option<Isa> {
    let first = &gates[0].input_transform;
    let mut choice = Choice::new(Family::Products, layer, input);
    let mut is_usual = is_usual && !input.dims().contains(&0) && !first.weight.dims().contains(&0);
    for part in gates.iter().flat_map(|gate| [&gate.input_transform, &gate.hidden_transform]) {
        is_usual &= part.bias.is_some() == first.bias.is_some();
        choice = choice.with(&*part.weight).with(part.bias.as_deref());
    }
    choice.unless(!is_usual, Reason::Module).cpu()
}

/// Burn's cells make their states in f32, so they cannot run in half precision.
pub(crate) fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if is_half(tensor.dtype()) { tensor.cast(DType::F32) } else { tensor }
}

/// It also reads each weight once, which under sharding saves a gather at every step.
pub(crate) fn widened(gate: &GateController) -> GateController {
    let [input_transform, hidden_transform] = [&gate.input_transform, &gate.hidden_transform]
        .map(|part| holding(widen(part.weight.val()), part.bias.as_ref().map(|bias| widen(bias.val()))));
    GateController { input_transform, hidden_transform }
}

pub(crate) fn widened_activation(module: &Activation) -> Activation {
    let Activation::PRelu(curve) = module else { return module.clone() };
    PRelu { alpha: Param::initialized(curve.alpha.id, widen(curve.alpha.val())), ..*curve }.into()
}

fn holding(weight: Tensor<2>, bias: Option<Tensor<1>>) -> Linear {
    let id = ParamId::from(0);
    Linear { weight: Param::initialized(id, weight), bias: bias.map(|bias| Param::initialized(id, bias)) }
}

/// One layer that gives the outputs of all `parts`, side by side.
fn joined<'a>(parts: impl Iterator<Item = &'a Linear> + Clone) -> Linear {
    let biases: Option<Vec<_>> = parts.clone().map(|part| part.bias.as_ref().map(Param::val)).collect();
    let weight = Tensor::cat(parts.map(|part| part.weight.val()).collect(), 1);
    holding(weight, biases.map(|biases| Tensor::cat(biases, 0)))
}

/// Every step's hidden state, and the last hidden and cell state. `input` is `[steps, batch, ..]`.
#[track_caller]
fn run(
    isa: Isa,
    cell: Cell,
    gates: &[&GateController],
    input: Tensor<3>,
    start: Option<[Tensor<2>; 2]>,
) -> (Tensor<3>, [Tensor<2>; 2]) {
    let [steps, batch, _] = input.dims();
    let width = gates[0].hidden_transform.weight.dims()[0];
    let sizes = Recurrence { cell, steps, batch, width };
    let start = match start {
        None => Tensor::zeros([2, batch, width], (&input.device(), input.dtype())),
        Some(start) => {
            let shapes = [("state", &start[0].dims()[..]), ("[batch, hidden size]", &[batch, width][..])];
            let fits = shapes[0].1 == shapes[1].1 || shapes[0].1 == [1, width];
            require(
                fits,
                &format!("{cell:?}"),
                shapes,
                "the state must have those sizes, or one row for all",
            );
            Tensor::stack::<3>(start.map(|state| state.expand([batch, width])).into(), 0)
        }
    };
    // Flattening here puts the input in the order of steps once, for forward and backward.
    let inputs = linear(&joined(gates.iter().map(|gate| &gate.input_transform)), input.flatten::<2>(0, 1));
    let Linear { weight, bias } = joined(gates.iter().map(|gate| &gate.hidden_transform));
    let node = Node::new([
        Some(Input::new(inputs)),
        Some(Input::new(weight.val())),
        Some(Input::new(start)),
        bias.map(|bias| Input::new(bias.val())),
    ]);
    let [inputs, weight, start] = [0, 1, 2].map(|index| Host::new(node.input(index).value()));
    let bias = node.optional(3).map(|bias| Host::new(bias.value()));
    let [states, kept] = sizes.forward(isa, [&inputs, &weight, &start], bias.as_deref());
    let states = host::tensor(states, &[steps + 2, batch, width]);

    let [_, wants_weight, _, wants_bias] = node.wanted();
    let rows = steps * batch;
    let before = states.clone().reshape(&[rows + 2 * batch, width]).typed::<2>().narrow(0, 0, rows);
    let states: Tensor<3> = node.finish(states, [false, true, false, false], move |dy, pass| {
        let slopes = sizes.backward(isa, [&Host::new(dy), &Host::new(pass.take(1)), &kept]);
        let matrix = |values| host::tensor(values, &[rows, sizes.wide()]).typed::<2>();
        let of_inputs = matrix(slopes.of_inputs);
        let of_products = slopes.of_products.map_or_else(|| of_inputs.clone(), matrix);
        if wants_weight {
            pass.give(1, product(isa, before.transpose(), of_products.clone(), None));
        }
        if wants_bias {
            pass.give(3, crate::cpu::channels::column_sums(isa, of_products));
        }
        pass.give(2, host::tensor(slopes.of_start, &[2, batch, width]));
        pass.give(0, of_inputs);
    });
    let last = [steps, steps + 1].map(|row| states.clone().narrow(0, row, 1).squeeze_dim(0));
    (states.narrow(0, 1, steps), last)
}
