//! Tests the recorded frames against today's client protocol and a running agent. The frames between sites are also
//! decoded in the core's own format tests, which can see their private types.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;

use bytes::Bytes;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use waypost_agent::driver::{Dialling, Network};
use waypost_mcl::protocol::{Answer, Request, RequestId, Session};
use waypost_mcl::{Invalid, Notice, Refusal, wire};

use super::recording::{Connection, framed, identity, read_frames, runtime};
use super::{Version, covers, in_repository, invited};
use crate::harness::Mesh;

/// Splits a frame into its variant number and the bytes of its fields.
fn parts(frame: &[u8]) -> (u8, &[u8]) {
    wire::decode_first::<(RequestId, u8)>(frame).map(|((_, variant), fields)| (variant, fields)).unwrap()
}

/// Checks that the page on the client protocol lists `variant` under `number`. Returns `number`.
#[track_caller]
fn documented(number: u8, variant: &impl Debug) -> u8 {
    let page = fs::read_to_string(in_repository("docs/internals/formats/clients.md")).unwrap();
    let row = format!("| {number} | `{}` |", format!("{variant:?}").split(['(', ' ']).next().unwrap());
    assert!(page.contains(&row), "{row}");
    number
}

#[test]
fn recorded_requests_round_trip() {
    check_requests(Version(1), [23, 24]);
    check_requests(Version(2), [31, 33]);
}

/// Checks that the recording has every kind of request, and of administrative request, up to the last of each.
fn check_requests(version: Version, [last, last_admin]: [u8; 2]) {
    let (mut kinds, mut admin_kinds) = (BTreeSet::new(), BTreeSet::new());
    for frame in read_frames(&version.made().join("requests.frames")) {
        let (id, request): (RequestId, Request) = wire::decode(&frame).unwrap();
        assert_eq!(wire::encode(&(id, &request)), frame, "{request:?}");
        kinds.insert(documented(parts(&frame).0, &request));
        if let Request::Admin(admin) = request {
            admin_kinds.insert(documented(parts(&frame).1[0], &admin));
        }
    }
    assert_eq!((kinds, admin_kinds), ((0..=last).collect(), (0..=last_admin).collect()));
}

#[test]
fn recorded_answers_round_trip_apart_from_new_text_and_fields() {
    check_answers(Version(1), 33);
    check_answers(Version(2), 39);
}

fn check_answers(version: Version, last: u8) {
    const REPORTS: [u8; 13] = [14, 15, 16, 18, 24, 25, 26, 28, 29, 30, 31, 38, 39];
    let report = |frame: &[u8]| {
        let (report, rest) = wire::decode_first::<Bytes>(parts(frame).1).unwrap();
        (rmp_serde::from_slice::<Value>(&report).unwrap(), rest.to_vec())
    };
    let (mut kinds, mut answers) = (BTreeSet::new(), Vec::new());
    for frame in read_frames(&version.made().join("answers.frames")) {
        let (id, answer): (RequestId, Answer) = wire::decode(&frame).unwrap();
        let (kind, again) = (documented(parts(&frame).0, &answer), wire::encode(&(id, &answer)));
        let is_same = match &answer {
            Answer::Refused(refusal) => frame.ends_with(&wire::encode(refusal)),
            Answer::Notice(notice) => frame.ends_with(&wire::encode(notice)),
            _ if REPORTS.contains(&kind) => {
                let [now, then] = [&again[..], &frame].map(report);
                covers(&now.0, &then.0) && now.1 == then.1
            }
            _ => again == frame,
        };
        assert!(is_same, "{answer:?}");
        kinds.insert(kind);
        answers.push(answer);
    }
    assert_eq!(kinds, (0..=last).collect());
    // Each of these is the last variant of its enum in version 1, so a variant inserted before it fails this check.
    assert!(answers.contains(&Answer::Refused(Refusal::Draining)));
    assert!(answers.contains(&Answer::Refused(Invalid::TwoBodies.into())));
    assert!(answers.contains(&Answer::Notice(Notice::NoService("scrap".parse().unwrap()))));
}

#[test]
fn agent_serves_the_recorded_client_and_refuses_a_newer_one() {
    Version::ALL.into_iter().for_each(check_client);
}

fn check_client(version: Version) {
    let (site, frames) = (Mesh::single(), read_frames(&version.made().join("requests.frames")));
    let mut client = Connection::open(&site);
    client.write(&frames[0]);
    assert_eq!(client.read(), Answer::Welcome { site: "solo".parse().unwrap() });
    client.write(frames.iter().find(|frame| frame.ends_with(b"shelves")).unwrap());
    assert!(matches!(client.read(), Answer::Accepted { count: 1, .. }));
    let label = site.json("recv labels --json");
    assert_eq!([&label["headers"]["copies"], &label["priority"]], ["2", "low"]);

    let mut newer = Connection::open(&site);
    newer.send(Request::Hello { version: u32::MAX, session: Session([1; 16]) });
    assert!(matches!(newer.read(), Answer::Refused(Refusal::Version(1..))));
}

#[test]
fn agent_links_with_the_recorded_site_and_accepts_its_messages() {
    Version::ALL.into_iter().for_each(check_link);
}

fn check_link(version: Version) {
    let mut hq = version.site("hq");
    let is_of_store = |file: &fs::DirEntry| file.file_name().to_string_lossy().starts_with("store.");
    for file in fs::read_dir(&hq.dir).unwrap().map(Result::unwrap).filter(is_of_store) {
        fs::remove_file(file.path()).unwrap();
    }
    hq.start();
    let shop = identity(&invited(&version.made(), &Mesh::new(), "shop", hq.address()));
    // Frames of kinds 3 and 4 accept or refuse a parcel. They are left out, because this agent has sent none.
    let frames = read_frames(&version.made().join("dialler.frames"));
    let frames = frames.iter().filter(|frame| !matches!(frame[0], 3 | 4)).flat_map(|frame| framed(frame));
    let (frames, address) = (Vec::from_iter(frames), hq.address());

    runtime().block_on(async {
        let network = Network::new(shop.keys());
        let connection = network.connect(address, Dialling::default()).await.unwrap();
        let (mut send, mut recv) = connection.open_bi().await.unwrap();
        send.write_all(&frames).await.unwrap();
        let mut hello = vec![0; recv.read_u32().await.unwrap() as usize];
        recv.read_exact(&mut hello).await.unwrap();
        let then = &read_frames(&version.made().join("listener.frames"))[0];
        let (((1, _), (mesh, certificate), _epoch), rest) = fields(&hello) else {
            panic!("the agent's hello does not offer version 1")
        };
        assert!(fields(then).0.1 == (mesh, certificate) && rest.starts_with(fields(then).1));
        // The runtime has one thread, so the blocking checks run on another to keep the connection alive.
        tokio::task::spawn_blocking(move || {
            hq.wait_for_count("in_transit", 1);
            assert_eq!(hq.ok("recv orders --count 2"), "two-crates\nthree-crates");
            assert_eq!(hq.command("recv photos").run().stdout, super::photo());
            hq.recv_file("reports", &[b'r'; 70_000]);
            assert_eq!(hq.ok("recv ticks"), "tick");
            hq.wait_for_advertised(1, "services");
        })
        .await
        .unwrap();
    });
}

/// The start of a hello frame: the range of versions, the mesh key and certificate, and the epoch.
type Hello = ((u32, u32), ([u8; 32], Bytes), [u8; 8]);

fn fields(hello: &[u8]) -> (Hello, &[u8]) {
    wire::decode_first(hello).unwrap()
}
