//! The fused updates on the CPU, as loops that the compiler vectorises.

use burn::tensor::Tensor;

use super::{Host, spread, task_lengths, widest};
use crate::arguments::{GOES, Rule, SCALE, Scale, Span, SpanStep};

pub(crate) fn run(
    rule: Rule,
    tensors: Vec<Tensor<1>>,
    gradient: Tensor<1>,
    scale: &Scale,
    spans: &[Span],
) -> Vec<Tensor<1>> {
    let scale = match scale {
        Scale::Known(scale) => *scale as f32,
        Scale::Decided(verdict) => match Host::new(verdict.0.clone()).read::<f32>() {
            verdict if verdict[GOES] <= 0.0 => return tensors,
            verdict => verdict[SCALE],
        },
    };
    let device = gradient.device();
    let gradient = Host::new(gradient);
    let mut tensors: Vec<_> = tensors.into_iter().map(Host::new).collect();
    let mut unread = gradient.read::<f32>();
    let mut rest: Vec<_> = tensors.iter_mut().map(Host::write::<f32>).collect();
    let mut tasks = Vec::new();
    for span in spans {
        for len in task_lengths(span.len) {
            let gradient = unread.split_off(..len).expect("spans tile the bucket");
            let parts: Vec<_> = rest.iter_mut().flat_map(|rest| rest.split_off_mut(..len)).collect();
            tasks.extend(span.step.map(|step| (parts, gradient, step)));
        }
    }
    spread(tasks, |(mut parts, gradient, step)| {
        widest(
            #[inline(always)]
            || update(rule, &mut parts, gradient, scale, step),
        )
    });
    tensors.into_iter().map(|tensor| tensor.into_flat(&device)).collect()
}

#[inline(always)]
fn update(rule: Rule, parts: &mut [&mut [f32]], gradient: &[f32], scale: f32, step: SpanStep) {
    let SpanStep { lr, weight_decay, time } = step;
    let gradient = gradient.iter().map(|g| g * scale);
    match (rule, parts) {
        (Rule::Sgd { .. }, [weights]) => {
            for (w, g) in weights.iter_mut().zip(gradient) {
                *w -= lr * (*w * weight_decay + g);
            }
        }
        (Rule::Sgd { momentum, nesterov }, [weights, velocity]) => {
            for ((w, v), g) in weights.iter_mut().zip(velocity.iter_mut()).zip(gradient) {
                let g = *w * weight_decay + g;
                *v = g + *v * momentum;
                *w -= lr * if nesterov { *v * momentum + g } else { *v };
            }
        }
        (Rule::AdamW { beta_1, beta_2, epsilon }, [weights, first, second]) => {
            let [correct_1, correct_2] = rule.corrections(time);
            let moments = first.iter_mut().zip(second.iter_mut());
            for ((w, (m, v)), g) in weights.iter_mut().zip(moments).zip(gradient) {
                *m = *m * beta_1 + g * (1.0 - beta_1);
                *v = *v * beta_2 + g * g * (1.0 - beta_2);
                let delta = *m * correct_1 / ((*v * correct_2).sqrt() + epsilon);
                *w = *w * (1.0 - lr * weight_decay) - lr * delta;
            }
        }
        _ => unreachable!("`Rule::apply` checked the number of state tensors"),
    }
}
