//! The fused updates as one launch a bucket. Each element looks its parameter up in a table.

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::buffer::{exclusive, widest_vector};
use super::team::unit_each;
use super::{CubeTensor, flat_arg, queue, tables};
use crate::arguments::{GOES, Rule, SCALE, Scale, Span};

type Flat = burn::tensor::Tensor<1>;

/// A row of `steps`: 1 if the span is updated, its rate, its decay, and Adam's two corrections.
const ROW: usize = 5;

/// `ends` are in vectors, and no vector lies across two spans.
#[cube(launch)]
fn update_spans<N: Size>(
    weights: &mut [Vector<f32, N>],
    first: &mut [Vector<f32, N>],
    second: &mut [Vector<f32, N>],
    gradient: &[Vector<f32, N>],
    ends: &[u32],
    steps: &[f32],
    verdict: &[f32],
    scale: f32,
    beta_1: f32,
    beta_2: f32,
    epsilon: f32,
    #[comptime] states: usize,
    #[comptime] nesterov: bool,
) {
    let at = ABSOLUTE_POS;
    if at < ends[ends.len() - 1] as usize {
        let row = tables::find(ends, 1usize, at) * ROW;
        if steps[row] != 0.0f32 && verdict[GOES] > 0.0f32 {
            let lr = steps[row + 1];
            let decay = steps[row + 2];
            let w = weights[at];
            let g = gradient[at] * Vector::new(scale * verdict[SCALE]);
            if comptime![states == 2] {
                let m = first[at] * Vector::new(beta_1) + g * Vector::new(1.0f32 - beta_1);
                let v = second[at] * Vector::new(beta_2) + g * g * Vector::new(1.0f32 - beta_2);
                first[at] = m;
                second[at] = v;
                let deviation = (v * Vector::new(steps[row + 4])).sqrt() + Vector::new(epsilon);
                let delta = m * Vector::new(steps[row + 3]) / deviation;
                weights[at] = w * Vector::new(1.0f32 - lr * decay) - Vector::new(lr) * delta;
            } else {
                let mut delta = w * Vector::new(decay) + g;
                if comptime![states == 1] {
                    let velocity = delta + first[at] * Vector::new(beta_1);
                    first[at] = velocity;
                    if nesterov {
                        delta += velocity * Vector::new(beta_1);
                    } else {
                        delta = velocity;
                    }
                }
                weights[at] = w - Vector::new(lr) * delta;
            }
        }
    }
}

pub(crate) fn run(
    rule: Rule,
    tensors: Vec<Flat>,
    gradient: Flat,
    scale: &Scale,
    spans: &[Span],
) -> Vec<Flat> {
    let [len] = gradient.dims();
    assert!(u32::try_from(len).is_ok(), "a bucket on a CubeCL device holds under 2^32 elements");
    let vector = widest_vector(DType::F32, spans.iter().map(|span| span.len));
    let mut ends = Vec::new();
    let mut steps = Vec::new();
    for span in spans {
        ends.push(ends.last().unwrap_or(&0) + (span.len / vector) as u32);
        steps.extend(span.step.map_or([0.0; ROW], |step| {
            let [correct_1, correct_2] = rule.corrections(step.time);
            [1.0, step.lr, step.weight_decay, correct_1, correct_2]
        }));
    }
    let (beta_1, beta_2, epsilon, nesterov) = match rule {
        Rule::Sgd { momentum, nesterov } => (momentum, 0.0, 0.0, nesterov),
        Rule::AdamW { beta_1, beta_2, epsilon } => (beta_1, beta_2, epsilon, false),
    };

    let outputs = vec![(Shape::new([len]), DType::F32); tensors.len()];
    let (scale, verdict) = match scale {
        Scale::Known(scale) => (*scale as f32, None),
        Scale::Decided(verdict) => (1.0, Some(verdict.0.clone())),
    };
    let has_verdict = verdict.is_some();
    let inputs = [gradient].into_iter().chain(verdict).chain(tensors).map(Flat::into_dispatch).collect();
    let launch = move |mut inputs: Vec<CubeTensor>| {
        let gradient = inputs.remove(0);
        let verdict = if has_verdict {
            flat_arg(&inputs.remove(0))
        } else {
            tables::kept(&gradient, vec![1f32.to_bits(); 2])
        };
        let tensors: Vec<_> = inputs.into_iter().map(exclusive).collect();
        // The kernel does not touch a state that the rule lacks.
        let argument = |index: usize| flat_arg(tensors.get(index).unwrap_or(&tensors[0]));
        let (count, dim) = unit_each(&gradient.client, len / vector);
        update_spans::launch(
            &gradient.client,
            count,
            dim,
            vector,
            argument(0),
            argument(1),
            argument(2),
            flat_arg(&gradient),
            tables::kept(&gradient, ends),
            tables::fresh(&gradient, &steps),
            verdict,
            scale,
            beta_1,
            beta_2,
            epsilon,
            tensors.len() - 1,
            nesterov,
        );
        tensors
    };
    queue("burn_ddp_update", inputs, outputs, launch).into_iter().map(Flat::from_dispatch).collect()
}
