//! The elements of a buffer in host memory, whatever their type.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Type {
    F32,
    F16,
    Bf16,
    I32,
    I64,
    Bool,
}

impl Type {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The nearest value that it can hold.
    pub(crate) fn round(self, value: f64) -> f64 {
        match self {
            Self::F32 => (value as f32).into(),
            Self::F16 => f16::from_f64(value).into(),
            Self::Bf16 => bf16::from_f64(value).into(),
            Self::I32 | Self::I64 | Self::Bool => value.trunc(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Values {
    pub(crate) address: usize,
    pub(crate) of: Type,
}

impl Values {
    pub(crate) fn get(self, at: usize) -> f64 {
        // SAFETY: the library's caller vouches for its buffers.
        unsafe {
            match self.of {
                Type::F32 => (self.address as *const f32).add(at).read().into(),
                Type::F16 => (self.address as *const f16).add(at).read().into(),
                Type::Bf16 => (self.address as *const bf16).add(at).read().into(),
                Type::I32 => (self.address as *const i32).add(at).read().into(),
                other => panic!("the double reads no {other:?} as a number"),
            }
        }
    }

    pub(crate) fn bits(self) -> u64 {
        assert_eq!(self.of, Type::I64);
        // SAFETY: as in `get`.
        unsafe { (self.address as *const u64).read() }
    }

    pub(crate) fn set(self, at: usize, value: f64) {
        // SAFETY: as in `get`.
        unsafe {
            match self.of {
                Type::F32 => (self.address as *mut f32).add(at).write(value as f32),
                Type::F16 => (self.address as *mut f16).add(at).write(f16::from_f64(value)),
                Type::Bf16 => (self.address as *mut bf16).add(at).write(bf16::from_f64(value)),
                other => panic!("the double writes no {other:?}"),
            }
        }
    }
}

/// Scribbles on a workspace, as a library may.
pub(crate) fn use_workspace(address: usize, bytes: usize) {
    if bytes > 0 {
        // SAFETY: as in `get`.
        unsafe { std::ptr::write_bytes(address as *mut u8, 0xff, bytes) };
    }
}

/// How far `address` would be from a multiple of 256 on a GPU. CubeCL's CPU runtime aligns its buffers only to 32.
pub(crate) fn as_on_a_gpu(address: usize) -> usize {
    address % if crate::cuda::recording::is_on() { 256 } else { 32 }
}
