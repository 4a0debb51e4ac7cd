//! This process's resident size, as Linux reports it. Other systems give `None`.

/// The bytes resident now.
pub fn bytes() -> Option<usize> {
    status("VmRSS:")
}

/// The most bytes that have been resident.
pub fn peak_bytes() -> Option<usize> {
    status("VmHWM:")
}

fn status(key: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next())?;
    Some(kibibytes.parse::<usize>().ok()? << 10)
}
