//! The checks on large bodies: each part is read as it was handed in, and only a cramped site has no room for one.

use bytes::Bytes;
use waypost_mcl::{LargeBody, Message, SiteName};

use super::{Entry, Ledger, Serial, body_for, mark, serials_in};

/// The bytes in each part of a reply. A consumer uploads any reply that is longer, as a large body.
pub(crate) const REPLY_PART: usize = 256;

/// A large body: that of a message, or that of the reply to it.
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

    /// The bytes of a part depend on the message and on their place, and never spell a mark.
    pub(crate) fn part(self, index: u32) -> Bytes {
        let (index, offset) = (index as usize, 31 * self.serial.0 + usize::from(self.is_reply));
        let places = index * self.part_size..self.size.min((index + 1) * self.part_size);
        places.map(|place| ((place + 7 * index + offset) % 251) as u8).collect()
    }

    /// Agents pass the hash on unread, so it can say whose body this is.
    pub(crate) fn body(self, handle: u64) -> Box<LargeBody> {
        let hash = if self.is_reply { mark::reply_for(self.serial, 32) } else { body_for(self.serial, 32) };
        let hash = hash[..].try_into().expect("it has that size");
        LargeBody { size: self.size as u64, hash, parts: self.count(), handle }.into()
    }
}

impl Entry {
    /// How many parts its body has. A small one has none.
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

    /// Only a request with a large body gets a large reply.
    pub(crate) fn reply_parts(&self) -> Option<Parts> {
        let parts = Parts { serial: self.mark, is_reply: true, size: self.reply_size, part_size: REPLY_PART };
        (self.part_size.is_some() && self.reply_size > REPLY_PART).then_some(parts)
    }
}

impl Ledger {
    /// A site has refused an upload.
    pub(crate) fn had_no_room(&mut self, site: &SiteName, parts: Parts) {
        if !self.is_cramped(site) {
            self.broken(format!("{site} refused a body for {:?}, though it has room", parts.serial));
        }
    }

    /// A site has none of an upload. That also follows a refusal whose answer was lost.
    pub(crate) fn lost_upload(&mut self, site: &SiteName, parts: Parts) {
        if !self.is_cramped(site) && !parts.is_reply {
            self.disowned(parts.serial);
        }
    }

    /// If a message has a large body that the ledger knows, gives it the small body that stands for that one. Returns
    /// the large one and its parts.
    pub(crate) fn recognise(&self, message: &mut Message) -> Option<(LargeBody, Parts)> {
        let large = message.content.large.take()?;
        let is_reply = message.outcome.is_some();
        let replied = large.hash.first_chunk().map(|number| Serial(u64::from_be_bytes(*number) as usize));
        let entry = self.entries.get(if is_reply { replied } else { serials_in(&large.hash).next() }?.0)?;
        let parts = if is_reply { entry.reply_parts() } else { entry.body_parts() };
        let parts = parts.filter(|parts| parts.body(large.handle) == large)?;
        message.content.body =
            if is_reply { mark::reply_for(entry.mark, entry.reply_size) } else { entry.content().body };
        Some((*large, parts))
    }

    /// A consumer or a caller has asked for a part as soon as it had the message. With `None`, its site no longer has
    /// the body.
    pub(crate) fn downloaded(&mut self, site: &SiteName, parts: Parts, index: u32, part: Option<&Bytes>) {
        let mark = parts.serial;
        let may_have_ended = |entry: &Entry| {
            entry.ended.is_some() || self.may_have_expired(entry, self.now) || self.may_vanish(entry)
        };
        match part {
            Some(part) if *part != parts.part(index) => {
                self.broken(format!("{site} gave other bytes for part {index} of {parts:?}"))
            }
            Some(_) if parts.is_reply => self.entries[mark.0].reply_parts_read += 1,
            Some(_) => self.entries[mark.0].parts_read += 1,
            None if !parts.is_reply
                && self.family(mark).into_iter().any(|it| may_have_ended(self.entry(it))) => {}
            None => {
                self.broken(format!("{site} lacks part {index} of {parts:?}, which it has just handed out"))
            }
        }
    }
}
