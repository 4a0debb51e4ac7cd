//! What Linux's `/proc` says of a process. Other systems, and a process that has gone, give `None` or nothing.

use std::fmt::Display;
use std::fs;
use std::path::Path;

/// The value in the first line `name: value` of a file such as `/proc/cpuinfo`.
pub fn field(file: impl AsRef<Path>, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

/// A field of the status of `process`, which is a process id, a thread id or `"self"`.
pub fn status(process: impl Display, name: &str) -> Option<String> {
    field(format!("/proc/{process}/status"), name)
}

/// The letter that `ps` shows: `R` for running, `S` for asleep, `T` for stopped, `Z` for a zombie.
pub fn state(process: impl Display) -> Option<char> {
    status(process, "State")?.chars().next()
}

/// The ids of the threads of `process`.
pub fn threads(process: impl Display) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The ids of a process's direct children, oldest first.
pub fn children(pid: u32) -> Vec<u32> {
    let of_thread = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children"));
    let lists: String = threads(pid).into_iter().flat_map(of_thread).collect();
    lists.split_whitespace().flat_map(str::parse).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_listed_with_its_parent_until_it_has_gone() {
        let own = std::process::id();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        assert!(children(own).contains(&child.id()));
        assert_eq!(status(child.id(), "PPid"), Some(own.to_string()));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(state(child.id()), None);
    }
}
