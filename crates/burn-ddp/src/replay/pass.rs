//! A forward and a backward pass as a function of flat tensors, and its results as a loss in Burn's graph.

use std::cell::RefCell;

use burn::backend::{DispatchAutodiffContext, DispatchTensor, DispatchTensorKind};
use burn::module::Module;
use burn::tensor::{DType, Shape, Tensor};
use burn_ddp_kernels::AnyTensor;
use burn_ddp_kernels::pack::{Pack, Piece};

use super::ReplayInputs;
use crate::autodiff::{self, node_id};
use crate::params::Catalog;
use crate::params::buffers::Snapshot;
use crate::params::layout::CUBE_ALIGNMENT;
use crate::params::walk::{self, AnyModel, Install, lift};

/// Where the gradients are among a pass's outputs, and then the buffers. The loss comes before both.
pub(super) type Outputs = [FlatLayout; 2];

pub(super) struct Pass<'a, M, I> {
    model: &'a M,
    catalog: &'a Catalog,
    loss: fn(&M, I) -> Tensor<1>,
    inputs: I,
    /// Where the model's tensors are. They come first among the function's inputs.
    values: FlatLayout,
    /// Known once the function has been called.
    pub(super) outputs: RefCell<Option<Outputs>>,
}

impl<'a, M: Module, I: ReplayInputs> Pass<'a, M, I> {
    /// Also gives the inputs of its [`function`](Self::function).
    pub(super) fn new(
        model: &'a M,
        catalog: &'a Catalog,
        loss: fn(&M, I) -> Tensor<1>,
        inputs: I,
    ) -> (Self, Vec<DispatchTensor>) {
        let (values, flats) = FlatLayout::pack(&Vec::from_iter(model.values().into_iter().map(Some)));
        let mut tensors: Vec<_> = flats.into_iter().map(Tensor::into_dispatch).collect();
        let inputs = inputs.map_tensors(&mut |input| {
            tensors.push(outside_autodiff(input.clone()));
            input
        });
        (Self { model, catalog, loss, inputs, values, outputs: RefCell::default() }, tensors)
    }

    /// Runs forward and backward, and leaves the model as it is.
    pub(super) fn function(&self, mut tensors: Vec<DispatchTensor>) -> Vec<DispatchTensor> {
        let mut given = tensors.split_off(self.values.count()).into_iter();
        let inputs =
            self.inputs.clone().map_tensors(&mut |old| like(&old, given.next().expect("one for each")));
        let mut values = self.values.unpack(&typed(tensors));
        AnyTensor::store_channels_last(&mut values);

        // A clone of a model shares its buffers.
        let before = Snapshot::take(self.model, self.catalog);
        let model = walk::replace(self.model.clone(), Install::Training(self.catalog), &values);
        let loss = (self.loss)(&model, inputs);
        let gradients =
            if loss.is_tracked() { model.take_gradients(&mut loss.backward()) } else { Vec::new() };
        let after = Snapshot::take(&model, self.catalog);
        before.restore(self.model, self.catalog);

        let [(of_gradients, gradients), (of_buffers, buffers)] =
            [&gradients, &after.0].map(|list| FlatLayout::pack(list));
        self.outputs.replace(Some([of_gradients, of_buffers]));
        [loss.without_autodiff()]
            .into_iter()
            .chain(gradients)
            .chain(buffers)
            .map(Tensor::into_dispatch)
            .collect()
    }

    /// Gives the model its new buffers. The loss's backward pass only hands the gradients over.
    pub(super) fn finish(
        self,
        [of_gradients, of_buffers]: Outputs,
        outputs: Vec<DispatchTensor>,
    ) -> Tensor<1> {
        let mut gradients = typed(outputs);
        let loss = gradients.remove(0);
        Snapshot(of_buffers.unpack(&gradients.split_off(of_gradients.count())))
            .restore(self.model, self.catalog);

        let targets: Vec<_> = self.model.tracked().iter().map(node_id).collect();
        let rule = move |of_loss: AnyTensor| {
            let scale = |flat: Tensor<1>| {
                let factor = of_loss.clone().cast(flat.dtype()).flat();
                flat * factor
            };
            let gradients = of_gradients.unpack(&Vec::from_iter(gradients.into_iter().map(scale)));
            // In the order that an ordinary pass would have.
            targets
                .into_iter()
                .zip(gradients)
                .rev()
                .filter_map(|(target, gradient)| target.zip(gradient))
                .collect()
        };
        let anchor =
            lift(Tensor::<1>::empty([1], &self.catalog.device), self.catalog.autodiff).require_grad();
        Tensor::from_dispatch(autodiff::opaque::attach(
            anchor.into_dispatch(),
            &[],
            loss.into(),
            Box::new(rule),
        ))
    }
}

pub(super) fn typed(flats: Vec<DispatchTensor>) -> Vec<Tensor<1>> {
    flats.into_iter().map(Tensor::from_dispatch).collect()
}

fn outside_autodiff(tensor: DispatchTensor) -> DispatchTensor {
    match tensor.kind {
        DispatchTensorKind::Autodiff(_) => {
            <burn::backend::Dispatch as burn::backend::AutodiffBackend>::inner(tensor)
        }
        _ => DispatchTensor { autodiff: DispatchAutodiffContext::Disabled, ..tensor },
    }
}

/// Moves `new` to the same kind of device as `old`.
fn like(old: &DispatchTensor, new: DispatchTensor) -> DispatchTensor {
    let new = match old.kind {
        DispatchTensorKind::Autodiff(_) => {
            <burn::backend::Dispatch as burn::backend::AutodiffBackend>::from_inner(new)
        }
        _ => new,
    };
    DispatchTensor { autodiff: old.autodiff, ..new }
}

/// Where tensors are in one flat buffer for each dtype. A few launches carry those into a graph and out of it.
#[derive(Clone, PartialEq)]
pub(super) struct FlatLayout {
    len: usize,
    /// For each buffer, its tensors' positions in the list, with their offsets and shapes.
    buffers: Vec<Vec<(usize, (usize, Shape))>>,
}

impl FlatLayout {
    fn pack(tensors: &[Option<AnyTensor>]) -> (Self, Vec<Tensor<1>>) {
        let mut dtypes: Vec<DType> = Vec::new();
        for tensor in tensors.iter().flatten() {
            if !dtypes.contains(&tensor.dtype()) {
                dtypes.push(tensor.dtype());
            }
        }
        let pack = |dtype: DType| {
            let mut pack = Pack { sources: Vec::new(), pieces: Vec::new(), keep: 0.0, scale: 1.0 };
            let mut places = Vec::new();
            let mut end = 0;
            for (index, tensor) in tensors.iter().enumerate() {
                let Some(tensor) = tensor.as_ref().filter(|tensor| tensor.dtype() == dtype) else { continue };
                let len = tensor.elements();
                let room = len.max(1).next_multiple_of(CUBE_ALIGNMENT);
                pack.pieces.push(Piece { from: Some((pack.sources.len(), 0)), len });
                pack.pieces.push(Piece { from: None, len: room - len });
                pack.sources.push(tensor.clone());
                places.push((index, (end, tensor.shape())));
                end += room;
            }
            let device = pack.sources[0].device();
            (places, pack.run(None, dtype, &device).0)
        };
        let (buffers, flats) = dtypes.into_iter().map(pack).unzip();
        (Self { len: tensors.len(), buffers }, flats)
    }

    /// The number of buffers.
    fn count(&self) -> usize {
        self.buffers.len()
    }

    /// The reverse of [`pack`](Self::pack), without a copy.
    fn unpack(&self, flats: &[Tensor<1>]) -> Vec<Option<AnyTensor>> {
        let mut tensors = vec![None; self.len];
        for (places, flat) in self.buffers.iter().zip(flats) {
            let (indices, views): (Vec<_>, Vec<_>) = places.iter().cloned().unzip();
            for (index, view) in indices.into_iter().zip(AnyTensor::views(flat, views)) {
                tensors[index] = Some(view);
            }
        }
        tensors
    }
}
