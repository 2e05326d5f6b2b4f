//! Helpers for raw frames: proxies that record an agent's socket or a link, and a client that sends frames directly.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, iter, thread};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use waypost_agent::driver::{Dialling, Network};
use waypost_mcl::protocol::{Answer, Request, RequestId, Session, VERSION};
use waypost_mcl::wire;
use waypost_site::{self as site, Identity};

use crate::harness::{Site, WAIT_LIMIT};

/// The frames that have been recorded in one direction.
pub(super) type Recording = Arc<Mutex<Vec<Vec<u8>>>>;

pub(super) fn framed(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}

fn next_frame(stream: &mut impl Read) -> Option<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).ok()?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).ok().map(|()| frame)
}

pub(super) fn read_frames(path: &Path) -> Vec<Vec<u8>> {
    let mut file = fs::File::open(path).unwrap();
    iter::from_fn(|| next_frame(&mut file)).collect()
}

pub(super) fn write_frames(path: &Path, frames: &[Vec<u8>]) {
    fs::write(path, Vec::from_iter(frames.iter().flat_map(|frame| framed(frame)))).unwrap();
}

pub(super) fn identity(site: &Site) -> Arc<Identity> {
    site::Site::open(&site.dir).unwrap().identity().clone()
}

pub(super) fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Puts a recording proxy in the place of a running agent's socket. Returns the recordings of requests and answers.
pub(super) fn record_clients(site: &Site) -> [Recording; 2] {
    let (usual, real) = (site.dir.join("agent.sock"), site.scratch("sock"));
    fs::rename(&usual, &real).unwrap();
    let (listener, recording) = (UnixListener::bind(usual).unwrap(), <[Recording; 2]>::default());
    let pass = |from: &UnixStream, to: &UnixStream, recording: &Recording| {
        let (mut from, mut to, recording) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), recording.clone());
        thread::spawn(move || {
            while let Some(frame) = next_frame(&mut from) {
                recording.lock().unwrap().push(frame.clone());
                // The other end may have disconnected.
                let _ = to.write_all(&framed(&frame));
            }
            to.shutdown(Shutdown::Write)
        });
    };
    let [requests, answers] = recording.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(agent) = UnixStream::connect(&real) else { return };
            pass(&client, &agent, &requests);
            pass(&agent, &client, &answers);
        }
    });
    recording
}

/// Accepts one connection from `dialler` at the address `at`, and proxies it to `listener`. Returns the recordings of
/// what the dialler and the listener send.
pub(super) fn record_link(dialler: &Site, at: SocketAddr, listener: &Site) -> [Recording; 2] {
    async fn pass(
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        recording: Recording,
    ) -> Option<()> {
        loop {
            let mut frame = vec![0; from.read_u32().await.ok()? as usize];
            from.read_exact(&mut frame).await.ok()?;
            to.write_all(&framed(&frame)).await.ok()?;
            recording.lock().unwrap().push(frame);
        }
    }
    let (keys, to, recording) =
        ([dialler, listener].map(identity), listener.address(), <[Recording; 2]>::default());
    let [out, back] = recording.clone();
    let relay = async move {
        let near = Network::new(keys[1].keys());
        near.listen(&at.to_string().parse().unwrap()).await.unwrap();
        let incoming = near.listener().await.accept().await.unwrap().await.unwrap();
        let far = Network::new(keys[0].keys());
        let outgoing = far.connect(to, Dialling::default()).await.unwrap();
        let (incoming, outgoing) = (incoming.accept_bi().await.unwrap(), outgoing.open_bi().await.unwrap());
        tokio::join!(pass(incoming.1, outgoing.0, out), pass(outgoing.1, incoming.0, back))
    };
    thread::spawn(move || runtime().block_on(relay));
    recording
}

/// A raw connection to an agent's socket, and the id of its last request.
pub(super) struct Connection(UnixStream, u64);

impl Connection {
    pub(super) fn open(site: &Site) -> Self {
        let socket = UnixStream::connect(site.dir.join("agent.sock")).unwrap();
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        Self(socket, 0)
    }

    pub(super) fn open_with_hello(site: &Site) -> Self {
        let mut connection = Self::open(site);
        connection.request(Request::Hello { version: VERSION, session: Session(rand::random()) });
        connection
    }

    pub(super) fn write(&mut self, frame: &[u8]) {
        self.0.write_all(&framed(frame)).unwrap();
    }

    pub(super) fn read(&mut self) -> Answer {
        wire::decode::<(RequestId, Answer)>(&next_frame(&mut self.0).unwrap()).unwrap().1
    }

    /// Sends a request with a new id.
    pub(super) fn send(&mut self, request: Request) {
        self.1 += 1;
        self.send_with_last_id(request);
    }

    /// Sends a request with the id of the previous request.
    pub(super) fn send_with_last_id(&mut self, request: Request) {
        self.write(&wire::encode(&(RequestId(self.1), request)));
    }

    /// Sends a request with a new id, checks that it is not refused, and returns the answer.
    #[track_caller]
    pub(super) fn request(&mut self, request: Request) -> Answer {
        self.send(request);
        let answer = self.read();
        assert!(!matches!(answer, Answer::Refused(_)), "{answer:?}");
        answer
    }
}
