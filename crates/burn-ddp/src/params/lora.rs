//! Puts Burn's LoRA adapters on a model, and takes them off, without touching its weights.

use std::any::Any;

use burn::module::{Initializer, Lora, LoraAdapter, Module, ModuleMapper, Param, ParamId, Reparameterizer};
use burn::tensor::{DType, Device, Tensor};

use super::catalog::Scales;
use super::walk::{unshared, without_values};
use super::{Catalog, Entry, refusal};

/// Burn's `model.apply_lora(lora)`, except that lazy weights stay lazy. Burn's loads them all, so every rank
/// would hold the whole model. Clones of the model stay as they are, and so do the adapters of an earlier call.
///
/// The group must match a matrix, and no convolution or weight that has an adapter. Otherwise
/// [`DdpConfig::init`](crate::DdpConfig::init) returns an error for the model, and a forward pass panics with it.
///
/// ```
/// # use burn::{module::Lora, nn::LinearConfig, tensor::Device};
/// let model = LinearConfig::new(100_000, 100_000).init(&Device::flex().autodiff());
/// let model = burn_ddp::apply_lora(model, Lora::new(8, 16.0));
/// assert!(model.weight.adapter().is_some() && !model.weight.is_initialized());
/// ```
#[doc(alias("get_peft_model"))]
pub fn apply_lora<M: Module>(model: M, lora: Lora) -> M {
    let Ok(catalog) = Catalog::of(&model) else { return model };
    if let Err(reason) = check(&lora, &catalog) {
        return refusal::mark(model, reason);
    }
    let is_first = !catalog.has_adapters();
    unshared(model).apply_reparameterization(Lazily { lora, is_first })
}

fn check(lora: &Lora, catalog: &Catalog) -> Result<(), String> {
    let group = &lora.param_group;
    let is_member =
        |index: &usize| catalog.adapted_by(*index).is_none() && catalog[*index].is_member_of(group);
    let members: Vec<_> = catalog.weights().filter(is_member).collect();
    let find = |is_wanted: fn(&Entry) -> bool| {
        members.iter().map(|index| &catalog[*index]).find(|entry| is_wanted(entry))
    };
    let is_everything = group.matches(&ParamId::new(), None);
    if lora.rank == 0 {
        return Err("LoRA's rank is 0, but must be at least 1".into());
    }
    if let Some(Entry { path, .. }) = find(|entry| entry.shape.len() > 2)
        && !is_everything
    {
        return Err(format!(
            "LoRA's group matches `{path}`, but only matrices take adapters: exclude it, and unfreeze it to train it whole"
        ));
    }
    if let Some(Entry { path, .. }) = find(|entry| entry.reparameterized) {
        return Err(format!(
            "LoRA's group matches `{path}`, which has an adapter or another reparameterization already"
        ));
    }
    match find(|entry| entry.shape.len() == 2) {
        Some(_) => Ok(()),
        None => Err(format!(
            "LoRA's group matches no matrix of the model, whose first weight is `{}`",
            catalog[0].path
        )),
    }
}

impl Catalog {
    pub(crate) fn has_adapters(&self) -> bool {
        (0..self.len()).any(|index| self.has_adapter(index))
    }

    /// Reads the scales of the adapters of `model`, which must hold its own weights.
    pub(crate) fn with_scales<M: Module>(mut self, model: &M) -> Self {
        if self.has_adapters() && self.foreign_reparameterization().is_none() {
            let adapters = self.entries.iter().zip(strip(model.clone(), &self).1);
            self.scales =
                adapters.filter_map(|(entry, adapter)| Some((entry.path.clone(), adapter?.scale))).collect();
        }
        self
    }

    /// Refuses a checkpoint or file whose adapters were trained at other scales than this model's.
    pub(crate) fn check_scales(&self, saved: &Scales) -> Result<(), String> {
        for base in (0..self.len()).filter(|index| self.has_adapter(*index)) {
            let path = &self[base].path;
            let rank = self[base + 1].shape[1] as f64;
            if let (Some(theirs), Some(ours)) = (saved.get(path), self.scales.get(path))
                && theirs != ours
            {
                let theirs = theirs * rank;
                let ours = ours * rank;
                return Err(format!(
                    "the adapter of `{path}` was trained with an alpha of {theirs}, and has {ours} in this model"
                ));
            }
        }
        Ok(())
    }
}

struct Lazily {
    lora: Lora,
    /// The first call freezes all that it does not adapt, and later ones leave that as it is.
    is_first: bool,
}

impl Reparameterizer for Lazily {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        let Lora { rank, alpha, init_std, dtype, ref param_group } = self.lora;
        let is_factor = path.ends_with("lora.a") || path.ends_with("lora.b");
        let adapter = (D == 2 && !is_factor && param_group.matches(&param.id, Some(path))).then(|| {
            let base = without_values(&param).base();
            let [inputs, outputs] = base.shape().dims();
            let device = base.device();
            let dtype = dtype.map_or(base.dtype(), DType::from);
            let factor = |initializer: Initializer, shape| match initializer.init(shape, &device) {
                factor if without_values(&factor).dtype() == dtype => factor,
                // A lazy parameter cannot declare a dtype.
                factor => Param::from_tensor(factor.val().detach().cast(dtype).detach()),
            };
            let normal = Initializer::Normal { mean: 0.0, std: init_std.unwrap_or(1.0 / rank as f64) };
            let a = factor(normal, [inputs, rank]);
            let b = factor(Initializer::Zeros, [rank, outputs]);
            LoraAdapter { a, b, scale: alpha / rank as f64 }
        });
        (if self.is_first || adapter.is_some() { param.set_require_grad(false) } else { param }, adapter)
    }
}

/// Separates the model from its adapters, which are returned by the position of their weights.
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
