//! What the recorder writes, in the folder that `BURN_DDP_RECORDING` names.
//!
//! `rank-N.log` has a line for each call: `launch MODULE`, `library FUNCTION`, `collective`, `copy BYTES`,
//! `allocate BYTES` or `wait`. Each module's PTX is `MODULE.ptx`, and its name begins with its kernel's.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;

static FOLDER: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("BURN_DDP_RECORDING").map(Into::into));

pub(crate) fn is_on() -> bool {
    FOLDER.is_some()
}

fn folder() -> &'static PathBuf {
    FOLDER.as_ref().expect("BURN_DDP_RECORDING names the recorder's folder")
}

pub(crate) fn note(line: std::fmt::Arguments) {
    static LOG: LazyLock<File> = LazyLock::new(|| {
        let name = format!("rank-{}.log", std::env::var("RANK").unwrap_or("0".into()));
        File::options()
            .create(true)
            .append(true)
            .open(folder().join(name))
            .expect("the folder can be written")
    });
    (&*LOG).write_all(format!("{line}\n").as_bytes()).expect("the log can be written");
}

pub(crate) fn keep_module(name: &str, ptx: &[u8]) {
    std::fs::write(folder().join(format!("{name}.ptx")), ptx).expect("the folder can be written");
}
