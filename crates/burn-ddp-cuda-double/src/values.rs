//! The elements of a buffer in host memory, whatever their type.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Type {
    #[default]
    F32,
    F16,
    Bf16,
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
            }
        }
    }

    pub(crate) fn set(self, at: usize, value: f64) {
        // SAFETY: as in `get`.
        unsafe {
            match self.of {
                Type::F32 => (self.address as *mut f32).add(at).write(value as f32),
                Type::F16 => (self.address as *mut f16).add(at).write(f16::from_f64(value)),
                Type::Bf16 => (self.address as *mut bf16).add(at).write(bf16::from_f64(value)),
            }
        }
    }
}

/// Scribbles on a workspace, as a library may.
pub(crate) fn use_workspace(address: usize, bytes: usize) {
    // SAFETY: as in `get`.
    unsafe { std::ptr::write_bytes(address as *mut u8, 0xff, bytes) };
}

/// Acts on the process's quirk, and gives the factor by which results are off.
pub(crate) fn misbehave() -> f64 {
    match std::env::var(crate::QUIRK).as_deref() {
        Ok("wrong") => 1.02,
        Ok("crash") => std::process::abort(),
        Ok("hang") => loop {
            std::thread::park();
        },
        _ => 1.0,
    }
}
