//! The two models of `generate.py`, and the translation between PyTorch's parameters and Burn's.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use burn::module::{ModuleMapper, Param};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;

use super::case::{Architecture, Batch, Parameters};
use super::layers::{self, linear};

/// Either model, so that both have PyTorch's paths.
#[derive(Module, Debug)]
pub struct Net {
    stem: Option<Linear>,
    block: Option<Linear>,
    heads: Vec<Linear>,
    conv: Option<Conv2d>,
    norm: Option<BatchNorm>,
    head: Option<Linear>,
}

impl Net {
    pub fn new(architecture: Architecture, device: &Device) -> Self {
        let mlp = architecture == Architecture::Mlp;
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let conv = Conv2dConfig::new([2, 3], [3, 3]).with_padding(PaddingConfig2d::Same).with_bias(false);
        Self {
            stem: mlp.then(|| linear(7, 11)),
            block: mlp.then(|| linear(11, 11)),
            heads: if mlp { (0..3).map(|_| linear(11, 5)).collect() } else { Vec::new() },
            conv: (!mlp).then(|| conv.init(device)),
            norm: (!mlp).then(|| BatchNormConfig::new(3).init(device)),
            head: (!mlp).then(|| linear(3, 5)),
        }
    }

    /// `None` for an empty micro-batch.
    pub fn loss(&self, batch: &Batch, device: &Device) -> Option<Tensor<1>> {
        let size = Some(batch.y.len()).filter(|size| *size > 0)?;
        let x = Tensor::<1>::from_data(&batch.x[..], device);
        let logits = match self {
            Self { stem: Some(stem), block: Some(block), heads, .. } => {
                let x = linear(stem, x.reshape([size, 7])).tanh();
                linear(&heads[batch.head], (0..batch.repeats).fold(x, |x, _| linear(block, x).tanh()))
            }
            Self { conv: Some(conv), norm: Some(norm), head: Some(head), .. } => {
                let x = norm.forward(layers::conv(conv, x.reshape([size, 2, 4, 4]))).tanh();
                linear(head, x.mean_dims(&[2, 3]).reshape([size, 3]))
            }
            _ => unreachable!("`new` builds one model or the other"),
        };
        Some(
            CrossEntropyLossConfig::new()
                .init(device)
                .forward(logits, Tensor::from_data(&batch.y[..], device)),
        )
    }

    /// Freezes `frozen`, and takes on `values` if given. Also returns the values it had.
    pub fn translate(
        self,
        values: Option<&Parameters>,
        frozen: &[String],
    ) -> Result<(Self, BTreeMap<String, Vec<f32>>)> {
        let mut translator =
            Translator { path: Vec::new(), values, frozen, had: BTreeMap::new(), misfits: Vec::new() };
        let net = self.map(&mut translator);
        let named = frozen.iter().chain(values.into_iter().flat_map(|values| values.keys()));
        translator.misfits.extend(named.filter(|name| !translator.had.contains_key(*name)).cloned());
        ensure!(
            translator.misfits.is_empty(),
            "these parameters do not fit the model: {:?}",
            translator.misfits
        );
        Ok((net, translator.had))
    }
}

struct Translator<'a> {
    path: Vec<String>,
    values: Option<&'a Parameters>,
    frozen: &'a [String],
    had: BTreeMap<String, Vec<f32>>,
    misfits: Vec<String>,
}

impl ModuleMapper for Translator<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.replace("gamma", "weight").replace("beta", "bias"));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let name = self.path.join(".");
        if name.contains("running_") {
            return param;
        }
        let other_layout = |tensor: Tensor<D>| if D == 2 { tensor.transpose() } else { tensor };
        let had = other_layout(param.val().detach());
        self.had.insert(name.clone(), had.to_data().iter().collect());
        let trains = !self.frozen.contains(&name);
        let param = match self.values.map(|values| values.get(&name)) {
            None => param,
            Some(Some(new)) if new.shape == had.dims() && new.values.len() == had.shape().num_elements() => {
                let data = TensorData::new(new.values.clone(), new.shape.clone());
                param.map(|_| other_layout(Tensor::from_data(data, &had.device())).detach())
            }
            Some(_) => {
                self.misfits.push(name);
                param
            }
        };
        param.set_require_grad(trains)
    }
}
