use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::client::StoreClient;
use super::server::StoreServer;
use super::wire::{MAX_KEY, MAX_VALUE, Request};
use crate::job::{LOOPBACK, Meeting};
use crate::{LaunchError, gate};

fn bytes(rng: &mut ChaCha8Rng, most: usize) -> Vec<u8> {
    (0..rng.random_range(0..=most)).map(|_| rng.random()).collect()
}

fn request(rng: &mut ChaCha8Rng) -> Request {
    match rng.random_range(0..5) {
        0 => Request::Validate,
        1 => Request::Set(bytes(rng, 20), bytes(rng, 50)),
        2 => Request::Get(bytes(rng, 20)),
        3 => Request::Report(bytes(rng, 50)),
        _ => Request::Check(bytes(rng, 20)),
    }
}

fn meeting(server: &StoreServer, secret: &str) -> Meeting {
    Meeting { host: LOOPBACK.into(), port: server.port(), secret: secret.into() }
}

fn is_dropped(mut stream: TcpStream) -> bool {
    stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let end = stream.read_to_end(&mut Vec::new());
    end.is_ok() || end.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
}

#[test]
fn requests_round_trip_and_no_prefix_parses() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..2000 {
        let request = request(&mut rng);
        let encoded = request.encode();
        assert_eq!(Request::decode(&mut &encoded[..]).unwrap(), request);
        let cut = rng.random_range(0..encoded.len());
        assert!(Request::decode(&mut &encoded[..cut]).is_err());
    }
}

#[test]
fn damaged_requests_fail_or_parse_as_exactly_what_was_read() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    for _ in 0..5000 {
        let mut encoded = request(&mut rng).encode();
        let at = rng.random_range(0..encoded.len());
        encoded[at] = rng.random();
        if let Ok(parsed) = Request::decode(&mut &encoded[..]) {
            assert!(encoded.starts_with(&parsed.encode()));
        }
    }
}

#[test]
fn only_holders_of_the_secret_are_admitted() {
    let server = StoreServer::open(true, 0, "right").unwrap();
    let refusal = StoreClient::ours(&meeting(&server, "wrong")).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
    let mut client = StoreClient::ours(&meeting(&server, "right")).unwrap();
    assert_eq!(client.get("key").unwrap(), None);
    client.set("key", b"value").unwrap();
    assert_eq!(client.get("key").unwrap().unwrap(), b"value");
}

#[test]
fn garbage_oversized_and_idle_connections_are_dropped_without_harm() {
    let server = StoreServer::open(true, 0, "").unwrap();
    let open = || TcpStream::connect((LOOPBACK, server.port())).unwrap();
    let mut client = StoreClient::ours(&meeting(&server, "")).unwrap();
    client.set("key", b"value").unwrap();

    let mut idle: Vec<_> = (0..150).map(|_| open()).collect();
    let mut garbage = open();
    garbage.write_all(&[0xff; 200]).unwrap();
    assert!(is_dropped(garbage));
    for oversized in [Request::Get(vec![0; MAX_KEY + 1]), Request::Set("key".into(), vec![0; MAX_VALUE + 1])]
    {
        let mut stream = gate::enter(LOOPBACK, server.port(), "").unwrap();
        let _ = stream.write_all(&oversized.encode());
        assert!(is_dropped(stream));
    }
    let mut late = StoreClient::ours(&meeting(&server, "")).unwrap();
    assert_eq!(late.get("key").unwrap().unwrap(), b"value");
    assert!(is_dropped(idle.pop().unwrap()));
}

#[test]
fn a_taken_port_is_named() {
    let first = StoreServer::open(true, 0, "").unwrap();
    let error = StoreServer::open(true, first.port(), "").err().unwrap();
    assert!(matches!(error, LaunchError::PortTaken { port } if port == first.port()));
}

#[test]
fn a_store_for_many_machines_answers_on_both_address_families() {
    let server = StoreServer::open(false, 0, "secret").unwrap();
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("::1")) {
        let meeting = Meeting { host: host.into(), port: server.port(), secret: "secret".into() };
        assert_eq!(StoreClient::ours(&meeting).unwrap().get("key").unwrap(), None);
    }
}
