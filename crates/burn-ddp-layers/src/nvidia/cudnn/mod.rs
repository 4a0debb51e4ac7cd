//! Convolutions and fused attention in cuDNN, through its graph API.
//!
//! [`convolution`] and [`attention`] describe a problem as a [`graph::Graph`]. A [`Plan`] is that graph with the
//! kernels that cuDNN has chosen for it.

pub(crate) mod attention;
pub(crate) mod convolution;
mod descriptor;
pub mod ffi;
mod graph;
mod plan;

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use burn_ddp_kernels::c_library::Find;
use cubecl::prelude::Client;

use self::convolution::Pass;
use self::ffi::{CUDNN_STATUS_NOT_SUPPORTED, Functions};
pub(crate) use self::graph::{ALIGNMENT, Strided};
pub(crate) use self::plan::Plan;
use super::plans::Plans;

/// Earlier versions need workarounds for attention, which NVIDIA's frontend has and we do not.
const OLDEST_FOR_ATTENTION: usize = 91_800;

/// A loaded cuDNN.
pub struct Cudnn {
    call: Functions,
    convolutions: Plans<convolution::Problem, [Arc<Plan>; 3]>,
    attentions: Plans<attention::Problem, Plan>,
}

/// A call that has failed.
#[derive(Debug, derive_more::Display)]
#[display("cuDNN error {}: {}", self.status, self.text)]
struct Failure {
    status: c_int,
    text: String,
}

impl Failure {
    /// Whether the call was valid, and cuDNN only lacks a kernel for it.
    fn is_unsupported(&self) -> bool {
        self.status / 1000 * 1000 == CUDNN_STATUS_NOT_SUPPORTED
    }
}

impl Cudnn {
    /// # Safety
    /// Each address must be that of a function with the signature in `cudnn.h`, and must stay valid until the process
    /// ends.
    pub(super) unsafe fn from_symbols(find: Find) -> Result<Self, String> {
        // SAFETY: the caller vouches for the addresses.
        let call = unsafe { Functions::find(find) }?;
        Ok(Self { call, convolutions: Plans::new(), attentions: Plans::new() })
    }

    fn version_number(&self) -> usize {
        // SAFETY: it takes nothing.
        unsafe { (self.call.version)() }
    }

    /// Such as `9.19.0`.
    pub fn version(&self) -> String {
        let version = self.version_number();
        format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }

    fn check(&self, status: c_int) -> Result<(), Failure> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.call.error_string)(status)) };
        Err(Failure { status, text: text.to_string_lossy().into_owned() })
    }

    /// The calling thread's handle. That thread is a device's, and lives as long as the process.
    fn handle(&self) -> Result<*mut c_void, Failure> {
        thread_local!(static HANDLE: Cell<*mut c_void> = const { Cell::new(std::ptr::null_mut()) });
        if HANDLE.get().is_null() {
            let mut handle = std::ptr::null_mut();
            // SAFETY: it writes one handle.
            self.check(unsafe { (self.call.create)(&mut handle) })?;
            HANDLE.set(handle);
        }
        Ok(HANDLE.get())
    }

    /// A plan for each [`Pass`], unless cuDNN lacks one.
    pub(crate) fn plan_convolution(
        &'static self,
        client: &Client,
        problem: convolution::Problem,
    ) -> Option<Arc<[Arc<Plan>; 3]>> {
        self.convolutions.get(client, problem, || {
            let [output, input, weight] = [Pass::Output, Pass::InputGradient, Pass::WeightGradient]
                .map(|pass| Plan::new(self, problem.graph(pass)));
            let plans = output?.zip(input?).zip(weight?);
            Ok(plans.map(|((output, input), weight)| [output, input, weight].map(Arc::new)))
        })
    }

    /// cuDNN compiles a kernel for each new problem, which takes it about half a second.
    pub(crate) fn plan_attention(
        &'static self,
        client: &Client,
        problem: attention::Problem,
    ) -> Option<Arc<Plan>> {
        self.attentions.get(client, problem, || {
            if self.version_number() < OLDEST_FOR_ATTENTION {
                return Ok(None);
            }
            Plan::new(self, problem.graph())
        })
    }
}
