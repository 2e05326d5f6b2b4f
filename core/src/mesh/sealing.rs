//! End-to-end encryption at the origin: sealing a parcel for the key that its destination has now.
//!
//! This site's parcels of messages are stored as *drafts*, whose headers are not signed. A draft is *sealed* each time
//! that it goes on a link or a stick: its body's content key is wrapped for the destination, and its header is signed.
//! So whatever still waits here follows a change of key by itself. A draft whose destination has no known key cannot be
//! sealed, and there is no other way for it to leave. `signatures.rs` has the destination's side.

use bytes::Bytes;
use waypost_mcl::access::Holder;
use waypost_mcl::trust::{ContentKey, WrappedKey};
use waypost_mcl::{QueueName, wire};
use waypost_routing::SiteName;

use super::{Mesh, Release};
use crate::model::{BodyId, Envelope, Kind, LaneId, ParcelHeader, Result, Signed, compression};
use crate::store::{Key, KeyedCiphertext, Store, Table};

/// The first byte of an encrypted health summary. No plain summary starts with it.
const ENCRYPTED_SUMMARY: u8 = 0;

/// How bodies are sent to a site.
#[derive(Clone, Copy)]
enum Reader<'a> {
    Plain,
    Key(&'a Holder),
}

/// One of this site's bodies in the form in which it is sent. The default is the missing body of a tombstone.
#[derive(Default)]
pub(crate) struct WireBody {
    pub(crate) bytes: Bytes,
    hash: [u8; 32],
    /// The content key, if the body is encrypted.
    key: Option<ContentKey>,
}

impl WireBody {
    /// A body that another site has made, and that no draft shares.
    pub(crate) fn relayed(bytes: Bytes) -> Self {
        Self { bytes, ..Self::default() }
    }

    pub(crate) fn plain(bytes: Bytes) -> Self {
        Self { hash: blake3::hash(&bytes).into(), bytes, key: None }
    }

    pub(crate) fn encrypted(store: &Store, own: &KeyedCiphertext) -> Self {
        Self::with_hash(store, own, own.hash())
    }

    fn with_hash(store: &Store, own: &KeyedCiphertext, hash: [u8; 32]) -> Self {
        Self { bytes: own.on_wire(), hash, key: Some(store.encryption.key_of(own)) }
    }
}

/// The key of the row that says below which number a lane's parcels may have been sent plain.
fn plain_key(lane: LaneId) -> Key {
    Table::PlainLanes.key().lane(lane)
}

/// Whether a number of one of this site's lanes may have been sent without encryption.
pub(crate) fn was_sent_plain(store: &Store, lane: LaneId, number: u64) -> Result<bool> {
    Ok(store.get::<u64>(&plain_key(lane))?.is_some_and(|end| number < end))
}

/// Deletes what [`was_sent_plain`] knows about a lane.
pub(crate) fn forget_sent_plain(store: &mut Store, lane: LaneId) {
    store.delete(plain_key(lane));
}

/// The context with which the key of a summary is wrapped. It differs from that of any parcel.
fn summary_context(ciphertext: &[u8]) -> [u8; 32] {
    blake3::derive_key("waypost 2 health", ciphertext)
}

impl Mesh {
    fn reader(&self, site: &SiteName) -> Option<Reader<'_>> {
        match self.membership.release(site)? {
            Release::Unheard | Release::Current => self.membership.holder(site).map(Reader::Key),
            Release::Old(_) => Some(Reader::Plain),
            Release::PerhapsOld => None,
        }
    }

    /// Whether messages for a site must wait, because its key is unknown or it has to confirm that it is old.
    pub(crate) fn lacks_key(&self, site: &SiteName) -> bool {
        self.reader(site).is_none()
    }

    /// Whether a site is sent plain bodies, because it runs release 0.1.0.
    pub(crate) fn is_sent_plain(&self, site: &SiteName) -> bool {
        matches!(self.reader(site), Some(Reader::Plain))
    }

    fn reader_of(&self, draft: &ParcelHeader) -> Option<Reader<'_>> {
        // An unheard site may prove to be old. It then drops encrypted parts, but would take a relay's tombstones of them
        // for single messages, and could never complete the lane.
        let is_risky =
            matches!(&draft.kind, Kind::Messages(run) if run.span.is_some() && run.may_be_dropped());
        let is_unheard = self.membership.release(&draft.to) == Some(Release::Unheard);
        // An order may hold secrets, and an old site could not carry it out. It waits until the site has been upgraded.
        let is_order = draft.mailbox.as_queue().is_some_and(QueueName::is_for_admins);
        let must_wait = (is_risky && is_unheard) || (is_order && self.is_sent_plain(&draft.to));
        self.reader(&draft.to).filter(|_| !must_wait)
    }

    /// Whether a draft can leave on a link now.
    pub(crate) fn can_seal(&self, draft: &ParcelHeader) -> bool {
        self.reader_of(draft).is_some()
    }

    /// Reads the stored body of a draft in the form that its destination needs, or returns `None` if the draft must wait.
    pub(crate) fn wire_body(
        &self,
        store: &Store,
        draft: &ParcelHeader,
        id: BodyId,
    ) -> Result<Option<WireBody>> {
        let (Some(reader), Kind::Messages(run)) = (self.reader_of(draft), &draft.kind) else {
            return Ok(None);
        };
        if let Reader::Plain = reader {
            return store.plain_body(id).map(|bytes| Some(WireBody::plain(bytes)));
        }
        let stored = store.body(id)?;
        Ok(Some(match KeyedCiphertext::of(&stored) {
            Some(own) => WireBody::with_hash(store, &own, run.hash),
            None => WireBody::encrypted(store, &store.encryption.encrypt_repeatably(id.0, &stored)),
        }))
    }

    /// Seals a draft for a body. Returns `None` if the draft must wait, or its destination needs the body in another form.
    pub(crate) fn seal(&self, store: &mut Store, mut draft: ParcelHeader, body: &WireBody) -> Option<Signed> {
        let (reader, is_assured) = (self.reader_of(&draft), matches!(draft.kind, Kind::Messages(_)));
        let (Kind::Messages(run) | Kind::BestEffort(run)) = &mut draft.kind else { return None };
        (run.hash, draft.can_decrypt) = (body.hash, true);
        match (reader, &body.key) {
            _ if body.bytes.is_empty() => {}
            (Some(Reader::Key(holder)), Some(key)) => {
                let key = store.encryption.cipher.wrap(holder, key, &body.hash);
                draft.envelope = Some(Envelope { key, span: run.span.take() });
            }
            (Some(Reader::Plain), None) if !is_assured => {}
            (Some(Reader::Plain), None) => {
                if !was_sent_plain(store, draft.lane, run.numbers().end - 1).unwrap_or(false) {
                    store.put(plain_key(draft.lane), &run.numbers().end);
                }
            }
            _ => return None,
        }
        Some(self.sign(store, &draft))
    }

    /// Seals a draft for a stick, and returns it with its body, unless it must wait. A tombstone has no stored body.
    ///
    /// A stick is encrypted for the site that it is for. So a body whose route `ends_there` needs no encryption of its
    /// own. It gets none if the site may be old, since asking the site would take a whole journey.
    pub(crate) fn seal_for_stick(
        &self,
        store: &mut Store,
        mut draft: ParcelHeader,
        stored: Option<BodyId>,
        ends_there: bool,
    ) -> Result<Option<(Signed, Bytes)>> {
        let may_be_old =
            self.membership.release(&draft.to).is_some_and(|release| release != Release::Current);
        let body = match (stored, &mut draft.kind) {
            (Some(id), Kind::Messages(run)) if ends_there && may_be_old => {
                let body = WireBody::plain(store.plain_body(id)?);
                (run.hash, draft.can_decrypt) = (body.hash, true);
                return Ok(Some((self.sign(store, &draft), body.bytes)));
            }
            (Some(id), _) => self.wire_body(store, &draft, id)?,
            (None, _) => Some(WireBody::default()),
        };
        Ok(body.and_then(|body| Some((self.seal(store, draft, &body)?, body.bytes))))
    }

    /// Prepares a health summary so that only `asker` can read it. Returns `None` if its key is unknown.
    pub(crate) fn seal_summary(&self, store: &Store, asker: &SiteName, summary: Bytes) -> Option<Bytes> {
        let Reader::Key(holder) = self.reader(asker)? else { return Some(summary) };
        let own = store.encryption.encrypt([&[compression::PLAIN], &summary[..]].concat());
        let context = summary_context(&own.on_wire());
        let key = store.encryption.cipher.wrap(holder, &store.encryption.key_of(&own), &context);
        Some(wire::encode(&(ENCRYPTED_SUMMARY, key, own.on_wire())))
    }
}

/// Reads a health summary from `site`, which is plain if that site or this one is taken for release 0.1.0.
pub(crate) fn open_summary(store: &Store, site: &SiteName, summary: Bytes) -> Option<Bytes> {
    let Some((&ENCRYPTED_SUMMARY, sealed)) = summary.split_first() else { return Some(summary) };
    let (wrapped, ciphertext): (WrappedKey, Bytes) = wire::decode_known(sealed).ok()?;
    let key = store.encryption.cipher.unwrap(site, &wrapped, &summary_context(&ciphertext))?;
    Some(store.encryption.decrypt(&key, &ciphertext)?.slice(1..))
}
