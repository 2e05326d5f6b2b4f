//! A member that lies. It has a real agent and a good key, and its frames are rewritten on their way out.

use std::fs;
use std::sync::Arc;
use std::thread;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use waypost_agent::core::{Purpose, Trust};
use waypost_agent::driver::{Connected, Dialling, Greeted, Network, greet};
use waypost_config::PeerConfig;
use waypost_mcl::{SiteName, wire};
use waypost_routing::{Epoch, Record};
use waypost_site::{self as site, Notary};

use crate::harness::{Mesh, OVERHEARD, Shape, Site, tapped, wait_until};

/// Data, and its signature.
type Signed = (Bytes, Bytes);

/// What a frame of one parcel starts with: its kind, the count of labels, and the number of the transfer.
type ParcelHead = (u8, u8, u64, Result<u64, ()>);

const RECORD: u8 = 1;
const PARCELS: u8 = 2;
const FORGED: &str = "not signed by the site that it speaks for";

/// Gives the frame to send in place of a true one, if it is to differ. The notary signs with the liar's key.
type Lie = fn(&Notary, &[u8]) -> Option<Bytes>;

/// Links the liar's agent to its victim, and tells `lie` on the way. The link lasts until the result is dropped.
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
        let notary = Notary::new(liar.clone());
        let (Greeted { send: mut to_liar, frames: mut from_liar, connection: _kept, .. }, _network) =
            dial(victim, addresses[0]).await;
        let (Greeted { send: mut to_victim, frames: mut from_victim, connection: _kept, .. }, _network) =
            dial(liar, addresses[1]).await;
        loop {
            let (to, frame) = tokio::select! {
                Some(Ok(frame)) = from_liar.next() => (&mut to_victim, lie(&notary, &frame).unwrap_or(frame.freeze())),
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

/// Running sites: the liar, linked to the shop, and head office, linked to nobody.
fn cast(liar_flags: &str) -> [Site; 3] {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let liar = mesh.invited_by(&hq, "liar", liar_flags);
    fs::write(liar.dir.join("waypost.toml"), format!("listen = '{}'", liar.address())).unwrap();
    let mut sites = [mesh.join("shop", &[&liar]), liar, hq];
    sites.iter_mut().for_each(Site::start);
    sites[0].wait_for_path(&["liar"]);
    sites
}

/// Has the parcels of `signer` signed by the liar, in the name of `claimed`.
fn sign_as(notary: &Notary, frame: &[u8], signer: &str, claimed: &str) -> Option<Bytes> {
    let ((head, (label, _)), tail) = wire::decode_first::<(ParcelHead, Signed)>(frame).ok()?;
    let (from, rest) = wire::decode_first::<SiteName>(&label).ok()?;
    let label: Bytes = [&wire::encode(&claimed.parse::<SiteName>().unwrap()), rest].concat().into();
    let signature = notary.sign(Purpose::Label, &label);
    (head.0 == PARCELS && from.as_str() == signer)
        .then(|| [&wire::encode(&(head, (label, signature))), tail].concat().into())
}

/// Has the liar's own record changed, and signed again.
fn change_record(notary: &Notary, frame: &[u8], change: fn(&mut Record)) -> Option<Bytes> {
    let ((kind, sealed), tail) = wire::decode_first::<(u8, Bytes)>(frame).ok()?;
    let mut record: Record = wire::decode(&wire::decode::<Signed>(&sealed).ok()?.0).ok()?;
    let is_own = kind == RECORD && record.site.as_str() == "liar";
    change(&mut record);
    let data = wire::encode(&record);
    let sealed = wire::encode(&(&data, notary.sign(Purpose::Record, &data)));
    is_own.then(|| [&wire::encode(&(kind, sealed)), tail].concat().into())
}

#[test]
fn a_member_cannot_send_as_another_site() {
    let [_shop, liar, hq] = cast("");
    // Signing again does no harm by itself, so what follows is refused for the name alone.
    let honest = link(&liar, &hq, |notary, frame| sign_as(notary, frame, "liar", "liar"));
    liar.ok("send payments@hq mine");
    assert_eq!(hq.ok("recv payments"), "mine");
    drop(honest);

    let _link = link(&liar, &hq, |notary, frame| sign_as(notary, frame, "liar", "shop"));
    liar.ok("send payments@hq theirs");
    hq.agent().wait_to_say(FORGED);
    hq.assert_empty("payments");
    hq.wait_for_audit("refusal", "site liar", FORGED);
}

#[test]
fn a_member_cannot_describe_another_site() {
    let [_shop, liar, hq] = cast("");
    let _link = link(&liar, &hq, |notary, frame| {
        change_record(notary, frame, |record| record.site = "bank".parse().unwrap())
    });
    hq.agent().wait_to_say(FORGED);
    assert!(!hq.ok("sites").contains("bank"));
}

#[test]
fn a_relay_cannot_alter_a_message() {
    let [shop, liar, mut hq] = cast("");
    let lying = link(&liar, &hq, |_, frame| {
        let at = memchr::memmem::find(frame, b"pay-100")?;
        Some([&frame[..at], b"pay-900", &frame[at + 7..]].concat().into())
    });
    shop.ok("send payments@hq pay-100");
    hq.agent().wait_to_say("body does not match its label");
    hq.assert_empty("payments");
    drop(lying);

    hq.configure(&format!("[[peer]]\naddress = '{}'", shop.address()));
    hq.restart();
    assert_eq!(hq.ok("recv payments"), "pay-100");
}

#[test]
fn a_relay_cannot_forge_a_receipt() {
    // Head office is the origin here, and the receipts that come to it are the shop's.
    let [shop, liar, hq] = cast("");
    let _link = link(&liar, &hq, |notary, frame| sign_as(notary, frame, "shop", "shop"));
    hq.ok("send prices@shop 12");
    shop.wait_for_ready("prices", 1);
    hq.agent().wait_to_say(FORGED);
    assert_eq!(hq.count("outbox"), 1);
}

#[test]
fn a_leaf_cannot_make_itself_a_relay() {
    let [_shop, liar, hq] = cast("--leaf");
    let honest = link(&liar, &hq, |_, _| None);
    hq.wait_for_path(&["liar"]);
    assert_eq!(hq.live_path("shop"), None);
    drop(honest);
    wait_until("the link is down", || hq.live_path("liar").is_none());

    let _link = link(&liar, &hq, |notary, frame| change_record(notary, frame, |record| record.leaf = false));
    hq.agent().wait_to_say(FORGED);
    assert_eq!(hq.live_path("shop"), None);
}

#[test]
fn a_tap_sees_no_body_but_a_relay_and_a_stolen_disk_do() {
    let (mut hq, mut shop, tap) = tapped(Shape::CLEAR, "transport = 'quic'");
    shop.ok("send orders@beyond forty-crates");
    hq.wait_for_count("in_transit", 1);
    let shows = |bytes: &[u8]| memchr::memmem::find(bytes, b"forty-crates").is_some();
    assert!(tap.overheard().len() < OVERHEARD, "it has missed nothing");
    assert!(!tap.overheard().is_empty() && !shows(&tap.overheard()));
    for site in [&mut hq, &mut shop] {
        site.stop();
        assert!(shows(&fs::read(site.dir.join("store.redb")).unwrap()));
    }
}
