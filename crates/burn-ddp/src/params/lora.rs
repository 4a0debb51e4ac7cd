//! Puts Burn's LoRA adapters on a model, and takes them off, without touching its weights.

use std::any::Any;

use burn::module::{Initializer, Lora, LoraAdapter, Module, ModuleMapper, Param, ParamId, Reparameterizer};
use burn::tensor::{DType, Device, Tensor};

use super::Catalog;
use super::walk::without_values;

/// Burn's `model.apply_lora(lora)`, except that lazy weights stay lazy. Burn's loads them all, so every rank
/// would hold the whole model.
///
/// ```
/// # use burn::{module::Lora, nn::LinearConfig, tensor::Device};
/// let model = LinearConfig::new(100_000, 100_000).init(&Device::flex().autodiff());
/// let model = burn_ddp::apply_lora(model, Lora::new(8, 16.0));
/// assert!(model.weight.adapter().is_some() && !model.weight.is_initialized());
/// ```
pub fn apply_lora<M: Module>(model: M, lora: Lora) -> M {
    model.apply_reparameterization(Lazily(lora))
}

struct Lazily(Lora);

impl Reparameterizer for Lazily {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        let Lora { rank, alpha, init_std, dtype, ref param_group } = self.0;
        let adapter = (D == 2 && param_group.matches(&param.id, Some(path))).then(|| {
            let base = without_values(&param).base();
            let ([inputs, outputs], device) = (base.shape().dims(), base.device());
            let dtype = dtype.map_or(base.dtype(), DType::from);
            let factor = |initializer: Initializer, shape| match initializer.init(shape, &device) {
                factor if without_values(&factor).dtype() == dtype => factor,
                // A lazy parameter cannot declare a dtype.
                factor => Param::from_tensor(factor.val().detach().cast(dtype).detach()),
            };
            let normal = Initializer::Normal { mean: 0.0, std: init_std.unwrap_or(1.0 / rank as f64) };
            let (a, b) = (factor(normal, [inputs, rank]), factor(Initializer::Zeros, [rank, outputs]));
            LoraAdapter { a, b, scale: alpha / rank as f64 }
        });
        (param.set_require_grad(false), adapter)
    }
}

/// The model without its adapters, and those by the position of their weights.
///
/// Burn shows a mapper neither an adapter nor its scale, and removes one only by merging it. So each is merged
/// with single numbers in the place of its tensors, which leaves the scale.
pub(crate) fn strip<M: Module>(model: M, catalog: &Catalog) -> (M, Vec<Option<LoraAdapter>>) {
    let mut shrink = Shrink { next: 0, catalog, taken: vec![None; catalog.len()] };
    let merged = model.map(&mut shrink).materialize();
    let mut restore = Restore { next: 0, taken: shrink.taken, adapters: vec![None; catalog.len()] };
    (merged.map(&mut restore), restore.adapters)
}

type Matrix = Param<Tensor<2>>;

/// Exchanges `param`, which is a matrix, for `other`.
fn swap<const D: usize>(param: &mut Param<Tensor<D>>, other: Matrix) -> Matrix {
    std::mem::replace((param as &mut dyn Any).downcast_mut().expect("LoRA is of matrices"), other)
}

struct Shrink<'a> {
    next: usize,
    catalog: &'a Catalog,
    taken: Vec<Option<Matrix>>,
}

impl ModuleMapper for Shrink<'_> {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let index = self.next;
        self.next += 1;
        let is_factor = self.catalog.adapted_by(index).is_some();
        if is_factor || self.catalog.has_adapter(index) {
            let number = Tensor::full([1, 1], u8::from(is_factor), (&Device::flex(), DType::F64));
            self.taken[index] = Some(swap(&mut param, Param::initialized(ParamId::new(), number)));
        }
        param
    }
}

struct Restore {
    next: usize,
    taken: Vec<Option<Matrix>>,
    adapters: Vec<Option<LoraAdapter>>,
}

impl ModuleMapper for Restore {
    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let index = self.next;
        self.next += 1;
        if let Some(base) = self.taken[index].take() {
            let scale = swap(&mut param, base).val().into_scalar();
            let [a, b] =
                [1, 2].map(|offset| self.taken[index + offset].take().expect("its factors follow it"));
            self.adapters[index] = Some(LoraAdapter { a, b, scale });
            self.next += 2;
        }
        param
    }
}
