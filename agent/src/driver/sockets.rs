//! Creates UDP and TCP sockets that are bound as the config says, for the `quic` and `tcp` modules.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};
use waypost_config::Bind;

pub(super) fn listening(kind: Type, address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        // Accept IPv4 on the same socket. If the system refuses, the socket still works for IPv6.
        let _ = socket.set_only_v6(false);
    }
    // Without this, a restarted agent could not bind until its old TCP connections had left TIME_WAIT.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Creates a socket to dial from. It is bound to `bind` if that is given, and otherwise to `local`, which must be in
/// the same address family as the peer.
pub(super) fn dialling(kind: Type, local: IpAddr, bind: Option<&Bind>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address((local, 0).into()), kind, None)?;
    let at = |address: IpAddr| socket.bind(&SocketAddr::new(address, 0).into());
    let Some(bind) = bind else { return at(local).map(|()| socket) };
    let bound = match bind {
        Bind::Address(address) if address.is_ipv4() != local.is_ipv4() => {
            Err(io::Error::other("one address is IPv4 and the other IPv6"))
        }
        Bind::Address(address) => at(*address),
        Bind::Interface(name) => bind_interface(&socket, name).and_then(|()| at(local)),
    };
    bound.map(|()| socket).map_err(|error| io::Error::other(format!("cannot dial from {bind}: {error}")))
}

#[cfg(target_os = "linux")]
fn bind_interface(socket: &Socket, name: &str) -> io::Result<()> {
    socket.bind_device(Some(name.as_bytes()))
}

#[cfg(not(target_os = "linux"))]
fn bind_interface(_: &Socket, _: &str) -> io::Result<()> {
    Err(io::Error::other("only Linux binds by interface; set `bind` to its address"))
}
