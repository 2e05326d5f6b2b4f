//! The wire between sites: as version 1 was recorded, and as a later release may extend it.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rangemap::{RangeMap, RangeSet};
use serde::Serialize;
use serde::de::DeserializeOwned;
use waypost_mcl::health::Health;
use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::Role;
use waypost_mcl::{Content, Failure, QueueName, SiteName, wire};
use waypost_routing::{Epoch, News, Record};
use waypost_site::{Identity, MeshKey, Notary};

use super::context::Context;
use super::directory::{Directory, Offer};
use super::frame::Frame;
use super::inquiry::{Found, Report};
use super::parcel::{Journey, Kind, Label, Letter, PARCEL_BODY, Signed};
use super::post::Post;
use super::{Joiner, LinkId, Purpose, Settings, Trust, compression, stick};
use crate::memory::MemoryDisk;

const LATER: &str = "a field of a later release";

/// Decodes bytes that must encode back the same.
#[track_caller]
fn exact<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> T {
    let value = wire::decode(bytes).unwrap();
    assert_eq!(wire::encode(&value), bytes);
    value
}

/// The same, for what a later release may write with more at its end.
#[track_caller]
fn known<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> T {
    let value = wire::decode(bytes).unwrap();
    assert!(wire::encode(&value).starts_with(bytes));
    value
}

/// What one end of the recorded link said after its hello, and each frame that its pieces make.
fn recorded(end: &str) -> Vec<Frame> {
    let stream = fs::read(format!("{}/../tests/fixtures/v1/made/{end}.frames", env!("CARGO_MANIFEST_DIR")));
    let mut stream = Bytes::from(stream.unwrap());
    let cut = std::iter::from_fn(|| {
        let length = u32::from_be_bytes(*stream.first_chunk()?) as usize;
        Some(stream.split_to(4 + length).slice(4..))
    });
    let (mut joiner, site) = (Joiner::default(), end.parse().unwrap());
    let with_whole = |frame: Bytes| {
        let whole = joiner.overhear(LinkId::new(0), &site, &frame).filter(|whole| *whole != frame);
        [frame].into_iter().chain(whole)
    };
    cut.skip(1).flat_map(with_whole).map(|frame| exact(&frame)).collect()
}

fn letters(signed: &Signed, body: &Bytes) -> Vec<Letter> {
    match known::<Label>(&signed.data).kind {
        Kind::Messages(run) | Kind::Fleeting(run) if run.part().is_none() => {
            let letters = Letter::read_all(body).filter(|letters| run.describes(letters)).unwrap();
            assert_eq!(Letter::write_all(&letters)[1..], compression::unpack(body, PARCEL_BODY).unwrap());
            letters
        }
        _ => Vec::new(),
    }
}

#[test]
fn the_recorded_frames_decode_to_their_depths_and_encode_back_the_same() {
    // These three take a cut link or a clone, so they are written as the page has them.
    let rare = [&[12, 1, 5][..], &[13], &[15]].map(exact::<Frame>);
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/formats/links.md")).unwrap();
    let (mut kinds, mut sites, mut sent, mut findings) = (BTreeSet::new(), BTreeSet::new(), Vec::new(), None);
    for frame in recorded("dialler").into_iter().chain(recorded("listener")).chain(rare) {
        let (kind, shown) = (wire::encode(&frame)[0], format!("{frame:?}"));
        let row = format!("| {kind} | `{}` |", shown.split(['(', ' ']).next().unwrap());
        assert!(page.contains(&row), "{row}");
        kinds.insert(kind);
        match frame {
            Frame::Record { sealed, .. } => {
                sites.insert(known::<Record>(&exact::<Signed>(&sealed).data).site.to_string());
            }
            Frame::Parcels { labels, body } => {
                sent.extend(labels.iter().flat_map(|it| letters(&it.1, &body)))
            }
            Frame::Fleeting { labels, body } => {
                sent.extend(labels.iter().flat_map(|it| letters(&it.0, &body)))
            }
            Frame::Report(Report { found: Some(Found::Health(Some(summary), _)), .. }) => {
                findings = Some(known::<Health>(&summary).findings);
            }
            _ => {}
        }
    }
    assert_eq!(kinds, (0..=15).collect());
    assert!(sites.contains("hq") && sites.contains("shop") && findings.is_some());
    let letter = |body: &str| sent.iter().find(|letter| letter.content.body == body).unwrap();
    let order = letter("two-crates");
    assert_eq!((order.content.header("customer"), order.order_key.as_deref()), (Some("17"), Some("c17")));
    assert!(letter("21").retained.is_some() && letter("crates").reply_to.is_some());
    assert!(letter("CRATES").outcome.is_some() && !letter("tick").blank);
}

/// rangemap chooses these forms, and a release of it must not change them.
#[test]
fn sets_of_numbers_are_stored_as_documented() {
    assert_eq!(exact::<RangeSet<u64>>(&[2, 1, 3, 7, 9]), [7..9, 1..3].into());
    assert_eq!(
        exact::<RangeMap<u64, Failure>>(b"\x01\x01\x03\x07expired\0"),
        [(1..3, Failure::Expired)].into()
    );
}

/// The encoding of a value that ends with its spare, as a later release fills that.
fn extended(value: &impl Serialize) -> Vec<u8> {
    let now = wire::encode(value);
    [&now[..now.len() - 1], &wire::encode(&LATER)].concat()
}

#[test]
fn letters_and_journeys_that_a_later_release_has_added_to_are_read() {
    let letter = |body| extended(&Letter { content: Content::from(body), ..Letter::default() });
    let letters = Letter::read_all(&[Letter::write_all(&[]), letter("one"), letter("two")].concat().into());
    assert_eq!(Vec::from_iter(letters.unwrap().into_iter().map(|it| it.content.body)), ["one", "two"]);

    let journey = Journey { hops: 3, ..Journey::default() };
    assert_eq!(wire::decode::<Journey>(&extended(&journey)).unwrap(), journey);
}

#[test]
fn an_offer_with_more_to_it_counts_and_one_of_a_new_kind_is_ignored() {
    let (site, queue): (SiteName, QueueName) = ("hq".parse().unwrap(), "stock".parse().unwrap());
    let (mut directory, notice) =
        (Directory::default(), wire::encode(&(Offer::Service(queue.clone()), LATER)));
    assert!(directory.hear(News::Posted(site.clone(), wire::encode(&(99_u32, LATER)))).is_none());
    directory.hear(News::Posted(site.clone(), notice.clone()));
    assert_eq!(Vec::from_iter(directory.providers(&queue)), [&site]);
    directory.hear(News::Removed(site, notice));
    assert_eq!(directory.providers(&queue).count(), 0);
}

#[test]
fn a_page_of_a_stick_with_more_to_it_is_imported() {
    let mesh = MeshKey::generate();
    let [shop, hq] = ["shop", "hq"].map(|name| {
        let keys = mesh.enrol(name.parse().unwrap(), Role::Site);
        Notary::new(Arc::new(Identity::try_from((keys, [7; 32].into())).unwrap()))
    });
    let data = wire::encode(&("hq", LATER));
    let to = Signed { signature: shop.sign(Purpose::Stick, &data), data };
    let items = shop.seal(Some(&hq.member().lineage.holder), &wire::encode(&(0_u64, LATER)));
    let page = shop.seal(None, &wire::encode(&(to, None::<Duration>, 0_u64, true, items, LATER)));

    let (settings, disk) = (Settings::with_room(1 << 20), Box::new(MemoryDisk::new()));
    let mut cx = Context::recover(settings, Epoch::from_bits(1), disk, Box::new(hq)).unwrap();
    let mut post = Post::recover(&mut cx).unwrap();
    let answer = stick::import(&mut cx, &mut post, &page).unwrap();
    assert!(matches!(answer, Answer::Imported { is_last: true, .. }), "{answer:?}");
}
