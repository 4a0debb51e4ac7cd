//! Stands in for `mpiexec` towards the MPICH in this process.
//!
//! MPICH asks its launcher for the other ranks' addresses, in lines of text on a socket. That protocol is PMI-1.
//! Each rank answers its own MPICH, and at a barrier the ranks share what they were told over the control plane.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

pub(super) type Entries = BTreeMap<String, String>;

/// Answers until the socket closes, or MPICH gives up. `share` takes this rank's new entries, and gives all ranks'.
pub(super) fn serve(
    socket: UnixStream,
    world_size: usize,
    mut share: impl FnMut(Entries) -> Option<Entries>,
) -> Result<(), String> {
    // Each rank counts as a machine of its own. Ours is the only shared memory, so a kill leaves no files behind.
    let mut known = Entries::from([("PMI_process_mapping".into(), format!("(vector,(0,{world_size},1))"))]);
    let mut new = Entries::new();
    for line in BufReader::new(&socket).lines().map_while(Result::ok) {
        let field = |name: &str| {
            let mut fields = line.split(' ').filter_map(|field| field.split_once('='));
            fields.find(|(key, _)| *key == name).map_or("", |(_, value)| value)
        };
        let answer = match field("cmd") {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => "maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum appnum=0".into(),
            "get_my_kvsname" => "my_kvsname kvsname=job".into(),
            "get_universe_size" => format!("universe_size size={world_size}"),
            "put" => {
                new.insert(field("key").into(), field("value").into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match known.get(field("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=no_such_key value=unknown".into(),
            },
            "barrier_in" => {
                // After a fault MPICH gets no answer. It would end the process over an error.
                let Some(all) = share(std::mem::take(&mut new)) else { continue };
                known.extend(all);
                "barrier_out".into()
            }
            "finalize" => "finalize_ack".into(),
            "abort" => return Err("MPICH gave up, and has printed why".into()),
            other => {
                return Err(format!("MPICH asked its launcher for `{other}`, which only `mpiexec` can give"));
            }
        };
        if (&socket).write_all(format!("cmd={answer}\n").as_bytes()).is_err() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_found_only_after_a_barrier_and_an_unknown_request_is_an_error() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let share = |mut own: Entries| own.insert("b".into(), "2".into()).is_none().then_some(own);
        let server = std::thread::spawn(move || serve(ours, 2, share));
        let mut answers = BufReader::new(&theirs).lines();
        let mut ask = |request: &str| {
            writeln!(&theirs, "cmd={request}").unwrap();
            answers.next().map(Result::unwrap).unwrap_or_default()
        };
        assert!(ask("put kvsname=job key=a value=x=1").contains("rc=0"));
        assert!(ask("get kvsname=job key=b").contains("rc=-1"));
        assert_eq!(ask("barrier_in"), "cmd=barrier_out");
        assert!(ask("get kvsname=job key=a").ends_with("value=x=1"));
        assert!(ask("get kvsname=job key=b").ends_with("value=2"));
        assert_eq!(ask("spawn"), "");
        assert!(server.join().unwrap().unwrap_err().contains("`spawn`"));
    }
}
