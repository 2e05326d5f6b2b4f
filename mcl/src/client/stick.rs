//! Export and import of sticks: files that carry parcels between sites that have no link.
//!
//! A stick is one of the [`MARKS`] followed by encrypted pages, each prefixed with its length. The agent makes and reads the
//! pages; this module only frames them.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Client, Error, Named, Query};
use crate::limits::REQUEST_FRAME;
use crate::protocol::{Answer, Request};
use crate::trust::StickFormat;
use crate::{Refusal, SiteName};

/// The first bytes of a stick, for each [`StickFormat`].
const MARKS: [&[u8; 16]; 2] = [b"waypost stick 1\n", b"waypost stick 2\n"];

/// The prefix that the marks of all format versions share.
const ANY_MARK: &[u8] = b"waypost stick ";

/// The result of [`Client::export`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Exported {
    /// How many parcels and receipts were written.
    pub parcels: u64,
    /// Whether this site does not know the importing site's key. The file then has no messages for that site, and any
    /// site of the mesh can read in it what a relay could: the map, and who has sent how much to whom.
    pub open_to_all: bool,
}

/// The result of [`Client::import`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Imported {
    /// The site that exported the file.
    pub from: SiteName,
    /// How many parcels and receipts were stored, or were already here.
    pub parcels: u64,
    /// How many parcels were skipped for lack of space. Importing the file again later may store them.
    pub no_room: u64,
    /// Whether part of the file was missing or unreadable. The readable part has been imported.
    pub damaged: bool,
}

fn failed(error: io::Error) -> Error {
    Error::Stick(Arc::new(error))
}

impl Client {
    /// Writes a copy of everything that waits here for `site`, or for sites beyond it, so that it can be carried there
    /// by hand and [imported](Self::import).
    ///
    /// The file is encrypted for `site` if its key is known: see [`Exported::open_to_all`]. The messages also stay
    /// here, so losing the file loses nothing.
    pub fn export(
        &self,
        site: impl Named<SiteName>,
        sink: impl AsyncWrite + Send + 'static,
    ) -> Query<Exported> {
        let (client, site) = (self.clone(), site.named());
        Query::of(async move |timeout| {
            let (site, mut sink) = (site?, pin!(sink));
            let mut total = Exported::default();
            let mut rest = Some(Bytes::new());
            while let Some(from) = rest {
                let is_first = from.is_empty();
                match client.ask(&Request::Export { site: site.clone(), from }, timeout).await? {
                    Answer::Exported { page, parcels, open_to_all, rest: more } => {
                        if is_first {
                            sink.write_all(MARKS[StickFormat::of(&page) as usize]).await.map_err(failed)?;
                        }
                        sink.write_u32(page.len() as u32).await.map_err(failed)?;
                        sink.write_all(&page).await.map_err(failed)?;
                        rest = more;
                        total.parcels += parcels;
                        total.open_to_all |= open_to_all;
                    }
                    other => return Err(Error::from_answer(other)),
                }
            }
            sink.flush().await.map_err(failed).map(|()| total)
        })
    }

    /// Reads a file that another site [exported](Self::export) for this one, and stores its parcels. Importing a file
    /// twice does not duplicate messages.
    ///
    /// Fails if the file is for another site or mesh, or if none of it can be read. Partial damage is reported in
    /// [`Imported::damaged`].
    pub fn import(&self, source: impl AsyncRead + Send + 'static) -> Query<Imported> {
        let client = self.clone();
        Query::of(async move |timeout| {
            let (mut source, mut imported) = (pin!(source), None);
            check_mark(&mut source).await.map_err(failed)?;
            let (mut pages, mut is_whole) = (0, false);
            while let Some(page) = read_page(&mut source).await.map_err(failed)? {
                match client.ask(&Request::Import(page), timeout).await? {
                    Answer::Imported { from, number, is_last, parcels, no_room } => {
                        let sum =
                            imported.get_or_insert(Imported { from, parcels: 0, no_room: 0, damaged: false });
                        sum.parcels += parcels;
                        sum.no_room += no_room;
                        let none_was_skipped = number == pages;
                        is_whole = is_last && none_was_skipped;
                        pages += 1;
                    }
                    Answer::Refused(Refusal::UnreadableStick) => {}
                    other => return Err(Error::from_answer(other)),
                }
            }
            let imported = imported.ok_or(Error::Refused(Refusal::UnreadableStick))?;
            Ok(Imported { damaged: !is_whole, ..imported })
        })
    }
}

async fn check_mark(source: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    match read(source, MARKS[0].len()).await?.unwrap_or_default() {
        mark if MARKS.iter().any(|known| mark == known[..]) => Ok(()),
        mark if mark.starts_with(ANY_MARK) => Err(io::Error::other("it has a newer format; upgrade waypost")),
        _ => Err(io::Error::other("it is not a file from `waypost export`")),
    }
}

/// Reads the next page. Returns `None` at the end of the file, or if the next length is invalid.
async fn read_page(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Bytes>> {
    let length =
        read(source, 4).await?.and_then(|bytes| bytes.first_chunk().copied().map(u32::from_be_bytes));
    match length.map(|length| length as usize).filter(|length| (1..REQUEST_FRAME - 64).contains(length)) {
        Some(length) => read(source, length).await,
        None => Ok(None),
    }
}

/// Reads exactly `length` bytes. Returns `None` if the source ends first.
async fn read(source: &mut (impl AsyncRead + Unpin), length: usize) -> io::Result<Option<Bytes>> {
    let mut bytes = vec![0; length];
    match source.read_exact(&mut bytes).await {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => read.map(|_| Some(bytes.into())),
    }
}
