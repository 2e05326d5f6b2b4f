//! The checks on large bodies.
//!
//! Each part must be downloaded exactly as it was uploaded, and only a site that is short of space may refuse an
//! upload. The ledger stores no bodies: it generates each part from the message's serial.

use std::sync::LazyLock;

use bytes::Bytes;
use waypost_mcl::limits::{BODY, PART};
use waypost_mcl::{LargeBody, Message, SiteName};

use super::{Entry, Ledger, Serial, body_for, mark, serials_in};

/// The size of each part of a large reply, in bytes. A reply must be longer than this to be uploaded as a large body.
pub(crate) const REPLY_PART: usize = 256;

/// The bytes of a part count up to this number, and then start again from zero.
const CYCLE: usize = 251;

/// The bytes from which every part is cut.
static PATTERN: LazyLock<Bytes> =
    LazyLock::new(|| (0..PART + CYCLE).map(|place| (place % CYCLE) as u8).collect());

/// Describes the large body of a message, or of the reply to it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    pub(crate) serial: Serial,
    pub(crate) is_reply: bool,
    pub(crate) size: usize,
    part_size: usize,
}

impl Parts {
    pub(crate) fn count(self) -> u32 {
        self.size.div_ceil(self.part_size) as u32
    }

    /// The bytes of one part. They depend on the message and on their position, and never contain a mark.
    pub(crate) fn part(self, index: u32) -> Bytes {
        let (index, offset) = (index as usize, 31 * self.serial.0 + usize::from(self.is_reply));
        let places = index * self.part_size..self.size.min((index + 1) * self.part_size);
        let start = (places.start + 7 * index + offset) % CYCLE;
        PATTERN.slice(start..start + places.len())
    }

    /// Describes the body for the agent. Agents do not check the hash, so the simulator uses it to identify the
    /// message.
    pub(crate) fn body(self, handle: u64) -> Box<LargeBody> {
        let hash = if self.is_reply { mark::reply_for(self.serial, 32) } else { body_for(self.serial, 32) };
        let hash = hash[..].try_into().expect("the body was made 32 bytes long");
        LargeBody { size: self.size as u64, hash, parts: self.count(), handle }.into()
    }
}

impl Entry {
    /// The number of parts in the body, or zero if the body is small.
    pub fn parts(&self) -> u32 {
        self.body_parts().map_or(0, Parts::count)
    }

    pub(crate) fn body_parts(&self) -> Option<Parts> {
        self.part_size.map(|part_size| Parts {
            serial: self.mark,
            is_reply: false,
            size: self.size,
            part_size,
        })
    }

    /// The large body of the reply, if there is one. A request that is uploaded although it is small gets such a reply too.
    pub(crate) fn reply_parts(&self) -> Option<Parts> {
        let is_small_upload = self.part_size.is_some() && self.size <= BODY && self.reply_size > REPLY_PART;
        let part_size = (self.reply_size > BODY).then_some(PART).or(is_small_upload.then_some(REPLY_PART))?;
        Some(Parts { serial: self.mark, is_reply: true, size: self.reply_size, part_size })
    }
}

impl Ledger {
    /// Checks that a site which refused an upload is short of space.
    pub(crate) fn upload_refused(&mut self, site: &SiteName, parts: Parts) {
        if !self.is_short_of_space(site) {
            self.broken(format!("{site} refused a body for {:?}, though it has space", parts.serial));
        }
    }

    /// Checks a site's claim not to know an upload. A site that is short of space may have refused it in an answer that
    /// was lost.
    pub(crate) fn lost_upload(&mut self, site: &SiteName, parts: Parts) {
        let entry = self.entry(parts.serial);
        let is_salvaged_repeat = entry.is_upload_salvaged && entry.accepted.is_some();
        if !self.is_short_of_space(site) && !parts.is_reply && !is_salvaged_repeat {
            self.origin_forgot(parts.serial);
        }
    }

    /// Replaces a large body that the ledger knows by the equivalent small body, so that the other checks can identify
    /// the message. Returns the large body and its parts.
    pub(crate) fn recognise(&self, message: &mut Message) -> Option<(LargeBody, Parts)> {
        let large = message.content.large.take()?;
        let is_reply = message.outcome.is_some();
        let replied = large.hash.first_chunk().map(|number| Serial(u64::from_be_bytes(*number) as usize));
        let serial = if is_reply { replied } else { serials_in(&large.hash).next() }?;
        let entry = self.entries.get(serial.0)?;
        let parts = if is_reply { entry.reply_parts() } else { entry.body_parts() };
        let parts = parts.filter(|parts| parts.body(large.handle) == large)?;
        message.content.body = if is_reply { entry.reply_body() } else { entry.content().body };
        Some((*large, parts))
    }

    /// Checks a part that a consumer or caller requested as soon as it received the message. `None` means that the site
    /// no longer has the body.
    pub(crate) fn downloaded(&mut self, site: &SiteName, parts: Parts, index: u32, part: Option<&Bytes>) {
        let mark = parts.serial;
        let may_have_ended = |entry: &Entry| {
            entry.ended.is_some() || self.may_have_expired(entry, self.now) || self.may_vanish(entry)
        };
        match part {
            Some(part) if *part != parts.part(index) => {
                self.broken(format!("{site} returned the wrong bytes for part {index} of {parts:?}"))
            }
            Some(_) if parts.is_reply => self.entries[mark.0].reply_parts_read += 1,
            Some(_) => self.entries[mark.0].parts_read += 1,
            None if !parts.is_reply
                && self.with_copies(mark).into_iter().any(|it| may_have_ended(self.entry(it))) => {}
            None => self.broken(format!("{site} has just delivered {parts:?}, but lacks its part {index}")),
        }
    }
}
