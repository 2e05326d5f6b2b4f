//! A minimal GIOP client and server for the tests. It shares no code with the door, so that their bugs cannot cancel
//! out.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use crate::harness::{Mesh, Port, Site, WAIT_LIMIT, wait_until};

pub(super) const REQUEST: u8 = 0;
pub(super) const REPLY: u8 = 1;
pub(super) const CANCEL: u8 = 2;
pub(super) const LOCATE: u8 = 3;
pub(super) const CLOSE: u8 = 5;
pub(super) const ERROR: u8 = 6;
pub(super) const FRAGMENT: u8 = 7;

/// A writer of big-endian CDR. Padding is filled with garbage, which a reader must ignore.
#[derive(Clone, Default)]
pub(super) struct Cdr(pub(super) Vec<u8>);

impl Cdr {
    pub(super) fn message(minor: u8, kind: u8) -> Self {
        Self::default().raw(b"GIOP").raw(&[1, minor, 0, kind]).long(0)
    }

    pub(super) fn encapsulation() -> Self {
        Self(vec![0])
    }

    pub(super) fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub(super) fn pad(mut self, to: usize) -> Self {
        self.0.resize(self.0.len().next_multiple_of(to), 0xee);
        self
    }

    pub(super) fn short(self, number: i16) -> Self {
        self.pad(2).raw(&number.to_be_bytes())
    }

    pub(super) fn long(self, number: u32) -> Self {
        self.pad(4).raw(&number.to_be_bytes())
    }

    pub(super) fn long_long(self, number: u64) -> Self {
        self.pad(8).raw(&number.to_be_bytes())
    }

    pub(super) fn octets(self, bytes: &[u8]) -> Self {
        self.long(bytes.len() as u32).raw(bytes)
    }

    pub(super) fn string(self, text: &str) -> Self {
        self.octets(format!("{text}\0").as_bytes())
    }

    pub(super) fn list(self, entries: &[(u32, Cdr)]) -> Self {
        entries
            .iter()
            .fold(self.long(entries.len() as u32), |list, (tag, data)| list.long(*tag).octets(&data.0))
    }

    /// Finishes a message by filling in its size.
    pub(super) fn end(mut self) -> Vec<u8> {
        let size = self.0.len() as u32 - 12;
        self.0[8..12].copy_from_slice(&size.to_be_bytes());
        self.0
    }

    /// Finishes a message, and sets its flag for "more fragments follow".
    pub(super) fn more(mut self) -> Vec<u8> {
        self.0[6] |= 2;
        self.end()
    }
}

/// The header of a request: everything before its arguments.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) minor: u8,
    pub(super) id: u32,
    /// The response flags, as GIOP 1.2 defines them.
    pub(super) flags: u8,
    pub(super) key: Vec<u8>,
    pub(super) operation: &'static str,
    pub(super) contexts: Vec<(u32, Cdr)>,
}

impl Call {
    pub(super) fn new(minor: u8, id: u32, operation: &'static str) -> Self {
        Self { minor, id, flags: 3, key: b"key".into(), operation, contexts: Vec::new() }
    }

    pub(super) fn head(&self) -> Cdr {
        let start = Cdr::message(self.minor, REQUEST);
        if self.minor == 2 {
            let start = start.long(self.id).raw(&[self.flags, 0, 0, 0]).short(0).octets(&self.key);
            start.string(self.operation).list(&self.contexts).pad(8)
        } else {
            let start = start.list(&self.contexts).long(self.id).raw(&[self.flags & 1]).octets(&self.key);
            start.string(self.operation).octets(b"")
        }
    }
}

pub(super) fn reply(minor: u8, id: u32, status: u32) -> Cdr {
    let start = Cdr::message(minor, REPLY);
    if minor == 2 { start.long(id).long(status).long(0) } else { start.long(0).long(id).long(status) }
}

pub(super) fn profile(host: &str, port: u16, key: &[u8]) -> Cdr {
    Cdr::encapsulation().raw(&[1, 2]).string(host).short(port as i16).octets(key).long(0)
}

/// A received big-endian message, with its parsed header and a read position in its body.
#[derive(Default)]
pub(super) struct Received {
    pub(super) bytes: Vec<u8>,
    at: usize,
    pub(super) id: u32,
    /// A reply's status, or a request's response flags.
    pub(super) status: u32,
    pub(super) key: Vec<u8>,
    pub(super) operation: String,
    pub(super) contexts: Vec<(u32, Vec<u8>)>,
}

impl Received {
    pub(super) fn of(bytes: Vec<u8>) -> Self {
        let mut it = Self { bytes, at: 12, ..Self::default() };
        let (kind, is_giop_1_2) = (it.kind(), it.minor() == 2);
        if kind > REPLY {
            return it;
        }
        if !is_giop_1_2 {
            it.read_contexts();
        }
        (it.id, it.status) = (it.long(), it.long());
        if kind == REQUEST {
            it.status >>= 24;
            if is_giop_1_2 {
                assert_eq!(it.take(2, 2), [0, 0]);
            }
            (it.key, it.operation) = (it.octets(), it.string());
            if !is_giop_1_2 {
                it.octets();
            }
        }
        if is_giop_1_2 {
            it.read_contexts();
            it.at = it.at.next_multiple_of(8);
        }
        it
    }

    fn read_contexts(&mut self) {
        self.contexts = (0..self.long()).map(|_| (self.long(), self.octets())).collect();
    }

    pub(super) fn minor(&self) -> u8 {
        self.bytes[5]
    }

    pub(super) fn kind(&self) -> u8 {
        self.bytes[7]
    }

    pub(super) fn take(&mut self, alignment: usize, count: usize) -> &[u8] {
        self.at = self.at.next_multiple_of(alignment) + count;
        &self.bytes[self.at - count..self.at]
    }

    pub(super) fn long(&mut self) -> u32 {
        u32::from_be_bytes(self.take(4, 4).try_into().unwrap())
    }

    pub(super) fn long_long(&mut self) -> u64 {
        u64::from_be_bytes(self.take(8, 8).try_into().unwrap())
    }

    pub(super) fn octets(&mut self) -> Vec<u8> {
        let count = self.long() as usize;
        self.take(1, count).to_vec()
    }

    pub(super) fn string(&mut self) -> String {
        String::from_utf8(self.octets()).unwrap().strip_suffix('\0').unwrap().to_owned()
    }

    /// Reads a reply's system exception as its name, minor code and completion status, such as `TIMEOUT 1 MAYBE`.
    pub(super) fn exception(mut self) -> String {
        assert_eq!((self.kind(), self.status), (REPLY, 2));
        let name = self.string().replace("IDL:omg.org/CORBA/", "").replace(":1.0", "");
        format!("{name} {} {}", self.long() & 0xfff, ["YES", "NO", "MAYBE"][self.long() as usize])
    }
}

/// The test's end of a GIOP connection, as either client or server.
pub(super) struct Peer(pub(super) TcpStream);

impl Peer {
    fn new(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub(super) fn to(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    pub(super) fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).unwrap();
    }

    pub(super) fn receive(&mut self) -> Received {
        let mut bytes = vec![0; 12];
        self.0.read_exact(&mut bytes).unwrap();
        bytes.resize(12 + u32::from_be_bytes(bytes[8..].try_into().unwrap()) as usize, 0);
        self.0.read_exact(&mut bytes[12..]).unwrap();
        Received::of(bytes)
    }

    pub(super) fn exchange(&mut self, bytes: impl AsRef<[u8]>) -> Received {
        self.send(bytes);
        self.receive()
    }

    /// Receives a request, sends an empty reply, and returns the request.
    pub(super) fn serve(&mut self) -> Received {
        let request = self.receive();
        self.send(reply(request.minor(), request.id, 0).end());
        request
    }

    pub(super) fn is_closed(&mut self) -> bool {
        self.0.read(&mut [0]).unwrap() == 0
    }
}

/// A running site with a client-side door, and optionally a server-side door that connects to the test.
pub(super) struct Doors {
    pub(super) site: Site,
    door: Port,
    server: TcpListener,
}

impl Doors {
    pub(super) fn both(at_client: &str, at_server: &str) -> Self {
        Self::new(&format!("to = 'calls'\n{at_client}"), Some(at_server))
    }

    pub(super) fn new(at_client: &str, at_server: Option<&str>) -> Self {
        let (mut site, door) = (Mesh::new().found("hq"), Port::reserve());
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        server.set_nonblocking(true).unwrap();
        site.configure(&format!("[[giop]]\nlisten = '{}'\n{at_client}", door.address()));
        if let Some(keys) = at_server {
            site.configure(&format!(
                "[[giop]]\nqueue = 'calls'\nserver = '{}'\n{keys}",
                server.local_addr().unwrap()
            ));
        }
        site.start();
        Self { site, door, server }
    }

    pub(super) fn client(&self) -> Peer {
        Peer::to(self.door.address())
    }

    pub(super) fn server_address(&self) -> SocketAddr {
        self.server.local_addr().unwrap()
    }

    /// Accepts the next connection from the server-side door.
    pub(super) fn server(&self) -> Peer {
        let mut accepted = None;
        wait_until("the door connects", || {
            accepted = self.server.accept().ok();
            accepted.is_some()
        });
        Peer::new(accepted.unwrap().0)
    }
}
