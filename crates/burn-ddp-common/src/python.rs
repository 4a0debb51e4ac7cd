//! Where `pip` has put native libraries, for the first Python on `PATH`.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// The folders whose `lib` has the libraries of `pip install` and of `pip install --user`.
pub fn prefixes() -> impl Iterator<Item = PathBuf> {
    paths("[sysconfig.get_path('data'), site.getuserbase()]").into_iter()
}

/// The `lib` folder of each of NVIDIA's wheels, such as `site-packages/nvidia/cudnn/lib`.
pub fn nvidia_folders() -> &'static [PathBuf] {
    static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        // Python prefers a user's own packages, except in a virtual environment.
        let sites = "sorted([site.getusersitepackages(), *sys.path], key=lambda path: \
                     sys.prefix == sys.base_prefix or not path.startswith(sys.prefix))";
        paths(sites).iter().flat_map(|site| wheels(site)).collect()
    });
    &FOLDERS
}

fn wheels(site: &Path) -> Vec<PathBuf> {
    let entries = site.join("nvidia").read_dir().into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries.map(|wheel| wheel.path().join("lib")).collect();
    folders.sort();
    folders
}

/// Evaluates a Python list of paths. It is empty without a Python.
fn paths(list: &str) -> Vec<PathBuf> {
    let script = format!("import site, sys, sysconfig; print(*{list}, sep='\\n')");
    let ask = |python: &str| {
        // Without `-I`, a `sysconfig.py` in the current folder would be run.
        let output = Command::new(python).args(["-I", "-c", &script]).stderr(Stdio::null()).output().ok()?;
        if output.status.success() { String::from_utf8(output.stdout).ok() } else { None }
    };
    ["python3", "python"].into_iter().find_map(ask).unwrap_or_default().lines().map(PathBuf::from).collect()
}
