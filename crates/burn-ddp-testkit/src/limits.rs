//! Makes a rank run out of something.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

fn limit(resource: Resource, current: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: current.or(maximum), maximum }).expect("a lower limit");
}

/// Caps this process's writable memory.
pub fn limit_memory(bytes: u64) {
    limit(Resource::Data, Some(bytes));
}

/// Makes this process's writes fail past `bytes` of a file, or with `None` lifts that again.
pub fn limit_file_size(bytes: Option<u64>) {
    // With a handler, the write fails instead of killing the process.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default()).expect("a handler");
    limit(Resource::Fsize, bytes);
}
