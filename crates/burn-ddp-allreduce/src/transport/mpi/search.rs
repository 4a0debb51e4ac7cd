//! Finds the MPI library that goes with the job's launcher.

use std::ffi::OsString;

use burn_ddp_common::python;
use burn_ddp_kernels::c_library::Loaded;
use burn_ddp_launch::internal::LaunchersMpi;

use super::library::{Family, Library};

const CHOSEN: &str = "BURN_DDP_MPI_LIBRARY";

const MPICH_FILE: &str = if cfg!(target_os = "macos") { "libmpi.12.dylib" } else { "libmpi.so.12" };
/// Where Debian, Fedora and Homebrew put it, if the system's loader does not find [`MPICH_FILE`].
const OTHER_MPICH_FILES: [&str; 3] =
    ["libmpich.so.12", "/usr/lib64/mpich/lib/libmpi.so.12", "/opt/homebrew/lib/libmpi.12.dylib"];
const OPEN_MPI_FILES: [&str; 4] = [
    "libmpi.so.40",
    "/usr/lib64/openmpi/lib/libmpi.so.40",
    "libmpi.40.dylib",
    "/opt/homebrew/lib/libmpi.40.dylib",
];

const MISSING: &str = "tensors go between machines over MPI, and no MPICH was found on this one: run \
    `pip install mpich` on every machine, or install the system's `mpich` package";

/// The library, and whether the launcher has prepared its start. Otherwise it is MPICH, and the ranks start it.
pub(super) fn find(launchers: Option<LaunchersMpi>) -> Result<(Library, bool), String> {
    let library = match std::env::var_os(CHOSEN).filter(|file| !file.is_empty()) {
        Some(file) => {
            load(&[&file]).map_err(|error| format!("{CHOSEN} is {}, but {error}", file.display()))?
        }
        None => {
            let open_mpi = || load(&open_mpi_files()).ok();
            let mpich = || load(&mpich_files()).ok();
            let found = match launchers {
                Some(LaunchersMpi::Pmix) => open_mpi().or_else(mpich),
                Some(LaunchersMpi::Pmi) | None => mpich(),
            };
            found.ok_or(MISSING)?
        }
    };
    match (library.family, launchers) {
        (Family::OpenMpi, Some(_)) | (Family::Mpich, Some(LaunchersMpi::Pmi)) => Ok((library, true)),
        (Family::Mpich, _) => Ok((library, false)),
        (Family::OpenMpi, None) => {
            Err(format!("{CHOSEN} names Open MPI, which starts only under `mpirun` or `srun`"))
        }
    }
}

fn load(files: &[impl AsRef<std::ffi::OsStr>]) -> Result<Library, String> {
    // SAFETY: these are the files that MPI's packages install, or the one that the user has named as MPI.
    unsafe { Library::new(Loaded::first_of(files)?) }
}

/// The one beside the `mpirun` on `PATH` comes first, since a cluster often has several.
fn open_mpi_files() -> Vec<OsString> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let programs = std::env::split_paths(&path).find(|folder| folder.join("mpirun").exists());
    let beside = programs.map(|folder| folder.join("../lib").join(OPEN_MPI_FILES[0]).into());
    beside.into_iter().chain(OPEN_MPI_FILES.map(Into::into)).collect()
}

/// Python's comes first, so that `pip install mpich` is a cure for any trouble with the system's.
fn mpich_files() -> Vec<OsString> {
    let installed = python::prefixes().map(|prefix| prefix.join("lib").join(MPICH_FILE).into());
    installed.chain([MPICH_FILE.into()]).chain(OTHER_MPICH_FILES.map(Into::into)).collect()
}
