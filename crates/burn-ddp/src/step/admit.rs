//! Checks a micro-batch before anything is sent, and finds the nodes whose gradients count.

use burn::tensor::Tensor;

use super::report::MicroBatch;
use crate::autodiff::{self, tap};
use crate::error::{DdpError, Result};
use crate::params::walk::AnyModel;
use crate::params::{Catalog, Role};

/// A micro-batch that a pass can take.
pub(crate) struct Admitted<'a> {
    pub(super) model: &'a dyn AnyModel,
    pub(super) loss: Option<Tensor<1>>,
    pub(super) samples: Option<usize>,
    pub(super) nodes: tap::Nodes,
}

impl<'a> Admitted<'a> {
    pub(super) fn empty(model: &'a dyn AnyModel) -> Self {
        Self { model, loss: None, samples: None, nodes: tap::Nodes::new() }
    }

    pub(super) fn check(model: &'a dyn AnyModel, catalog: &Catalog, micro_batch: MicroBatch) -> Result<Self> {
        let refuse = |reason: &str| Err(DdpError::Step(reason.into()));
        let tensors = model.tracked();
        if tensors.len() != catalog.len() {
            return refuse("this is not the model that the reducer was built for");
        }
        let Some(loss) = micro_batch.loss else { return Ok(Self::empty(model)) };
        if loss.dims() != [1] {
            return refuse(&format!("the loss has {} elements: pass their mean", loss.dims()[0]));
        }
        if !loss.device().is_autodiff() {
            return refuse("the loss is not on an autodiff device: compute it with the training model");
        }
        let mut nodes = tap::Nodes::new();
        for ((index, tensor), entry) in tensors.iter().enumerate().zip(&catalog.entries) {
            if entry.role == Role::Frozen && autodiff::takes_gradient(tensor) {
                return refuse(&format!(
                    "`{}` was frozen when the reducer was built: build a new one",
                    entry.path
                ));
            }
            nodes.extend(autodiff::node_id(tensor).map(|node| (node, index)));
        }
        Ok(Self { model, loss: Some(loss), samples: micro_batch.samples, nodes })
    }

    pub(super) fn weight(&self) -> f64 {
        self.loss.as_ref().map_or(0.0, |_| self.samples.unwrap_or(1) as f64)
    }
}
