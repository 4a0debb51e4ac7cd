//! When a loss is captured, and the checks that its replays must pass.
//!
//! Replays are compared with ordinary passes, because a loss that reads a changing value on the host would otherwise
//! be silently wrong.

use std::sync::{Arc, Weak};

use burn::backend::fusion::custom::StreamId;
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::Module;
use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::cube::replay::{Function, Graph, watch_draws};
use burn_ddp_kernels::pack::SquaredNorm;
use burn_ddp_launch::internal::say;
use burn_ddp_layers::internal::masks_read;

use super::ReplayInputs;
use super::pass::{Outputs, Pass, typed};
use crate::Replica;
use crate::error::{DdpError, Result};
use crate::params::Layout;

/// How many ordinary passes inputs of one shape get before a capture. Shapes that come only once or twice are not
/// captured.
const PASSES_BEFORE_CAPTURE: u32 = 2;
/// Each graph keeps its activations' memory.
const MOST_GRAPHS: usize = 4;
const MOST_SHAPES: usize = 64;
/// Replays number 1, 2, 4 and so on are checked against an ordinary pass, up to this number. After that, one in this
/// many is.
const CHECK_EVERY: u64 = 1024;

type Shapes = Vec<(Shape, DType)>;

#[derive(Default)]
pub(super) struct Graphs {
    /// Freezing gives a replica a new layout, and each thread has its own stream.
    owner: Option<(Weak<Layout>, StreamId)>,
    known: Vec<(Shapes, Capture)>,
    has_given_up: bool,
}

enum Capture {
    NotYet { passes: u32 },
    Done(Box<Captured>),
}

struct Captured {
    graph: Graph,
    outputs: Outputs,
    replays: u64,
}

impl Graphs {
    /// The loss, and whether it came from a graph.
    pub(super) fn loss<M: Module, I: ReplayInputs>(
        &mut self,
        replica: &Replica<M>,
        loss: fn(&M, I) -> Tensor<1>,
        inputs: I,
    ) -> Result<(Tensor<1>, bool)> {
        self.forget_unless_owner(replica.layout());
        let (inputs, shapes) = shapes_of(inputs);
        let ordinary = |inputs| Ok((loss(replica.model(), inputs), false));
        if self.has_given_up {
            return ordinary(inputs);
        }
        let Some(index) = shapes.and_then(|shapes| self.index_of(shapes)) else { return ordinary(inputs) };
        let is_full =
            self.known.iter().filter(|(_, state)| matches!(state, Capture::Done(_))).count() == MOST_GRAPHS;
        match &mut self.known[index].1 {
            Capture::NotYet { .. } if is_full => return ordinary(inputs),
            Capture::NotYet { passes: passes @ ..PASSES_BEFORE_CAPTURE } => {
                *passes += 1;
                return Ok((self.watched(replica, || loss(replica.model(), inputs)), false));
            }
            _ => {}
        }

        let (pass, tensors) = Pass::new(replica.model(), &replica.layout().catalog, loss, inputs.clone());
        let function = |tensors| pass.function(tensors);
        if let Capture::Done(captured) = &mut self.known[index].1 {
            let outputs = captured.run(tensors, &function).map_err(|reason| {
                DdpError::Step(format!(
                    "{reason}. The loss of a `Replay` must depend only on the model and the inputs"
                ))
            })?;
            return Ok((pass.finish(captured.outputs.clone(), outputs), true));
        }
        let first = Graph::capture(tensors.clone(), &function).and_then(|graph| {
            // The check's ordinary pass tells where the outputs are, on a device that has no graphs too.
            let outputs = checked(&graph, tensors, &function)?;
            Ok((graph, outputs))
        });
        match first {
            Ok((graph, outputs)) => {
                let layouts = pass.outputs.take().expect("the function has been called");
                self.known[index].1 =
                    Capture::Done(Box::new(Captured { graph, outputs: layouts.clone(), replays: 1 }));
                Ok((pass.finish(layouts, outputs), true))
            }
            Err(reason) => {
                self.give_up(&reason);
                ordinary(inputs)
            }
        }
    }

    fn forget_unless_owner(&mut self, layout: &Arc<Layout>) {
        let layout = Arc::downgrade(layout);
        let stream = StreamId::current();
        if !self.owner.as_ref().is_some_and(|owner| owner.0.ptr_eq(&layout) && owner.1 == stream) {
            *self = Self { owner: Some((layout, stream)), ..Self::default() };
        }
    }

    fn index_of(&mut self, shapes: Shapes) -> Option<usize> {
        self.known.iter().position(|(known, _)| *known == shapes).or_else(|| {
            let index = Some(self.known.len()).filter(|len| *len < MOST_SHAPES)?;
            self.known.push((shapes, Capture::NotYet { passes: 0 }));
            Some(index)
        })
    }

    /// An ordinary pass, which shows whether a graph could do the same.
    fn watched<M: Module>(&mut self, replica: &Replica<M>, pass: impl FnOnce() -> Tensor<1>) -> Tensor<1> {
        let calls = || {
            let counters = replica.group().counters();
            counters.collectives + counters.exchanges
        };
        let before = calls();
        let masks = masks_read();
        let (loss, draws) = watch_draws(&replica.layout().catalog.device, pass);
        if replica.gathers_weights() {
            self.give_up("its weights are sharded");
        } else if calls() != before {
            self.give_up("it calls other ranks");
        } else if masks_read() != masks {
            self.give_up("its attention reads a mask on the host");
        } else if draws {
            self.give_up("it draws random numbers, as dropout does");
        }
        loss
    }

    fn give_up(&mut self, reason: &str) {
        self.has_given_up = true;
        self.known.clear();
        say::warn_for_job(format!("the loss is not replayed as a graph: {reason}"));
    }
}

impl Captured {
    fn run(
        &mut self,
        tensors: Vec<DispatchTensor>,
        function: Function,
    ) -> Result<Vec<DispatchTensor>, String> {
        self.replays += 1;
        if self.replays.is_power_of_two() || self.replays.is_multiple_of(CHECK_EVERY) {
            return checked(&self.graph, tensors, function);
        }
        self.graph.run(tensors, function)
    }
}

/// A replay's outputs, if an ordinary pass gives the same.
fn checked(
    graph: &Graph,
    tensors: Vec<DispatchTensor>,
    function: Function,
) -> Result<Vec<DispatchTensor>, String> {
    let outputs = graph.run(tensors.clone(), function)?;
    let expected = typed(function(tensors));
    let replayed = typed(outputs.clone());
    let sizes = |flats: &[Tensor<1>]| Vec::from_iter(flats.iter().map(|flat| (flat.dims(), flat.dtype())));
    if sizes(&replayed) != sizes(&expected) {
        return Err("a replay gave other gradients than an ordinary pass".into());
    }
    let norm = |flat: Tensor<1>| SquaredNorm::total([SquaredNorm::of(AnyTensor::from(flat))]).map(f64::sqrt);
    for (replayed, expected) in replayed.into_iter().zip(expected) {
        // Our kernels repeat their bits, but some of Burn's add in any order.
        let allowed = if expected.dtype().size() < 4 { 1e-2 } else { 1e-4 };
        let norms = norm(replayed - expected.clone()).and_then(|error| Ok((error, norm(expected)?)));
        let (error, size) = norms.map_err(|error| error.to_string())?;
        // A result that is not finite is left for the step to skip or refuse.
        if size.is_finite() && (error.is_nan() || error > allowed * size) {
            return Err(format!(
                "a replay differs from an ordinary pass by {:.1e} of its norm",
                error / size
            ));
        }
    }
    Ok(outputs)
}

/// `None` if an input is empty or takes a gradient.
fn shapes_of<I: ReplayInputs>(inputs: I) -> (I, Option<Shapes>) {
    let mut shapes = Shapes::new();
    let mut is_plain = true;
    let inputs = inputs.map_tensors(&mut |input| {
        is_plain &= input.shape().num_elements() > 0 && !crate::autodiff::is_tracked(&input);
        shapes.push((input.shape(), input.dtype()));
        input
    });
    (inputs, is_plain.then_some(shapes))
}
