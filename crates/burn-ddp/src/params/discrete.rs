//! A model's integer and boolean tensors. They never train, so they are only copied about.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};

/// Their values as 64-bit integers, in visiting order.
pub(crate) fn read<M: Module>(model: &M) -> Vec<TensorData> {
    struct Read(Vec<TensorData>);
    impl ModuleVisitor for Read {
        fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
            self.0.push(param.base().into_data().convert_dtype(DType::I64));
        }

        fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
            self.0.push(param.base().int().into_data().convert_dtype(DType::I64));
        }
    }
    let mut read = Read(Vec::new());
    model.visit(&mut read);
    read.0
}

/// Puts back what [`read`] gave for a model of the same shapes.
pub(crate) fn write<M: Module>(model: M, values: Vec<TensorData>) -> M {
    struct Write(std::vec::IntoIter<TensorData>);
    impl ModuleMapper for Write {
        fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
            let data = self.0.next().expect("a value for each tensor");
            param.map(|old| Tensor::from_data(data, (&old.device(), old.dtype())))
        }

        fn map_bool<const D: usize>(&mut self, param: Param<Tensor<D, Bool>>) -> Param<Tensor<D, Bool>> {
            let data = self.0.next().expect("a value for each tensor");
            param.map(|old| Tensor::<D, Int>::from_data(data, &old.device()).bool())
        }
    }
    if values.is_empty() { model } else { model.map(&mut Write(values.into_iter())) }
}
