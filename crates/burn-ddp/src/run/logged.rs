//! The program's own metrics, from a rank's values to their weighted means over all ranks.

use std::collections::BTreeMap;

use burn::tensor::{DType, Device, Tensor};
use burn_ddp_kernels::reading::Reading;
use serde::{Deserialize, Serialize};

use crate::comm::Merge;
use crate::error::{DdpError, Result};

/// A value for [`Run::log`](super::Run::log): a number or a tensor, alone or as `(value, weight)`.
///
/// A tensor stands for the mean of its elements. The weight is typically a count of samples, and is 1 if left out.
#[derive(Debug, Clone)]
pub struct Metric {
    value: Value,
    weight: usize,
}

#[derive(Debug, Clone)]
enum Value {
    Number(f64),
    Tensor(Box<Tensor<1>>),
}

impl From<f64> for Metric {
    fn from(value: f64) -> Self {
        Self { value: Value::Number(value), weight: 1 }
    }
}

impl From<f32> for Metric {
    fn from(value: f32) -> Self {
        f64::from(value).into()
    }
}

impl From<Tensor<1>> for Metric {
    fn from(value: Tensor<1>) -> Self {
        let weight = usize::from(value.dims() != [0]);
        Self { value: Value::Tensor(Box::new(value.without_autodiff())), weight }
    }
}

impl<T: Into<Self>> From<(T, usize)> for Metric {
    fn from((value, weight): (T, usize)) -> Self {
        let metric = value.into();
        Self { weight: metric.weight * weight, ..metric }
    }
}

/// For each name, the weighted sum of its values and the sum of their weights.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Sums(BTreeMap<String, (f64, f64)>);

impl Sums {
    fn add(&mut self, name: String, part: (f64, f64)) {
        let sum = self.0.entry(name).or_default();
        *sum = sum.merge(part);
    }

    pub(super) fn means(&self) -> impl Iterator<Item = (String, f64)> {
        self.0.iter().map(|(name, (sum, weight))| (name.clone(), sum / weight))
    }
}

impl Merge for Sums {
    fn merge(self, later: Self) -> Self {
        Self(self.0.merge(later.0))
    }
}

/// This rank's values in one step.
#[derive(Default)]
pub(super) struct Logged {
    sums: Sums,
    /// The tensors' names and weights.
    unread: Vec<(String, f64)>,
    tensors: Vec<Tensor<1>>,
}

/// The same, on their way to the host.
pub(super) struct Arriving {
    sums: Sums,
    unread: Vec<(String, f64)>,
    reading: Option<Reading>,
}

impl Logged {
    pub(super) fn add(&mut self, name: &str, Metric { value, weight }: Metric, device: &Device) {
        let weight = weight as f64;
        match value {
            // A mean over no samples is NaN.
            _ if weight == 0.0 => {}
            Value::Number(value) => self.sums.add(name.into(), (value * weight, weight)),
            Value::Tensor(tensor) => {
                self.unread.push((name.into(), weight));
                self.tensors.push(tensor.cast(DType::F32).mean().to_device(device));
            }
        }
    }

    pub(super) fn append(&mut self, later: Self) {
        self.sums = std::mem::take(&mut self.sums).merge(later.sums);
        self.unread.extend(later.unread);
        self.tensors.extend(later.tensors);
    }

    /// All the tensors take one copy, which is queued now.
    pub(super) fn start_reading(self) -> Arriving {
        let Self { sums, unread, tensors } = self;
        Arriving {
            sums,
            unread,
            reading: (!tensors.is_empty()).then(|| Reading::start(Tensor::cat(tensors, 0))),
        }
    }
}

impl Arriving {
    pub(super) fn wait(self) -> Result<Sums> {
        let Self { mut sums, unread, reading } = self;
        let values = reading.map_or(Ok(Vec::new()), Reading::wait).map_err(DdpError::Device)?;
        for ((name, weight), value) in unread.into_iter().zip(values) {
            sums.add(name, (f64::from(value) * weight, weight));
        }
        Ok(sums)
    }
}
