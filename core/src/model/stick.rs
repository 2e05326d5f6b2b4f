//! The pages of a stick, which carries parcels, link records and revocations between sites that have no link.
//! `peers/stick/` writes and reads them.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::at_most;

use super::frame::header_bytes;
use super::parcel::{HopHeader, Signed};

/// The most items on a page.
pub(crate) const PAGE_ITEMS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Page {
    /// The name of the site that the page is for, signed by the site that wrote it.
    pub(crate) to: Signed,
    /// When the page was written, if the writer trusted its date.
    pub(crate) date: Option<Duration>,
    pub(crate) number: u64,
    pub(crate) is_last: bool,
    /// The page's [`Items`], encrypted a second time. Only the receiving site can read them, if the writer knows its
    /// key.
    pub(crate) items: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Items(#[serde(deserialize_with = "at_most::<_, _, PAGE_ITEMS>")] pub(crate) Vec<Item>);

#[derive(Serialize, Deserialize)]
pub(crate) enum Item {
    /// A signed link record, and its age.
    Record(Bytes, Duration),
    Parcel(Signed, HopHeader, Bytes),
    Revocation(Bytes),
}

impl Item {
    /// An upper estimate of the size of the item's encoding.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Record(signed, _) | Self::Revocation(signed) => signed.len() + 32,
            Self::Parcel(header, hop_header, body) => header_bytes(header, hop_header) + body.len(),
        }
    }
}
