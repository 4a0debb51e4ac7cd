//! This process's resident size, as Linux reports it. Other systems give `None`.

/// The bytes resident now.
pub fn bytes() -> Option<usize> {
    status("VmRSS")
}

/// The most bytes that have been resident.
pub fn peak_bytes() -> Option<usize> {
    status("VmHWM")
}

fn status(key: &str) -> Option<usize> {
    let size = burn_ddp_os::proc::status("self", key)?;
    let kibibytes: usize = size.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}
