//! Chooses the network interface that MPICH uses. Left to itself it may take one that reaches no other machine, such as
//! Docker's bridge.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use crate::GroupError;
use crate::context::Setup;
use crate::merge::First;

/// The interface on the route to rank 0, which is on `first_host`. Collective.
///
/// The ranks of rank 0's own machine take the route to the first rank that is elsewhere.
pub(super) fn choose(
    setup: &Setup,
    first_host: &str,
    is_on_first_machine: bool,
) -> Result<String, GroupError> {
    let own = (!is_on_first_machine).then(|| address_towards((first_host, 1))).transpose();
    let told = own.as_ref().ok().and_then(|address| address.map(First));
    let elsewhere = setup.context.post_merge("route to rank 0".into(), &told, setup.limit)?.wait()?;
    let own = own.and_then(|own| match (own, elsewhere) {
        (Some(own), _) => Ok(own),
        (None, Some(First(theirs))) => address_towards((theirs, 1)),
        (None, None) => Ok(Ipv4Addr::LOCALHOST.into()),
    });
    let name = own
        .and_then(name_of)
        .map_err(|error| format!("could not find the network interface for MPI: {error}"));
    setup.require("network interface", name)
}

/// This machine's address on the route to `target`. Connecting a UDP socket sends nothing.
fn address_towards(target: impl ToSocketAddrs) -> io::Result<IpAddr> {
    let connect = |target: SocketAddr| {
        let any: IpAddr =
            if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(target)?;
        Ok(socket.local_addr()?.ip())
    };
    let no_address = Err(io::Error::other("rank 0's name has no address"));
    target.to_socket_addrs()?.fold(no_address, |found, target| found.or_else(|_| connect(target)))
}

fn name_of(address: IpAddr) -> io::Result<String> {
    let interface = if_addrs::get_if_addrs()?.into_iter().find(|interface| interface.ip() == address);
    interface
        .map(|interface| interface.name)
        .ok_or_else(|| io::Error::other(format!("none has the address {address}")))
}
