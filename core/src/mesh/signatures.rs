//! Checks the parcels and link-state records that come from other sites: their signatures, signers and limits.
//!
//! Every site on a route checks every parcel, so a forgery cannot take the place of the true parcel in a relay's store.
//! The destination also decrypts messages here, so the layers above it never see their ciphertext.

use std::cell::OnceCell;
use std::ops::Range;

use bytes::Bytes;
use waypost_mcl::limits::{BATCH, PART};
use waypost_mcl::trust::{ContentKey, MAX_SIGNATURE, Member, Purpose};
use waypost_mcl::wire;
use waypost_routing::{Record, SignedRecord, Time};

use super::Mesh;
use crate::model::{
    HopHeader, Kind, MessageRun, PARCEL_BODY, Parcel, ParcelHeader, Signed, Span, Violation, compression,
    decode_with_release,
};
use crate::store::Store;
use crate::txn::Txn;

/// The largest parcel header, in bytes. No honest one comes near this size.
const MAX_HEADER: usize = 16 << 10;

/// The largest record, in bytes. It is enough for a page of links with the longest timetables.
const MAX_RECORD: usize = 3 << 20;

/// A body that has arrived. It is hashed and decrypted once for all the parcels that share it.
pub(crate) struct HashedBody {
    hash: blake3::Hash,
    bytes: Bytes,
    /// The first content key that was unwrapped. The parcels share one stored copy, so no other key is accepted.
    key: OnceCell<ContentKey>,
    decrypted: OnceCell<Option<Bytes>>,
}

impl HashedBody {
    pub(crate) fn new(bytes: Bytes) -> Self {
        Self { hash: blake3::hash(&bytes), bytes, key: OnceCell::new(), decrypted: OnceCell::new() }
    }

    /// Gives a parcel for this site the key of this encrypted body, and decrypts its messages. A part is decrypted only when
    /// it is read. Returns `None` if the body is not for this site's key.
    fn unlock(&self, store: &Store, parcel: &mut Parcel) -> Option<()> {
        let ParcelHeader { from, envelope, kind, .. } = &parcel.header;
        let key = store.encryption.cipher.unwrap(from, &envelope.as_ref()?.key, self.hash.as_bytes())?;
        (*self.key.get_or_init(|| key) == key).then_some(())?;
        if !matches!(kind, Kind::Messages(run) if run.part().is_some()) {
            parcel.body =
                self.decrypted.get_or_init(|| store.encryption.decrypt(&key, &self.bytes)).clone()?;
        }
        parcel.ciphertext = Some((self.bytes.clone(), key));
        Some(())
    }
}

fn check_size(signed: &Signed, limit: usize) -> Result<(), Violation> {
    let fits = signed.data.len() <= limit && signed.signature.len() <= MAX_SIGNATURE;
    fits.then_some(()).ok_or(Violation::OutOfRange)
}

/// Checks a parcel that has just reached this site, and counts the hop in its hop header. `best_effort` says whether
/// it came in a frame for best-effort parcels.
///
/// A parcel whose signer is rejected is returned with that rejection. It is no violation, because the neighbour may not
/// have heard of the revocation yet.
pub(crate) fn open_parcel(
    tx: &mut Txn,
    mesh: &mut Mesh,
    signed: Signed,
    mut hop_header: HopHeader,
    hashed @ HashedBody { hash, bytes: body, .. }: &HashedBody,
    best_effort: bool,
) -> Result<Parcel, Violation> {
    hop_header.hops = hop_header.hops.saturating_add(1);
    hop_header.hops_without_wait = hop_header.hops_without_wait.saturating_add(1);
    hop_header.constraints.cross_to(&tx.site);

    check_size(&signed, MAX_HEADER)?;
    let mut header: ParcelHeader = wire::decode_known(&signed.data)?;
    if let (Kind::Messages(run), Some(envelope)) = (&mut header.kind, &header.envelope) {
        run.span = envelope.span;
    }
    let signer = mesh.trust.verify(Purpose::ParcelHeader, &signed.data, &signed.signature);
    let signer = signer.filter(|signer| signer.name == header.from).ok_or(Violation::Forged)?;
    let rejection = mesh.admit_site(&mut tx.store, &signer, header.can_decrypt).err();
    if !is_within_limits(&header.kind, body) || header.from == header.to {
        return Err(Violation::OutOfRange);
    }
    if let Kind::Messages(run) | Kind::BestEffort(run) = &header.kind {
        let intact = if hop_header.tombstone {
            run.may_be_dropped() && body.is_empty() && !best_effort
        } else {
            *hash == run.hash
        };
        intact.then_some(()).ok_or(Violation::Altered)?;
        tx.calendar.note_use_of_clock();
    } else if !body.is_empty() {
        return Err(Violation::Altered);
    }
    if matches!(header.kind, Kind::BestEffort(_)) != best_effort {
        return Err(Violation::Altered);
    }
    let mut parcel = Parcel {
        header,
        signed,
        hop_header,
        body: body.clone(),
        ciphertext: None,
        is_unreadable: false,
        shared: None,
        rejection,
    };
    // A ciphertext with no envelope must not be stored as it is. It could be one of this site's own, which a member returns
    // in order to have it decrypted into a queue that answers.
    if parcel.ends_at(&tx.site) && compression::is_encrypted(body) {
        parcel.is_unreadable = hashed.unlock(&tx.store, &mut parcel).is_none();
    }
    Ok(parcel)
}

/// Whether the numbers and sizes of a parcel are ones that the layers above can use without further checks.
fn is_within_limits(kind: &Kind, body: &[u8]) -> bool {
    match kind {
        Kind::BestEffort(run) if run.span.is_some() => false,
        Kind::Messages(run) | Kind::BestEffort(run) => {
            (1..=BATCH).contains(&(run.count as usize))
                && run.first.checked_add(run.count.into()).is_some()
                && run.span.is_none_or(|span| is_valid_span(span, run))
                && body.len() <= PARCEL_BODY
        }
        Kind::Probe(_) => true,
        Kind::Recall(recall) => {
            let could_be_its_parcel = |numbers: &Range<u64>| {
                numbers.contains(&recall.number) && numbers.end - numbers.start <= u32::MAX.into()
            };
            recall.number < u64::MAX && recall.whole.as_ref().is_none_or(could_be_its_parcel)
        }
        Kind::Receipt(receipt) => {
            let skipped = receipt.skipped.iter().map(|(range, _)| range);
            receipt.held.iter().chain(skipped).chain(&receipt.extension.lost).all(|range| !range.is_empty())
        }
    }
}

/// Whether a run is one number of a large message, whose size fits its count of parts.
fn is_valid_span(span: Span, run: &MessageRun) -> bool {
    let parts = u64::from(span.parts);
    run.count == 1
        && span.numbers().contains(&run.first)
        && span.numbers().end < u64::MAX
        && (1..u32::MAX).contains(&span.parts)
        && (parts..=parts * PART as u64).contains(&span.size)
}

/// Checks a link-state record from another site. Returns `None` if its signer is rejected.
///
/// Most records arrive by several paths, so the signature is checked only if the router would keep the record.
pub(crate) fn open_record(
    store: &mut Store,
    mesh: &mut Mesh,
    bytes: Bytes,
    born: Time,
) -> Result<Option<SignedRecord>, Violation> {
    let signed: Signed = wire::decode(&bytes)?;
    check_size(&signed, MAX_RECORD)?;
    let (record, release) = decode_with_release::<Record>(&signed.data)?;
    if mesh.router.is_news(&record, bytes.len()) {
        let matches_record = |signer @ Member { name, lineage, .. }: &Member| {
            *name == record.site
                && signer.is_leaf() == record.leaf
                && lineage.holder.generation == record.generation()
        };
        let signer = mesh.trust.verify(Purpose::Record, &signed.data, &signed.signature);
        let signer = signer.filter(matches_record).ok_or(Violation::Forged)?;
        if mesh.admit_site(store, &signer, release.is_some()).is_err() {
            return Ok(None);
        }
        mesh.membership.record_version(store, &signer.name, release);
    }
    Ok(Some(SignedRecord { record, bytes, born }))
}
