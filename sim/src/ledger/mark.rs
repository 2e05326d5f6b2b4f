//! The mark that starts every simulated message body: eight fixed bytes, and then the message's [`Serial`].
//!
//! By searching for marks, the ledger finds messages in deliveries, frames and stored rows without asking an agent or
//! decoding its formats.

use std::fmt;
use std::io::Read;
use std::sync::LazyLock;

use bytes::Bytes;
use memchr::memmem::Finder;

const MARK: &[u8; 8] = b"\x00\xffmarked";

static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MARK));

/// The ledger's number for a message or a copy, in order of creation. Traces print it as `m0`, `m1` and so on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(pub(super) usize);

impl Serial {
    /// The number, counted from zero.
    pub(crate) fn index(self) -> usize {
        self.0
    }
}

impl fmt::Debug for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m{}", self.0)
    }
}

/// The body of a message: its mark, padded to `size` with bytes that depend on the serial.
pub(crate) fn body_for(serial: Serial, size: usize) -> Bytes {
    let mut body = [*MARK, (serial.0 as u64).to_be_bytes()].concat();
    body.resize(size.max(body.len()), serial.0 as u8);
    body.into()
}

/// The body of the reply to a message. A reply has no mark.
pub(super) fn reply_for(serial: Serial, size: usize) -> Bytes {
    let mut body = (serial.0 as u64).to_be_bytes().to_vec();
    body.resize(size.max(body.len()), 0);
    body.into()
}

/// The messages whose marks are in `bytes`.
pub(crate) fn serials_in(bytes: &[u8]) -> impl Iterator<Item = Serial> {
    let number = |start: usize| bytes[start + MARK.len()..].first_chunk().copied().map(u64::from_be_bytes);
    FINDER.find_iter(bytes).filter_map(number).map(|serial| Serial(serial as usize))
}

/// The messages whose marks are in a stored row, which may be a compressed body.
pub(crate) fn serials_in_row(row: &[u8]) -> Vec<Serial> {
    let unpack = |start| {
        let mut plain = Vec::new();
        zstd::Decoder::with_buffer(&row[start..])?.single_frame().read_to_end(&mut plain).map(|_| plain)
    };
    let start = row.windows(4).take(8).position(|it| it == zstd::zstd_safe::MAGICNUMBER.to_le_bytes());
    serials_in(start.and_then(|start| unpack(start).ok()).as_deref().unwrap_or(row)).collect()
}
