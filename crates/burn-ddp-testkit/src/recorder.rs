//! Puts the recorder, which is this crate's shared library, in the place of NVIDIA's.

use std::ffi::OsString;
use std::io;
use std::path::Path;

const FILE: &str = "libburn_ddp_testkit.so";
const NAMES: [&str; 5] =
    ["libcuda.so", "libnccl.so.2", "libcublasLt.so.13", "libcudnn.so.9", "libcudnn_graph.so.9"];

/// The variables that make a program run on the recorder, which then writes its calls to the empty `folder`.
/// `arch` is 80 for an A100, and 90 for an H100.
pub fn record_in(folder: &Path, arch: u32) -> io::Result<[(&'static str, OsString); 4]> {
    let program = std::env::current_exe()?;
    let places = [program.with_file_name("deps").join(FILE), program.with_file_name(FILE)];
    let library = places.iter().find(|file| file.exists()).ok_or_else(|| {
        io::Error::other(format!("{FILE} is not beside {}: build the whole workspace", program.display()))
    })?;
    NAMES.iter().try_for_each(|name| std::os::unix::fs::symlink(library, folder.join(name)))?;
    Ok([
        ("LD_LIBRARY_PATH", folder.into()),
        ("BURN_DDP_RECORDING", folder.into()),
        ("BURN_DDP_RECORDED_ARCH", arch.to_string().into()),
        // At other levels CubeCL measures the GPU's peak speed, and panics when that has no bound.
        ("CUBECL_AUTOTUNE_LEVEL", "full".into()),
    ])
}
