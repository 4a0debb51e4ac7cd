//! Keeps each distinct call to cuBLASLt and each graph for cuDNN, so that the real libraries can judge them later.
//!
//! They go to the folder that [`FOLDER`] names, a file each. `tests/real` reads them.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use serde::{Deserialize, Serialize};

use crate::cuda::cublas_lt::Matmul;
use crate::cuda::cudnn::Descriptor;

/// The variable that names the folder.
pub const FOLDER: &str = "BURN_DDP_TEST_CALLS";

/// What the real library is asked to accept.
#[derive(Hash, Serialize, Deserialize)]
pub enum Call {
    /// The arguments of `cublasLtMatmul`.
    Matmul(Box<Matmul>),
    /// An operation graph, which must have a plan.
    Graph(Descriptor),
    /// A variant pack.
    Pack(Descriptor),
}

pub(crate) fn keep(call: impl FnOnce() -> Call) {
    static PLACE: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::var_os(FOLDER).map(Into::into));
    static KEPT: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    let Some(folder) = &*PLACE else { return };
    let call = call();
    let mut hasher = DefaultHasher::new();
    call.hash(&mut hasher);
    if KEPT.lock().unwrap().insert(hasher.finish()) {
        // Other processes may write the same call, and tests kill some.
        let draft = folder.join(format!("{}-{:016x}.draft", std::process::id(), hasher.finish()));
        std::fs::write(&draft, serde_json::to_vec(&call).expect("it is plain data"))
            .and_then(|()| std::fs::rename(&draft, folder.join(format!("{:016x}.json", hasher.finish()))))
            .expect("the folder of calls can be written");
    }
}
