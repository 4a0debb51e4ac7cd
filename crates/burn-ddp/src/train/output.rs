//! Carries a step's output to rank 0, where the metrics are.

use burn::tensor::{Device, Tensor, TensorData};
use burn::train::{ClassificationOutput, MultiLabelClassificationOutput, RegressionOutput, SequenceOutput};

/// A step's output that can travel between ranks. Burn's own outputs are.
pub trait SharedOutput: Sized {
    /// Its tensors, on the host.
    fn into_parts(self) -> Vec<TensorData>;

    /// The inverse of [`into_parts`](Self::into_parts), or `None` if a part is missing.
    fn from_parts(parts: Vec<TensorData>, device: &Device) -> Option<Self>;
}

macro_rules! shared {
    ($($output:ident { $($field:ident),* $(; $optional:ident)? })*) => {$(
        impl SharedOutput for $output {
            fn into_parts(self) -> Vec<TensorData> {
                let parts = [$(self.$field.into_data()),*].into_iter();
                parts$(.chain(self.$optional.map(Tensor::into_data)))?.collect()
            }

            fn from_parts(parts: Vec<TensorData>, device: &Device) -> Option<Self> {
                let mut parts = parts.into_iter();
                Some(Self {
                    $($field: Tensor::from_data(parts.next()?, device),)*
                    $($optional: parts.next().map(|part| Tensor::from_data(part, device)),)?
                })
            }
        }
    )*};
}
shared! {
    ClassificationOutput { loss, output, targets }
    MultiLabelClassificationOutput { loss, output, targets }
    RegressionOutput { loss, output, targets }
    SequenceOutput { loss, logits, targets; predictions }
}

impl SharedOutput for () {
    fn into_parts(self) -> Vec<TensorData> {
        Vec::new()
    }

    fn from_parts(_: Vec<TensorData>, _: &Device) -> Option<Self> {
        Some(())
    }
}
