//! A socket between every two ranks.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

pub(crate) struct Wires(Vec<Option<UnixStream>>);

impl Wires {
    pub(crate) fn connect(job: u64, rank: usize, size: usize) -> io::Result<Self> {
        let address = |rank: usize| SocketAddr::from_abstract_name(format!("burn-ddp-double-{job}-{rank}"));
        let listener = UnixListener::bind_addr(&address(rank)?)?;
        let mut wires = Vec::from_iter((0..size).map(|_| None));
        for (peer, wire) in wires.iter_mut().enumerate().take(rank) {
            let mut stream = loop {
                match UnixStream::connect_addr(&address(peer)?) {
                    Ok(stream) => break stream,
                    Err(_) => std::thread::sleep(Duration::from_millis(5)),
                }
            };
            stream.write_all(&[rank as u8])?;
            *wire = Some(stream);
        }
        for _ in rank + 1..size {
            let mut stream = listener.accept()?.0;
            let mut peer = [0];
            stream.read_exact(&mut peer)?;
            wires[usize::from(peer[0])] = Some(stream);
        }
        Ok(Self(wires))
    }

    pub(crate) fn send(&self, peer: usize, bytes: &[u8]) -> io::Result<()> {
        let Some(mut wire) = self.0[peer].as_ref() else { return Ok(()) };
        wire.write_all(&[&bytes.len().to_ne_bytes()[..], bytes].concat())
    }

    pub(crate) fn receive(&self, peer: usize) -> io::Result<Vec<u8>> {
        let mut wire = self.0[peer].as_ref().expect("another rank");
        let mut len = [0; size_of::<usize>()];
        wire.read_exact(&mut len)?;
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        wire.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Every rank's bytes.
    pub(crate) fn share(&self, own: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        std::thread::scope(|scope| {
            for peer in 0..self.0.len() {
                scope.spawn(move || self.send(peer, own));
            }
            let from =
                |peer: usize| if self.0[peer].is_some() { self.receive(peer) } else { Ok(own.to_vec()) };
            (0..self.0.len()).map(from).collect()
        })
    }

    pub(crate) fn cut(&self) {
        self.0.iter().flatten().for_each(|wire| _ = wire.shutdown(Shutdown::Both));
    }
}
