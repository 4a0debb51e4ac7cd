//! Reads Slurm's compressed node lists, such as `gpu[07-09,12],login`.

/// The first host of `list`, where rank 0 runs, or `None` if the list is malformed.
pub(crate) fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list.trim();
    while let Some(at) = rest.find(['[', ',']) {
        host.push_str(&rest[..at]);
        if rest[at..].starts_with(',') {
            rest = "";
            break;
        }
        let (ranges, after) = rest[at + 1..].split_once(']')?;
        let first = ranges.split([',', '-']).next()?;
        if first.is_empty() || !first.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        host.push_str(first);
        rest = after;
    }
    host.push_str(rest);
    (!host.is_empty() && !host.contains(']')).then_some(host)
}

#[cfg(test)]
mod tests {
    use super::first_host;

    #[test]
    fn compressed_lists_give_their_first_host() {
        for (list, host) in [
            ("node", "node"),
            ("a,b[1-2]", "a"),
            ("gpu[007-009,12],login", "gpu007"),
            ("gpu[3,5-6]", "gpu3"),
            ("rack[2-3]-n[08-09].hpc,x", "rack2-n08.hpc"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(host));
        }
    }

    #[test]
    fn malformed_lists_are_refused() {
        for list in ["", ",a", "gpu[", "gpu[]", "gpu[a-b]", "gpu]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }
}
