//! Packs many tensors into one flat bucket, scaling, casting and measuring them in the same pass.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorReadError};

use crate::AnyTensor;
pub use crate::arguments::{Pack, Piece, SquaredNorm};
use crate::costs::{self, Cost};

impl Pack {
    /// Copies `source` whole, times `scale`.
    pub fn whole(source: AnyTensor, keep: f64, scale: f64) -> Self {
        let pieces = vec![Piece { from: Some((0, 0)), len: source.elements() }];
        Self { sources: vec![source], pieces, keep, scale }
    }

    /// Writes into `bucket`, in place unless it is shared, or else into a new one of `dtype`.
    /// Also returns the squared norm of what was read, before scaling.
    pub fn run(
        mut self,
        bucket: Option<Tensor<1>>,
        dtype: DType,
        device: &Device,
    ) -> (Tensor<1>, SquaredNorm) {
        let len: usize = self.pieces.iter().map(|piece| piece.len).sum();
        let bucket = bucket.unwrap_or_else(|| {
            self.keep = 0.0;
            if !crate::has_cube_kernels(device) {
                crate::make_room(len * dtype.size());
            }
            Tensor::empty([len], (device, dtype))
        });
        assert_eq!(bucket.dims(), [len], "the pieces must tile the bucket");
        if len == 0 {
            return (bucket, SquaredNorm::Host(0.0));
        }
        // The CubeCL kernel computes in f32.
        #[cfg(feature = "cube")]
        if crate::has_cube_kernels(device) && bucket.dtype() != DType::F64 {
            return crate::cube::pack::run(self, bucket);
        }
        crate::cpu::pack::run(self, bucket)
    }
}

impl SquaredNorm {
    /// The squared norm of `tensor`, accumulated in at least f32.
    pub fn of(tensor: AnyTensor) -> Self {
        #[cfg(feature = "cube")]
        if tensor.elements() > 0 && crate::has_cube_kernels(&tensor.device()) {
            return crate::cube::pack::measure(Pack::whole(tensor, 0.0, 1.0));
        }
        Self::Host(crate::cpu::pack::squared_norm(tensor))
    }

    /// Norms whose sum is that of these ranges of flat tensors. A GPU measures them all in one launch.
    pub fn of_ranges(mut ranges: Vec<(Tensor<1>, Range<usize>)>) -> Vec<Self> {
        ranges.retain(|(_, range)| !range.is_empty());
        #[cfg(feature = "cube")]
        if let Some((first, _)) = ranges.first()
            && crate::has_cube_kernels(&first.device())
            && ranges.iter().all(|(flat, _)| flat.dtype() == first.dtype())
        {
            let mut pack = Pack { sources: Vec::new(), pieces: Vec::new(), keep: 0.0, scale: 1.0 };
            for (flat, range) in ranges {
                pack.pieces.push(Piece { from: Some((pack.sources.len(), range.start)), len: range.len() });
                pack.sources.push(flat.into());
            }
            return vec![crate::cube::pack::measure(pack)];
        }
        ranges.into_iter().map(|(flat, range)| Self::of(AnyTensor::section(&flat, range).into())).collect()
    }

    /// The sum of `norms`, with at most one read from the device.
    pub fn total(norms: impl IntoIterator<Item = Self>) -> Result<f64, TensorReadError> {
        let (mut total, on_device) = Self::add_up(norms);
        if let Some(rest) = on_device {
            costs::count(Cost::Read);
            total += f64::from(rest.try_into_scalar::<f32>()?);
        }
        Ok(total)
    }

    /// The sum of `norms` as one f32 on `device`, without a read.
    pub fn total_on(device: &Device, norms: impl IntoIterator<Item = Self>) -> Tensor<1> {
        match Self::add_up(norms) {
            (known, None) => Tensor::full([1], known, (device, DType::F32)),
            (0.0, Some(rest)) => rest,
            (known, Some(rest)) => rest.add_scalar(known),
        }
    }

    /// The sum of those that are known, and that of the others.
    fn add_up(norms: impl IntoIterator<Item = Self>) -> (f64, Option<Tensor<1>>) {
        let mut known = 0.0;
        let mut parts = Vec::new();
        for norm in norms {
            match norm {
                Self::Host(value) => known += value,
                Self::Device(part) => parts.push(part),
            }
        }
        #[cfg(feature = "cube")]
        if parts.first().is_some_and(|part| crate::has_cube_kernels(&part.device())) {
            return (known, Some(crate::cube::total::of(parts)));
        }
        (known, (!parts.is_empty()).then(|| Tensor::cat(parts, 0).sum()))
    }
}
