//! Writes what Burn's `save_file` would.

use std::path::Path;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};

use crate::params::{Catalog, Fetch};

/// `model` gives everything but its floats' values. Like Burn, this adds `.bpk` to a name with no extension.
pub(crate) fn write<M: Module>(
    model: &M,
    catalog: &Catalog,
    fetch: Fetch,
    file: &Path,
) -> Result<(), String> {
    let file = if file.extension().is_none() { file.with_extension("bpk") } else { file.to_owned() };
    let mut lister = Lister { catalog, fetch, next: 0, path: Vec::new(), tensors: Vec::new() };
    model.visit(&mut lister);
    let writer = burn_pack::Writer::new(lister.tensors);
    super::replace(&file, |draft| writer.write_to_file_in_place(draft).map_err(|error| error.to_string()))
}

struct Lister<'a> {
    catalog: &'a Catalog,
    fetch: Fetch,
    next: usize,
    path: Vec<String>,
    tensors: Vec<burn_pack::Tensor>,
}

impl Lister<'_> {
    fn add(&mut self, id: ParamId, data: TensorData) {
        let (bytes, shape, dtype) = data.into_parts();
        self.tensors.push(burn_pack::Tensor::new(self.path.join("."), dtype, shape, Some(id.val()), bytes));
    }
}

impl ModuleVisitor for Lister<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let index = self.next;
        let entry = &self.catalog[self.next];
        self.next += 1;
        // A parameter may be saved in another form than it has, as a `Linear` in column layout is.
        let (id, _, mapper) = param.clone().consume();
        let zeros = Tensor::<D>::zeros([1; D], (&self.catalog.device, entry.dtype)).expand(param.shape());
        let form = mapper.on_save(zeros);
        let fetch = self.fetch.clone();
        let read = move || {
            let saved = mapper.on_save(fetch(index).map_err(burn_pack::Error::IoError)?.typed());
            let data = saved.try_into_data().map_err(|error| burn_pack::Error::IoError(error.to_string()))?;
            Ok(data.into_parts().0)
        };
        let name = self.path.join(".");
        let dtype = form.dtype();
        let shape = form.shape();
        let bytes = shape.num_elements() * dtype.size();
        self.tensors.push(burn_pack::Tensor::deferred(name, dtype, shape, Some(id.val()), bytes, read));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.transform_for_save().val().into_data());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, param.transform_for_save().val().into_data());
    }
}
