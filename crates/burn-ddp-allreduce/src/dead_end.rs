//! A result that has lost its place in the graph. Reading it is fine, and asking for its gradient is an error.

use std::cell::Cell;

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::rule::with_rule;

#[derive(Clone, Copy)]
enum Watch {
    Off,
    Clear,
    Reached(&'static str),
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::Off) });

/// Makes dead ends for the backend and the autodiff settings of a tracked tensor.
pub(crate) struct DeadEnd(DispatchTensor);

impl DeadEnd {
    /// It keeps nothing of `tracked` or of its graph alive.
    pub(crate) fn like<const D: usize>(tracked: &Tensor<D>) -> Self {
        Self(Tensor::<1>::empty([1], &tracked.device()).require_grad().into_dispatch())
    }

    /// `value`, through which a backward pass fails for this `reason`. `None` if the graph cannot be reached.
    pub(crate) fn attach<const D: usize>(self, value: Tensor<D>, reason: &'static str) -> Option<Tensor<D>> {
        let rule = move |gradient: AnyTensor| {
            assert!(!matches!(WATCH.get(), Watch::Off), "{reason}");
            WATCH.set(Watch::Reached(reason));
            Tensor::<1>::zeros([1], &gradient.device()).into()
        };
        with_rule(&self.0, value.into(), rule).map(Tensor::from_dispatch)
    }
}

/// Runs `backward`, and gives the reason of a dead end that it reached. Outside this call, reaching one panics.
pub fn catch<T>(backward: impl FnOnce() -> T) -> (T, Option<&'static str>) {
    let before = WATCH.replace(Watch::Clear);
    let result = backward();
    match WATCH.replace(before) {
        Watch::Reached(reason) => (result, Some(reason)),
        _ => (result, None),
    }
}
