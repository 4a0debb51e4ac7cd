//! Reads and replaces a model's float tensors by their position in the catalog.

use std::cell::Cell;

use burn::backend::{DispatchAutodiffContext, DispatchTensor};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Gradients, Tensor};
use burn_ddp_kernels::AnyTensor;

use super::{Catalog, Role};

/// A model of any type, as a step needs it. Tensors go by their position.
pub(crate) trait AnyModel {
    /// The tensors as the model holds them, with their place in the autodiff graph.
    fn tracked(&self) -> Vec<DispatchTensor>;

    /// Their values, with the latest update of each buffer.
    fn values(&self) -> Vec<AnyTensor>;

    /// Clones of a model share their buffers, so a shared reference is enough to write them.
    fn write_buffers(&self, catalog: &Catalog, buffers: &[Option<AnyTensor>]);

    /// Removes the gradients that its parameters have.
    fn take_gradients(&self, gradients: &mut Gradients) -> Vec<Option<AnyTensor>>;
}

impl<M: Module> AnyModel for M {
    fn tracked(&self) -> Vec<DispatchTensor> {
        read(self, true)
    }

    fn values(&self) -> Vec<AnyTensor> {
        // Burn holds each update back until the next forward pass, or until `valid`.
        values(&self.valid())
    }

    fn write_buffers(&self, catalog: &Catalog, buffers: &[Option<AnyTensor>]) {
        // An update still held back would later overwrite what is written here.
        self.valid();
        replace(self.clone(), Install::Training(catalog), buffers);
    }

    fn take_gradients(&self, gradients: &mut Gradients) -> Vec<Option<AnyTensor>> {
        struct Take<'a>(&'a mut Gradients, Vec<Option<AnyTensor>>);
        impl ModuleVisitor for Take<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                let gradient = param.is_require_grad().then(|| param.base().grad_remove(self.0));
                self.1.push(gradient.flatten().map(AnyTensor::from));
            }
        }
        let mut take = Take(gradients, Vec::new());
        self.visit(&mut take);
        take.1
    }
}

/// Holds a model that Burn's methods take and give back by value.
pub(crate) struct Held<M>(Option<M>);

impl<M> Held<M> {
    pub(crate) fn new(model: M) -> Self {
        Self(Some(model))
    }

    pub(crate) fn get(&self) -> &M {
        self.0.as_ref().expect("an earlier step panicked")
    }

    pub(crate) fn change(&mut self, change: impl FnOnce(M) -> M) {
        self.0 = Some(change(self.0.take().expect("an earlier step panicked")));
    }
}

/// The tensors' values. Lazy parameters are initialised.
pub(crate) fn values<M: Module>(model: &M) -> Vec<AnyTensor> {
    read(model, false).into_iter().map(AnyTensor::new).collect()
}

fn read<M: Module>(model: &M, tracked: bool) -> Vec<DispatchTensor> {
    struct Read {
        tracked: bool,
        tensors: Vec<DispatchTensor>,
    }
    impl ModuleVisitor for Read {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let tensor = if self.tracked { param.base() } else { param.base().without_autodiff() };
            self.tensors.push(tensor.into_dispatch());
        }
    }
    let mut read = Read { tracked, tensors: Vec::new() };
    model.visit(&mut read);
    read.tensors
}

/// `param` itself if it is initialised. If it is lazy, a copy with the same shape and settings, whose zeros take no
/// memory.
pub(crate) fn without_values<const D: usize>(param: &Param<Tensor<D>>) -> Param<Tensor<D>> {
    if param.is_initialized() {
        return param.clone();
    }
    let zeros = Tensor::<D>::zeros([1; D], &param.lazy_device()).expand(param.lazy_shape());
    IS_ASKING_DTYPE.set(true);
    let twin = param.clone().transform_for_load(zeros, param.id);
    IS_ASKING_DTYPE.set(false);
    twin
}

thread_local!(static IS_ASKING_DTYPE: Cell<bool> = const { Cell::new(false) });

/// The last step of the load mapper of a lazy parameter that will have `dtype`.
///
/// Burn's lazy parameters cannot declare a dtype, but [`without_values`] passes its zeros through that mapper. Any
/// other tensor stays as it is.
pub(crate) fn declare_dtype<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if !IS_ASKING_DTYPE.get() || tensor.dtype() == dtype {
        return tensor;
    }
    Tensor::<D>::zeros([1; D], (&tensor.device(), dtype)).expand(tensor.shape())
}

/// The model for a rank that is about to receive all its values: lazy parameters are never initialised.
pub(crate) fn skip_initialisation<M: Module>(model: M) -> M {
    struct Skip;
    impl ModuleMapper for Skip {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            without_values(&param)
        }
    }
    model.map(&mut Skip)
}

/// Gives the model lazy parameters of its own, which will have the same values.
///
/// Clones of a model share what their lazy parameters are to become, so freezing one clone would freeze all.
pub(crate) fn unshared<M: Module>(model: M) -> M {
    struct Unshare;
    impl ModuleMapper for Unshare {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if param.is_initialized() { param } else { param.init_mapper(|value| value) }
        }
    }
    model.map(&mut Unshare)
}

/// The buffers' values by position, with `None` for weights. It initialises nothing.
pub(crate) fn buffer_values<M: Module>(model: &M, catalog: &Catalog) -> Vec<Option<AnyTensor>> {
    struct Read<'a>(&'a Catalog, Vec<Option<AnyTensor>>);
    impl ModuleVisitor for Read<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            let is_buffer = self.0[self.1.len()].role == Role::Buffer;
            self.1.push(is_buffer.then(|| param.base().into()));
        }
    }
    let mut read = Read(catalog, Vec::new());
    model.visit(&mut read);
    read.1
}

/// Which tensors take a gradient in training. A model in inference mode still knows.
pub(crate) fn trained_among<M: Module>(model: &M) -> Vec<bool> {
    struct Ask(Vec<bool>);
    impl ModuleVisitor for Ask {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(without_values(param).valid().train().is_require_grad());
        }
    }
    let mut ask = Ask(Vec::new());
    model.visit(&mut ask);
    ask.0
}

/// How a new tensor enters the model.
#[derive(Clone, Copy)]
pub(crate) enum Install<'a> {
    /// Outside autodiff.
    Plain,
    /// As a leaf of the graph, which takes a gradient if the catalog says so.
    Training(&'a Catalog),
    /// On the same kind of device as the tensor that it replaces, and taking no gradient.
    AsBefore,
}

/// Passes each tensor in turn through `change`, which owns it unless the model has a clone.
pub(crate) fn rewrite<M: Module>(
    model: M,
    install: Install,
    mut change: impl FnMut(usize, AnyTensor) -> AnyTensor,
) -> M {
    model.map(&mut Rewrite { next: 0, install, only: &|_| true, change: &mut change })
}

/// Puts each `Some` of `tensors` in its place.
pub(crate) fn replace<M: Module>(model: M, install: Install, tensors: &[Option<AnyTensor>]) -> M {
    let mut change = |index: usize, old| tensors[index].clone().unwrap_or(old);
    model.map(&mut Rewrite { next: 0, install, only: &|index| tensors[index].is_some(), change: &mut change })
}

struct Rewrite<'a> {
    next: usize,
    install: Install<'a>,
    only: &'a dyn Fn(usize) -> bool,
    change: &'a mut dyn FnMut(usize, AnyTensor) -> AnyTensor,
}

impl ModuleMapper for Rewrite<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let index = self.next;
        self.next += 1;
        if !(self.only)(index) {
            return param;
        }
        param.map(|old| {
            let context = old.clone().into_dispatch().autodiff;
            let new = (self.change)(index, old.into()).typed::<D>();
            match self.install {
                Install::Plain => new,
                Install::AsBefore => lift(new, context),
                Install::Training(catalog) => {
                    lift(new, catalog.autodiff).set_require_grad(catalog[index].role == Role::Trainable)
                }
            }
        })
    }
}

/// Puts `tensor` on the autodiff device that `context` stands for.
pub(crate) fn lift<const D: usize>(tensor: Tensor<D>, context: DispatchAutodiffContext) -> Tensor<D> {
    if context == DispatchAutodiffContext::Disabled {
        return tensor;
    }
    Tensor::from_dispatch(DispatchTensor { autodiff: context, ..Tensor::from_inner(tensor).into_dispatch() })
}
