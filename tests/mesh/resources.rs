//! Tests an agent against clients that misbehave, and against limits on file descriptors and file size.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use waypost_mcl::protocol::{Request, RequestId, Session, VERSION};
use waypost_mcl::socket::SocketPath;
use waypost_mcl::wire;

use crate::harness::{Invocation, Mesh, Process, Site, WAIT_LIMIT};

pub(crate) fn connect(site: &Site) -> UnixStream {
    let stream = UnixStream::connect(SocketPath::new(&site.dir).unwrap()).unwrap();
    stream.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    stream
}

pub(crate) fn frame(id: u64, request: Request) -> Vec<u8> {
    let payload = wire::encode(&(RequestId(id), request));
    [&(payload.len() as u32).to_be_bytes()[..], &payload].concat()
}

pub(crate) fn hello() -> Vec<u8> {
    frame(0, Request::Hello { version: VERSION, session: Session(rand::random()) })
}

/// Starts the site's agent under the shell's `ulimit`, with `limit` as its arguments.
pub(crate) fn start_limited(site: &Site, limit: &str) -> Process {
    let script = format!("ulimit {limit} && exec \"$0\" agent --dir \"$1\"");
    let agent =
        Invocation::of("sh").args(["-c", &script, env!("CARGO_BIN_EXE_waypost")]).arg(&site.dir).spawn();
    agent.wait_for_stderr("is ready");
    agent
}

#[test]
fn garbage_from_a_client_closes_only_that_connection() {
    let site = Mesh::single();
    let mut bystander = connect(&site);
    bystander.write_all(&hello()).unwrap();

    let no_request = b"\0\0\0\x04\xfa\xfa\xfa\xfa";
    let after_hello = [&hello()[..], no_request].concat();
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], no_request, &after_hello, &frame(1, Request::Status)] {
        let mut client = connect(&site);
        client.write_all(garbage).unwrap();
        client.read_to_end(&mut Vec::new()).expect("the agent did not close the connection");
    }
    site.agent().wait_for_stderr("closed a client's connection");

    bystander.write_all(&frame(1, Request::Status)).unwrap();
    for _welcome_then_status in 0..2 {
        let mut length = [0; 4];
        bystander.read_exact(&mut length).unwrap();
        bystander.read_exact(&mut vec![0; u32::from_be_bytes(length) as usize]).unwrap();
    }
}

#[test]
fn agent_stops_reading_from_a_client_that_does_not_read() {
    let site = Mesh::single();
    let mut non_reader = connect(&site);
    non_reader.write_all(&hello()).unwrap();
    non_reader.set_write_timeout(Some(Duration::from_secs(1))).unwrap();

    let requests = |round: u64| (1..=1000).flat_map(move |id| frame(round * 1000 + id, Request::Status));
    let blocked =
        (0..2000).find_map(|round| non_reader.write_all(&requests(round).collect::<Vec<_>>()).err());
    assert_eq!(blocked.expect("the agent never stopped reading").kind(), ErrorKind::WouldBlock);

    site.ok("send orders crates");
    assert_eq!(site.ok("recv orders"), "crates");
}

#[test]
fn agent_survives_running_out_of_descriptors() {
    let site = Mesh::new().found("solo");
    let agent = start_limited(&site, "-n 40");
    let crowd: Vec<_> = (0..60).map(|_| connect(&site)).collect();
    agent.wait_for_stderr("cannot accept a client");
    drop(crowd);
    site.ok("send orders crates");
    assert_eq!(site.ok("recv orders"), "crates");
}

#[test]
#[cfg(target_os = "linux")]
fn agent_resumes_when_its_disk_accepts_writes_again() {
    use rustix::process::{Pid, Resource, getrlimit, prlimit};

    let site = Mesh::new().found("solo");
    let agent = start_limited(&site, "-S -f 2048");
    let lines: String = (0..5000).map(|number| format!("{number:01000}\n")).collect();
    let sender = site.command("send orders --lines").stdin(&lines).spawn();
    agent.wait_for_stderr("the store failed");

    prlimit(Pid::from_raw(agent.id() as i32), Resource::Fsize, getrlimit(Resource::Fsize)).unwrap();
    assert_eq!(sender.wait().ok().lines().count(), 5000);
    assert_eq!(site.ready("orders"), 5000);
    assert!(site.command("recv orders --count 5000").ok() == lines);
}
