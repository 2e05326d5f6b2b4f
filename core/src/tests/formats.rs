//! Checks the formats that sites exchange: that the recordings of each release still decode, and that a later release can
//! extend them.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rangemap::{RangeMap, RangeSet};
use serde::Serialize;
use serde::de::DeserializeOwned;
use waypost_config::settings::Settings;
use waypost_mcl::health::Health;
use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::{Purpose, Role, StickFormat, Trust};
use waypost_mcl::{Content, Failure, QueueName, SiteName, wire};
use waypost_routing::{AdvertisementChange, Record, Time};
use waypost_site::{Identity, MeshKey, Signer};

use crate::links::Reassembler;
use crate::memory::MemoryDisk;
use crate::mesh::{Advertisement, Directory};
use crate::model::{
    BodyId, Case, Found, Frame, HopHeader, Input, Kind, LinkId, Mailbox, Output, PARCEL_BODY, ParcelHeader,
    Report, Signed, StoredMessage, compression,
};
use crate::peers::stick;
use crate::state::ReplyQueue;
use crate::state_machine::Core;
use crate::store::{Store, Table};

const LATER: &str = "a field of a later release";

/// Decodes a value, and checks that it encodes to the same bytes.
#[track_caller]
fn exact<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> T {
    let value = wire::decode(bytes).unwrap();
    assert_eq!(wire::encode(&value), bytes);
    value
}

/// Decodes a value that may have gained fields since, and checks that its encoding starts with the same bytes.
#[track_caller]
fn known<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> T {
    let value = wire::decode(bytes).unwrap();
    assert!(wire::encode(&value).starts_with(bytes));
    value
}

/// The frames that one end of the recorded link sent after its hello, including those that its pieces join into.
fn recorded(version: u8, end: &str) -> Vec<Frame> {
    let stream =
        fs::read(format!("{}/../tests/fixtures/v{version}/made/{end}.frames", env!("CARGO_MANIFEST_DIR")));
    let mut stream = Bytes::from(stream.unwrap());
    let frames = std::iter::from_fn(|| {
        let length = u32::from_be_bytes(*stream.first_chunk()?) as usize;
        Some(stream.split_to(4 + length).slice(4..))
    });
    let (mut reassembler, site) = (Reassembler::default(), end.parse().unwrap());
    let with_whole = |frame: Bytes| {
        let whole = reassembler.overhear(LinkId::new(0), &site, &frame).filter(|whole| *whole != frame);
        [frame].into_iter().chain(whole)
    };
    frames.skip(1).flat_map(with_whole).map(|frame| exact(&frame)).collect()
}

/// The messages in a parcel, if it has any. Checks that they encode to the same body.
fn messages_of(signed: &Signed, body: &Bytes) -> Vec<StoredMessage> {
    match known::<ParcelHeader>(&signed.data).kind {
        Kind::Messages(run) | Kind::BestEffort(run) if run.part().is_none() => {
            let messages = StoredMessage::read_all(body).filter(|messages| run.describes(messages)).unwrap();
            assert_eq!(
                StoredMessage::write_all(&messages)[1..],
                compression::unpack(body, PARCEL_BODY).unwrap()
            );
            messages
        }
        _ => Vec::new(),
    }
}

#[test]
fn recorded_frames_round_trip() {
    // `Skip`, `Compare` and `Cloned` need a broken link or a clone, so the recording lacks them. These are their
    // documented encodings.
    let rare = [&[12, 1, 5][..], &[13], &[15]].map(exact::<Frame>);
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/internals/formats/links.md"))
        .unwrap();
    let (mut kinds, mut sites, mut sent, mut findings) = (BTreeSet::new(), BTreeSet::new(), Vec::new(), None);
    for frame in recorded(1, "dialler").into_iter().chain(recorded(1, "listener")).chain(rare) {
        let (kind, shown) = (wire::encode(&frame)[0], format!("{frame:?}"));
        let row = format!("| {kind} | `{}` |", shown.split(['(', ' ']).next().unwrap());
        assert!(page.contains(&row), "{row}");
        kinds.insert(kind);
        match frame {
            Frame::Record { signed, .. } => {
                sites.insert(known::<Record>(&exact::<Signed>(&signed).data).site.to_string());
            }
            Frame::Parcels { headers, body } => {
                sent.extend(headers.iter().flat_map(|it| messages_of(&it.1, &body)))
            }
            Frame::BestEffort { headers, body } => {
                sent.extend(headers.iter().flat_map(|it| messages_of(&it.0, &body)))
            }
            Frame::Report(Report { found: Some(Found::Health(Some(summary), _)), .. }) => {
                findings = Some(known::<Health>(&summary).findings);
            }
            _ => {}
        }
    }
    assert_eq!(kinds, (0..=15).collect());
    assert!(sites.contains("hq") && sites.contains("shop") && findings.is_some());
    let message = |body: &str| sent.iter().find(|message| message.content.body == body).unwrap();
    let order = message("two-crates");
    assert_eq!((order.content.header("customer"), order.order_key.as_deref()), (Some("17"), Some("c17")));
    assert!(message("21").retained.is_some() && message("crates").reply_to.is_some());
    assert!(message("CRATES").outcome.is_some() && !message("tick").blank);
}

/// The bodies in this recording are encrypted. `tests/mesh/formats/frames.rs` has an agent read them.
#[test]
fn recorded_headers_of_release_0_2_round_trip() {
    let frames = recorded(2, "dialler").into_iter().chain(recorded(2, "listener"));
    let headers = frames
        .flat_map(|frame| if let Frame::Parcels { headers, .. } = frame { headers } else { Vec::new() });
    let kinds = Vec::from_iter(headers.map(|(_, signed, _)| known::<ParcelHeader>(&signed.data).kind));
    assert!(kinds.iter().any(|kind| matches!(kind, Kind::Messages(_))));
    assert!(kinds.iter().any(|kind| matches!(kind, Kind::Receipt(it) if it.extension.rollback.is_some())));
}

/// No fixture has these, so their documented encodings are given here.
#[test]
fn rare_frames_and_rows_of_version_2_decode() {
    let shown = |value: &dyn Debug| format!("{value:?}");
    assert_eq!(
        shown(&exact::<Frame>(b"\x10\x00\x07\x01\x00\x02hq\x01")),
        "Interests(Ask { serial: 7, feeds: [(Site(hq), true)] })"
    );
    assert_eq!(
        [&[16, 1, 7][..], &[16, 2]].map(|it| shown(&exact::<Frame>(it))),
        ["Interests(Answer(7))", "Interests(Forget)"]
    );

    assert!(
        matches!(exact(b"\x00epoch..!\x03\x02hq\x00\x01q\x01\x04"), Case::Messages(_, _, Mailbox::Queue(_), numbers) if numbers == (1..4))
    );
    assert!(matches!(
        [&b"\x01\x02hqepoch..!"[..], b"\x02\x02hq"].map(exact),
        [Case::Replies(..), Case::Revoked(_)]
    ));
    assert_eq!(exact::<ReplyQueue>(b"\x07answers\x02").queue.as_str(), "answers");
}

#[test]
fn bodies_of_format_1_are_encrypted_after_a_start() {
    let (disk, mesh) = (MemoryDisk::new(), MeshKey::generate());
    let meta = wire::encode(&(1_u32, Time::ZERO, None::<Duration>, 2_u64));
    let bodies = (0..2).map(|id| Store::row(BodyId(id).key(Table::Bodies), b"\0an old secret".to_vec()));
    let rows = bodies.chain([Store::row(Table::Meta.key(), meta.into())]);
    disk.apply(&Arc::new(rows.map(|[key, value]| (key, Some(value))).collect()));
    let identity =
        Identity::try_from((mesh.enrol("hq".parse().unwrap(), Role::Site), [7; 32].into())).unwrap();
    let (settings, trust) = (Settings::with_max_bytes(1 << 20), Box::new(Signer::new(Arc::new(identity))));
    let mut core = Core::recover(Duration::ZERO, settings, 1, Box::new(disk.clone()), trust).unwrap();

    let later = Duration::from_secs(120);
    while let Some(output) = core.poll_output(later).unwrap() {
        if let Output::Write(batch) = output {
            disk.apply(&batch);
            core.handle(later, Input::Committed).unwrap();
        }
    }
    assert!(disk.rows().iter().all(|(_, value)| !value.windows(6).any(|it| it == b"secret")));
    assert_eq!(core.tx.store.plain_body(BodyId(1)).unwrap(), "\0an old secret");
}

/// The `rangemap` crate defines these encodings, so an upgrade of it could change them.
#[test]
fn range_sets_are_encoded_as_documented() {
    assert_eq!(exact::<RangeSet<u64>>(&[2, 1, 3, 7, 9]), [7..9, 1..3].into());
    assert_eq!(
        exact::<RangeMap<u64, Failure>>(b"\x01\x01\x03\x07expired\0"),
        [(1..3, Failure::Expired)].into()
    );
}

/// Encodes a value whose last field is a `Spare`, as a later release that uses that field would.
fn extended(value: &impl Serialize) -> Vec<u8> {
    let bytes = wire::encode(value);
    [&bytes[..bytes.len() - 1], &wire::encode(&LATER)].concat()
}

#[test]
fn extended_messages_and_hop_headers_are_read() {
    let message =
        |body| extended(&StoredMessage { content: Content::from(body), ..StoredMessage::default() });
    let messages = StoredMessage::read_all(
        &[StoredMessage::write_all(&[]), message("one"), message("two")].concat().into(),
    );
    assert_eq!(Vec::from_iter(messages.unwrap().into_iter().map(|it| it.content.body)), ["one", "two"]);

    let hop_header = HopHeader { hops: 3, ..HopHeader::default() };
    assert_eq!(wire::decode::<HopHeader>(&extended(&hop_header)).unwrap(), hop_header);
}

#[test]
fn extended_advertisement_is_used_and_unknown_kind_ignored() {
    let (site, queue): (SiteName, QueueName) = ("hq".parse().unwrap(), "stock".parse().unwrap());
    let (mut directory, advertisement) =
        (Directory::default(), wire::encode(&(Advertisement::Service(queue.clone()), LATER)));
    assert!(
        directory
            .apply_change(AdvertisementChange::Added(site.clone(), wire::encode(&(99_u32, LATER))))
            .is_none()
    );
    directory.apply_change(AdvertisementChange::Added(site.clone(), advertisement.clone()));
    assert_eq!(Vec::from_iter(directory.providers(&queue)), [&site]);
    directory.apply_change(AdvertisementChange::Removed(site, advertisement));
    assert_eq!(directory.providers(&queue).count(), 0);
}

#[test]
fn extended_stick_page_is_imported() {
    let mesh = MeshKey::generate();
    let [shop, hq] = ["shop", "hq"].map(|name| {
        let keys = mesh.enrol(name.parse().unwrap(), Role::Site);
        Signer::new(Arc::new(Identity::try_from((keys, [7; 32].into())).unwrap()))
    });
    let data = wire::encode(&("hq", LATER));
    let to = Signed { signature: shop.sign(Purpose::Stick, &data), data };
    let items = shop.cipher().encrypt_page(
        StickFormat::V2,
        Some(&hq.member().lineage.holder),
        &wire::encode(&(0_u64, LATER)),
    );
    let page = shop.cipher().encrypt_page(
        StickFormat::V2,
        None,
        &wire::encode(&(to, None::<Duration>, 0_u64, true, items, LATER)),
    );

    let (settings, disk) = (Settings::with_max_bytes(1 << 20), Box::new(MemoryDisk::new()));
    let Core { mut tx, mut mesh, mut broker, .. } =
        Core::recover(Duration::ZERO, settings, 1, disk, Box::new(hq)).unwrap();
    let answer = stick::import(&mut tx, &mut mesh, &mut broker, &page).unwrap();
    assert!(matches!(answer, Answer::Imported { is_last: true, .. }), "{answer:?}");
}
