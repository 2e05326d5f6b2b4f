//! Sockets, UDP or TCP, bound where the config says.

use std::io;
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};
use waypost_config::Bind;

pub(super) fn listening(kind: Type, address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        // A wish: without it, only IPv6 is heard.
        let _ = socket.set_only_v6(false);
    }
    // Otherwise an agent that restarts would have to wait for its old connections to be forgotten.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// A socket at `bind`, or without one at `local`, which is of the same family as the peer's address.
pub(super) fn dialling(kind: Type, local: IpAddr, bind: Option<&Bind>) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address((local, 0).into()), kind, None)?;
    let at = |address: IpAddr| socket.bind(&SocketAddr::new(address, 0).into());
    let Some(bind) = bind else { return at(local).map(|()| socket) };
    let bound = match bind {
        Bind::Address(address) if address.is_ipv4() != local.is_ipv4() => {
            Err(io::Error::other("one is IPv4 and the other IPv6"))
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
