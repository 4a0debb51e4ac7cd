//! A TCP listener that hands on only the connections that prove they know the job's secret.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{LaunchError, lock, secret};

const GREETING: &[u8; 8] = b"burnddp1";
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(5);
/// The most connections that may be waiting to prove the secret. Past that the oldest is dropped, so that idle
/// connections cannot lock ranks out.
const MAX_UNPROVEN: usize = 128;

/// How long the rest of a job may still take to arrive, once a connection has had another secret. That one may well
/// have been a stranger's, which must not end a job that is complete.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(10);

/// When this process first refused a connection for its secret, since refusals were last forgotten.
static REFUSED: Mutex<Option<Instant>> = Mutex::new(None);

/// The error for a job that still lacks ranks, if those seem to have been refused for their secret.
pub(crate) fn overdue_refusal() -> Option<String> {
    lock(&REFUSED).take_if(|at| at.elapsed() > AFTER_A_REFUSAL)?;
    Some(format!(
        "ranks are missing, and a machine was turned away for having another secret: {}",
        secret::cures()
    ))
}

/// The job is complete, so whoever was turned away was no part of it.
pub(crate) fn forget_refusals() {
    *lock(&REFUSED) = None;
}

/// A port at which connections wait until it is opened.
pub(crate) struct Door {
    listener: TcpListener,
    port: u16,
}

impl Door {
    /// Port 0 picks a free one.
    pub(crate) fn bind(loopback_only: bool, port: u16) -> Result<Self, LaunchError> {
        let refused = |error: io::Error| match error.kind() {
            ErrorKind::AddrInUse => LaunchError::PortTaken { port },
            _ => LaunchError::system(format!("listen on port {port}"), error),
        };
        let listener = listen(loopback_only, port).map_err(refused)?;
        Ok(Self { port: listener.local_addr().map_err(refused)?.port(), listener })
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// Runs `serve` on a thread of its own for each proven connection.
    pub(crate) fn open(self, secret: &str, serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Gate {
        let closed = Arc::new(AtomicBool::new(false));
        let stop = closed.clone();
        let secret = Arc::<str>::from(secret);
        let thread = crate::threads::spawn(move || accept(&self.listener, &stop, &secret, Arc::new(serve)));
        Gate { port: self.port, closed, thread: Some(thread) }
    }
}

/// Listens until dropped.
pub(crate) struct Gate {
    port: u16,
    closed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Gate {
    pub(crate) fn port(&self) -> u16 {
        self.port
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        // A connection is the portable way to wake a thread out of `accept`.
        let own = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), self.port());
        if TcpStream::connect_timeout(&own, HANDSHAKE_LIMIT).is_ok()
            && let Some(thread) = self.thread.take()
        {
            let _ = thread.join();
        }
    }
}

fn listen(loopback_only: bool, port: u16) -> io::Result<TcpListener> {
    if loopback_only {
        return TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    }
    // One IPv6 socket takes both families, unless the machine has no IPv6 or is set to keep them apart.
    let takes_ipv4 = |both: &TcpListener| {
        both.local_addr().and_then(|own| TcpStream::connect((Ipv4Addr::LOCALHOST, own.port()))).is_ok()
    };
    let both = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).ok().filter(takes_ipv4);
    both.map_or_else(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)), Ok)
}

fn accept(
    listener: &TcpListener,
    closed: &AtomicBool,
    secret: &Arc<str>,
    serve: Arc<dyn Fn(TcpStream) + Send + Sync>,
) {
    let unproven = Arc::new(Mutex::new(BTreeMap::new()));
    for (id, stream) in listener.incoming().enumerate() {
        if closed.load(Ordering::SeqCst) {
            return;
        }
        let Ok((handle, mut stream)) = stream.and_then(|stream| Ok((stream.try_clone()?, stream))) else {
            // Out of descriptors: give the handshakes in progress time to end.
            std::thread::sleep(Duration::from_millis(50));
            continue;
        };
        let mut waiting = lock(&unproven);
        waiting.insert(id, handle);
        if waiting.len() > MAX_UNPROVEN
            && let Some((_, oldest)) = waiting.pop_first()
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        drop(waiting);
        let unproven = unproven.clone();
        let secret = secret.clone();
        let serve = serve.clone();
        let _ = std::thread::Builder::new().spawn(move || {
            let proven = challenge(&mut stream, &secret).is_ok();
            lock(&unproven).remove(&id);
            if proven {
                serve(stream);
            }
        });
    }
}

/// Each side signs the other's random number, so the secret never crosses the wire.
fn challenge(stream: &mut TcpStream, secret: &str) -> io::Result<()> {
    let deadline = Instant::now() + HANDSHAKE_LIMIT;
    stream.set_nodelay(true)?;
    let ours = secret::nonce()?;
    stream.write_all(&[&GREETING[..], &ours].concat())?;
    let answer: [u8; 64] = read_by(stream, deadline)?;
    let (proof, theirs) = answer.split_at(32);
    if sign(secret, b"client", &ours).verify_slice(proof).is_err() {
        lock(&REFUSED).get_or_insert_with(Instant::now);
        stream.write_all(&[0; 32])?;
        return Err(ErrorKind::PermissionDenied.into());
    }
    stream.write_all(&sign(secret, b"server", theirs).finalize().into_bytes())
}

/// Connects to a [`Gate`]. `PermissionDenied` and `InvalidData` mean that retrying is pointless.
pub(crate) fn enter(host: &str, port: u16, secret: &str) -> io::Result<TcpStream> {
    prove(connect(host, port)?, secret, HANDSHAKE_LIMIT)
}

/// The handshake of [`enter`].
pub(crate) fn prove(mut stream: TcpStream, secret: &str, limit: Duration) -> io::Result<TcpStream> {
    let deadline = Instant::now() + limit;
    let greeting: [u8; 40] = read_by(&mut stream, deadline)?;
    let Some(theirs) = greeting.strip_prefix(GREETING) else {
        return Err(io::Error::new(ErrorKind::InvalidData, "another program holds that port"));
    };
    let ours = secret::nonce()?;
    let proof = sign(secret, b"client", theirs).finalize().into_bytes();
    stream.write_all(&[&proof[..], &ours].concat())?;
    let answer: [u8; 32] = read_by(&mut stream, deadline)?;
    match sign(secret, b"server", &ours).verify_slice(&answer) {
        Ok(()) => Ok(stream),
        Err(_) => Err(io::Error::new(
            ErrorKind::PermissionDenied,
            format!("the job on that port has another secret: {}", secret::cures()),
        )),
    }
}

pub(crate) fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last = io::Error::other("the host name has no address");
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, HANDSHAKE_LIMIT) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => last = error,
        }
    }
    Err(last)
}

pub(crate) fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}

/// What a connection's error says of its other end.
pub(crate) fn explain(error: &io::Error) -> String {
    if is_timeout(error) { "it does not answer".into() } else { error.to_string() }
}

fn sign(secret: &str, role: &[u8], nonce: &[u8]) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes any key length");
    mac.chain_update(role).chain_update(nonce)
}

/// One deadline covers the whole read, so a peer cannot stay by sending a byte at a time.
fn read_by<const N: usize>(stream: &mut TcpStream, deadline: Instant) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let left = deadline.checked_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
        match stream.read(&mut bytes[filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(bytes)
}
