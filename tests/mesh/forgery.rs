//! Tests that a member of the mesh cannot forge messages, receipts or link records. The site `liar` runs a real agent
//! with a valid key, and a proxy in the test rewrites its outgoing frames.

use std::fs;
use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use waypost_agent::driver::{Connected, Dialling, Greeted, Network, greet};
use waypost_config::PeerConfig;
use waypost_core::{Purpose, Trust};
use waypost_mcl::trust::{Role, armour};
use waypost_mcl::{SiteName, wire};
use waypost_routing::{Epoch, Record};
use waypost_site::{self as site, MeshKey, Signer};

use crate::harness::{Mesh, Site, random_bytes, wait_until};

/// Some data and its signature.
type Signed = (Bytes, Bytes);

/// The start of a frame with one parcel: the frame's kind, the count of parcel headers, and the transfer number.
type ParcelHead = (u8, u8, u64, Result<u64, ()>);

const RECORD: u8 = 1;
const PARCELS: u8 = 2;
const FORGED: &str = "not signed by the site that it speaks for";

/// Returns a forged frame to send in place of a real one, or `None` to send it unchanged. The first argument signs with
/// the liar's key.
type Lie = fn(&Signer, &[u8]) -> Option<Bytes>;

/// Links the liar's agent to `victim` through a proxy that applies `lie` to each of the liar's frames. The link lasts
/// until the result is dropped.
fn link(liar: &Site, victim: &Site, lie: Lie) -> oneshot::Receiver<()> {
    let ((mut wanted, handle), addresses) = (oneshot::channel(), [liar.address(), victim.address()]);
    let [liar, victim] = [liar, victim].map(|it| site::Site::open(&it.dir).unwrap().identity().clone());
    let dial = async move |from: Arc<site::Identity>, to| {
        let network = Network::new(from.keys());
        let config: PeerConfig = serde_json::from_value(serde_json::json!({ "address": to })).unwrap();
        let connection = Connected::Quic(network.connect(to, Dialling::default()).await.unwrap());
        (greet(connection, from.keys(), Epoch::from_bits(1), Some(&config)).await.unwrap(), network)
    };
    let pass_frames = async move {
        let signer = Signer::new(liar.clone());
        let (Greeted { send: mut to_liar, frames: mut from_liar, connection: _kept, .. }, _network) =
            dial(victim, addresses[0]).await;
        let (Greeted { send: mut to_victim, frames: mut from_victim, connection: _kept, .. }, _network) =
            dial(liar, addresses[1]).await;
        loop {
            let (to, frame) = tokio::select! {
                Some(Ok(frame)) = from_liar.next() => (&mut to_victim, lie(&signer, &frame).unwrap_or(frame.freeze())),
                Some(Ok(frame)) = from_victim.next() => (&mut to_liar, frame.freeze()),
                else => return,
            };
            let length = Bytes::copy_from_slice(&(frame.len() as u32).to_be_bytes());
            if to.write(vec![length, frame]).await.is_err() {
                return;
            }
        }
    };
    thread::spawn(move || {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            tokio::select! { () = pass_frames => {}, () = wanted.closed() => {} }
        })
    });
    handle
}

/// Starts a shop, a liar that the shop dials, and hq with no links. Returns them in that order.
fn start_sites(liar_flags: &str) -> [Site; 3] {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let liar = mesh.invited_by(&hq, "liar", liar_flags);
    fs::write(liar.dir.join("waypost.toml"), format!("listen = '{}'", liar.address())).unwrap();
    let mut sites = [mesh.join("shop", &[&liar]), liar, hq];
    sites.iter_mut().for_each(Site::start);
    sites[0].wait_for_path(&["liar"]);
    sites
}

/// Rewrites a parcel from `origin` to name `claimed` as its origin, and signs it with the liar's key.
fn sign_as(signer: &Signer, frame: &[u8], origin: &str, claimed: &str) -> Option<Bytes> {
    let ((head, (header, _)), tail) = wire::decode_first::<(ParcelHead, Signed)>(frame).ok()?;
    let (from, rest) = wire::decode_first::<SiteName>(&header).ok()?;
    let header: Bytes = [&wire::encode(&claimed.parse::<SiteName>().unwrap()), rest].concat().into();
    let signature = signer.sign(Purpose::ParcelHeader, &header);
    (head.0 == PARCELS && from.as_str() == origin)
        .then(|| [&wire::encode(&(head, (header, signature))), tail].concat().into())
}

/// Applies `change` to the liar's own link record, and signs the record again.
fn change_record(signer: &Signer, frame: &[u8], change: fn(&mut Record)) -> Option<Bytes> {
    let ((kind, signed), tail) = wire::decode_first::<(u8, Bytes)>(frame).ok()?;
    let (mut record, release): (Record, [u16; 3]) =
        wire::decode(&wire::decode::<Signed>(&signed).ok()?.0).ok()?;
    let is_own = kind == RECORD && record.site.as_str() == "liar";
    change(&mut record);
    let data = wire::encode(&(record, release));
    let signed = wire::encode(&(&data, signer.sign(Purpose::Record, &data)));
    is_own.then(|| [&wire::encode(&(kind, signed)), tail].concat().into())
}

#[test]
fn member_cannot_send_as_another_site() {
    let [_shop, liar, hq] = start_sites("");
    // A control: a parcel that is only signed again is accepted, so the next one is refused for its false name.
    let honest = link(&liar, &hq, |signer, frame| sign_as(signer, frame, "liar", "liar"));
    liar.ok("send payments@hq mine");
    assert_eq!(hq.ok("recv payments"), "mine");
    drop(honest);

    let _link = link(&liar, &hq, |signer, frame| sign_as(signer, frame, "liar", "shop"));
    liar.ok("send payments@hq theirs");
    hq.agent().wait_for_stderr(FORGED);
    hq.assert_empty("payments");
    hq.wait_for_audit("refusal", "site liar", FORGED);
}

#[test]
fn relay_only_site_with_a_modified_agent_cannot_send_subscribe_or_serve() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut liar = mesh.invited_by(&hq, "liar", "--relay-only");
    hq.configure("[queue.payments]\nallow_from = ['*']\n[topic.'#']\nallow_to = ['*']");
    let greedy = "[queue.credit]\nservice = true\n[[subscription]]\npattern = '#'\nqueue = 'credit'";
    fs::write(liar.dir.join("waypost.toml"), format!("listen = '{}'\n{greedy}", liar.address())).unwrap();

    // The liar's agent runs with an unrestricted certificate for its key, which the proxy replaces with the real one.
    let mesh_key: MeshKey = armour::read(&fs::read_to_string(hq.dir.join("mesh.key")).unwrap()).unwrap();
    let keys = mesh_key.enrol("liar".parse().unwrap(), Role::Site);
    let unrestricted = site::Identity::try_from((keys, [0; 32].into())).unwrap();
    let key_file = liar.dir.join("site.key");
    let real = fs::read(&key_file).unwrap();
    fs::write(&key_file, armour::write("", &unrestricted)).unwrap();
    [&mut hq, &mut liar].into_iter().for_each(Site::start);
    fs::write(&key_file, real).unwrap();
    fs::write(liar.dir.join("waypost.toml"), "").unwrap();
    let _link = link(&liar, &hq, |signer, frame| {
        sign_as(signer, frame, "liar", "liar").or_else(|| change_record(signer, frame, |_| {}))
    });

    liar.ok("send payments@hq mine");
    liar.wait_for_count("dead", 1);
    hq.assert_empty("payments");
    ["subscriptions", "services"].into_iter().for_each(|kind| hq.wait_for_advertised(1, kind));
    hq.command("publish sales.oslo 12 --strict").fails(5, "no queue would get");
    hq.command("send credit@any 12 --strict").fails(5, "credit");
    hq.command("send credit@liar 12").fails(5, "--relay-only");
    hq.ok("send credit@all 12");
    assert_eq!((hq.ready("credit"), hq.count("outbox"), liar.ready("credit")), (1, 0, 0));
}

#[test]
fn member_cannot_forge_another_sites_link_record() {
    let [_shop, liar, hq] = start_sites("");
    let _link = link(&liar, &hq, |signer, frame| {
        change_record(signer, frame, |record| record.site = "bank".parse().unwrap())
    });
    hq.agent().wait_for_stderr(FORGED);
    assert!(!hq.ok("sites").contains("bank"));
}

#[test]
fn relay_cannot_alter_a_message() {
    let [shop, liar, mut hq] = start_sites("");
    let lying = link(&liar, &hq, |_, frame| {
        // A parcel's body ends its frame.
        let (&last, rest) = frame.split_last()?;
        (frame[0] == PARCELS && frame.len() > 1000).then(|| [rest, &[!last]].concat().into())
    });
    let payment = random_bytes(1, 1000);
    shop.command("send payments@hq").stdin(&payment).ok();
    hq.agent().wait_for_stderr("body does not match its header");
    hq.assert_empty("payments");
    drop(lying);

    hq.configure(&format!("[[peer]]\naddress = '{}'", shop.address()));
    hq.restart();
    assert!(hq.command("recv payments").run().stdout == payment);
}

#[test]
fn relay_cannot_forge_a_receipt() {
    // Here hq is the origin, and the liar signs the shop's receipts with its own key.
    let [shop, liar, hq] = start_sites("");
    let _link = link(&liar, &hq, |signer, frame| sign_as(signer, frame, "shop", "shop"));
    hq.ok("send prices@shop 12");
    shop.wait_for_ready("prices", 1);
    hq.agent().wait_for_stderr(FORGED);
    assert_eq!(hq.count("outbox"), 1);
}

#[test]
fn leaf_cannot_make_itself_a_relay() {
    let [_shop, liar, hq] = start_sites("--leaf");
    let honest = link(&liar, &hq, |_, _| None);
    hq.wait_for_path(&["liar"]);
    assert_eq!(hq.live_path("shop"), None);
    drop(honest);
    wait_until("the link is down", || hq.live_path("liar").is_none());

    let _link = link(&liar, &hq, |signer, frame| change_record(signer, frame, |record| record.leaf = false));
    hq.agent().wait_for_stderr(FORGED);
    assert_eq!(hq.live_path("shop"), None);
}

/// The secret that [`relay_cannot_read_what_it_carries`] sends.
const SECRET: &str = "DE89370400440532013000";

#[test]
fn relay_cannot_read_what_it_carries() {
    let [shop, liar, hq] = start_sites("--relay-only");
    let _link = link(&liar, &hq, |_, frame| {
        // The link closes if the secret shows, and then nothing more arrives.
        assert!(memchr::memmem::find(frame, SECRET.as_bytes()).is_none());
        None
    });
    hq.ok("subscription add accounts.# --queue payments");
    hq.ok("subscription add waypost.dead-letter --queue events");
    shop.wait_for_advertised(2, "subscriptions");
    shop.wait_for_path(&["liar", "hq"]);
    for send in [
        "send payments@hq",
        "send payments@hq --qos best-effort",
        &format!("publish accounts.{SECRET} --retain"),
    ] {
        shop.ok(&format!("{send} {SECRET} --header iban={SECRET}"));
        assert_eq!(hq.ok("recv payments"), SECRET);
    }
    shop.ok("send broken x");
    shop.ok(&format!("reject {} {SECRET}", shop.recv_lease("broken --lease 1m")));
    assert!(hq.ok("recv events").contains(SECRET));
    let _server = shop.command(&format!("serve lookup -- echo {SECRET}")).spawn();
    assert_eq!(hq.ok("call lookup@shop who"), SECRET);
}
