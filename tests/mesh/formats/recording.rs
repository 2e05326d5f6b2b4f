//! Frames as bytes: listening in on a socket and on a link, and speaking without the client.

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

use crate::harness::{PATIENCE, Site};

/// The frames that have gone one way.
pub(super) type Heard = Arc<Mutex<Vec<Vec<u8>>>>;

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

/// Takes the place of a running agent's socket. Returns the requests and the answers.
pub(super) fn record_clients(site: &Site) -> [Heard; 2] {
    let (usual, real) = (site.dir.join("agent.sock"), site.scratch("sock"));
    fs::rename(&usual, &real).unwrap();
    let (listener, heard) = (UnixListener::bind(usual).unwrap(), <[Heard; 2]>::default());
    let pass = |from: &UnixStream, to: &UnixStream, heard: &Heard| {
        let (mut from, mut to, heard) = (from.try_clone().unwrap(), to.try_clone().unwrap(), heard.clone());
        thread::spawn(move || {
            while let Some(frame) = next_frame(&mut from) {
                heard.lock().unwrap().push(frame.clone());
                // The other end may have left.
                let _ = to.write_all(&framed(&frame));
            }
            to.shutdown(Shutdown::Write)
        });
    };
    let [requests, answers] = heard.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(agent) = UnixStream::connect(&real) else { return };
            pass(&client, &agent, &requests);
            pass(&agent, &client, &answers);
        }
    });
    heard
}

/// Passes one connection of `dialler`, which comes to `at`, on to `listener`. Returns what each says.
pub(super) fn record_link(dialler: &Site, at: SocketAddr, listener: &Site) -> [Heard; 2] {
    async fn pass(
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        heard: Heard,
    ) -> Option<()> {
        loop {
            let mut frame = vec![0; from.read_u32().await.ok()? as usize];
            from.read_exact(&mut frame).await.ok()?;
            to.write_all(&framed(&frame)).await.ok()?;
            heard.lock().unwrap().push(frame);
        }
    }
    let (keys, to, heard) = ([dialler, listener].map(identity), listener.address(), <[Heard; 2]>::default());
    let [out, back] = heard.clone();
    let relay = async move {
        let near = Network::new(keys[1].keys());
        near.listen(&at.to_string().parse().unwrap()).await.unwrap();
        let came = near.listener().await.accept().await.unwrap().await.unwrap();
        let far = Network::new(keys[0].keys());
        let went = far.connect(to, Dialling::default()).await.unwrap();
        let (came, went) = (came.accept_bi().await.unwrap(), went.open_bi().await.unwrap());
        tokio::join!(pass(came.1, went.0, out), pass(went.1, came.0, back))
    };
    thread::spawn(move || runtime().block_on(relay));
    heard
}

/// A connection to an agent's socket.
pub(super) struct Connection(UnixStream, u64);

impl Connection {
    pub(super) fn silent(site: &Site) -> Self {
        let socket = UnixStream::connect(site.dir.join("agent.sock")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket, 0)
    }

    pub(super) fn greeted(site: &Site) -> Self {
        let mut connection = Self::silent(site);
        connection.ask(Request::Hello { version: VERSION, session: Session(rand::random()) });
        connection
    }

    pub(super) fn write(&mut self, frame: &[u8]) {
        self.0.write_all(&framed(frame)).unwrap();
    }

    pub(super) fn read(&mut self) -> Answer {
        wire::decode::<(RequestId, Answer)>(&next_frame(&mut self.0).unwrap()).unwrap().1
    }

    /// Makes a request under a new id.
    pub(super) fn tell(&mut self, request: Request) {
        self.1 += 1;
        self.add(request);
    }

    /// Makes one under the last id.
    pub(super) fn add(&mut self, request: Request) {
        self.write(&wire::encode(&(RequestId(self.1), request)));
    }

    #[track_caller]
    pub(super) fn ask(&mut self, request: Request) -> Answer {
        self.tell(request);
        let answer = self.read();
        assert!(!matches!(answer, Answer::Refused(_)), "{answer:?}");
        answer
    }
}
