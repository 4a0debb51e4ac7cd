//! A loss whose forward and backward pass a GPU replays as one graph.
//!
//! The graph leaves out the collectives and the update. Collectives so keep their deadlines and checks, and every
//! kind of step works with it.

#[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
mod graphs;
#[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
mod pass;

use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::{Int, Tensor};

use crate::Replica;
use crate::error::Result;

/// Computes a loss, and on a GPU replays its forward and backward pass as one CUDA graph.
///
/// A small model's step is bound by the host, which launches hundreds of kernels. A graph takes one launch.
///
/// ```
/// # use burn::{nn::{Linear, LinearConfig}, tensor::Tensor};
/// # let group = burn_ddp::GroupConfig::new().init()?;
/// # let device = group.device().autodiff();
/// # let (model, optimizer) = (LinearConfig::new(4, 1).init(&device), burn_ddp::FusedSgdConfig::new().init()?);
/// # let mut replica = burn_ddp::DdpConfig::new().init(&group, model, optimizer)?;
/// let mut replay = burn_ddp::Replay::new(|model: &Linear, [x, y]: [Tensor<2>; 2]| (model.forward(x) - y).square().mean());
/// for _ in 0..10 {
///     let batch = [Tensor::<2>::ones([8, 4], &device), Tensor::zeros([8, 1], &device)];
///     let loss = replay.loss(&replica, batch)?;
///     replica.step_deferred(0.1, loss)?;
/// }
/// # Ok::<(), burn_ddp::DdpError>(())
/// ```
///
/// The loss must depend only on the model and the inputs, and must read no tensor on the host. Replays are held
/// against ordinary passes from time to time. Gradients arrive all at once, so buckets do not overlap with backward.
///
/// It makes an ordinary pass where no graph can serve: on the CPU, with sharded parameters, for inputs that take a
/// gradient, and for a loss that draws random numbers, gives an attention mask tensors, or calls other ranks.
#[derive(derive_more::Debug)]
#[debug("Replay({} replays)", self.replays)]
pub struct Replay<M, I> {
    loss: fn(&M, I) -> Tensor<1>,
    #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
    graphs: graphs::Graphs,
    replays: u64,
}

impl<M: Module, I: ReplayInputs> Replay<M, I> {
    /// `loss` is a plain function, since a graph would not see a captured value change.
    pub fn new(loss: fn(&M, I) -> Tensor<1>) -> Self {
        Self {
            loss,
            #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
            graphs: Default::default(),
            replays: 0,
        }
    }

    /// The loss of `replica.model()` on `inputs`, for [`Replica::step`] or any of its like.
    ///
    /// # Errors
    ///
    /// [`DdpError::Step`](crate::DdpError::Step) if a replay no longer gives what an ordinary pass does.
    pub fn loss(&mut self, replica: &Replica<M>, inputs: I) -> Result<Tensor<1>> {
        #[cfg(any(feature = "cuda", feature = "cubecl-cpu"))]
        if let device = &replica.layout().catalog.device
            && burn_ddp_kernels::is_like_cuda(device)
        {
            let (loss, was_replayed) = self.graphs.loss(replica, self.loss, inputs)?;
            self.replays += u64::from(was_replayed);
            return Ok(loss);
        }
        Ok((self.loss)(replica.model(), inputs))
    }

    /// How many of its losses have come from a graph.
    pub fn replays(&self) -> u64 {
        self.replays
    }
}

/// What a [`Replay`]'s loss takes: a float or int tensor, or a tuple or an array of such.
pub trait ReplayInputs: Clone {
    /// Passes each tensor in turn through `change`, which must keep its kind and rank.
    #[doc(hidden)]
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self;
}

impl<const D: usize> ReplayInputs for Tensor<D> {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        Self::from_dispatch(change(self.into_dispatch()))
    }
}

impl<const D: usize> ReplayInputs for Tensor<D, Int> {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        Self::from_dispatch(change(self.into_dispatch()))
    }
}

impl<T: ReplayInputs, const N: usize> ReplayInputs for [T; N] {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        self.map(|part| part.map_tensors(change))
    }
}

impl<A: ReplayInputs, B: ReplayInputs> ReplayInputs for (A, B) {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change))
    }
}

impl<A: ReplayInputs, B: ReplayInputs, C: ReplayInputs> ReplayInputs for (A, B, C) {
    fn map_tensors(self, change: &mut dyn FnMut(DispatchTensor) -> DispatchTensor) -> Self {
        (self.0.map_tensors(change), self.1.map_tensors(change), self.2.map_tensors(change))
    }
}
