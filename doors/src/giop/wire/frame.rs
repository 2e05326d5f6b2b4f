//! Splits a byte stream into GIOP messages, and reassembles their fragments within a limit on memory.

use super::{Malformed, Order, Reader, Writer};

/// The length of the header with which every message and fragment starts.
const HEADER: usize = 12;

/// The flag that says that a fragment follows.
const MORE: u8 = 2;

/// The most fragmented messages that may be incomplete on one connection. Exceeding it counts as malformed.
const UNFINISHED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    V1_0,
    V1_1,
    V1_2,
}

impl Version {
    pub(crate) fn of(major: u8, minor: u8) -> Option<Self> {
        [Self::V1_0, Self::V1_1, Self::V1_2].get(usize::from(minor)).copied().filter(|_| major == 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    Reply,
    Cancel,
    Locate,
    LocateReply,
    Close,
    Error,
    Fragment,
}

/// The version and byte order of a message. An answer uses the dialect of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dialect {
    pub(crate) version: Version,
    pub(crate) order: Order,
}

impl Dialect {
    /// The dialect to use with a peer that has not yet sent a valid header.
    pub(crate) const OLDEST: Self = Self { version: Version::V1_0, order: Order::Big };

    /// Starts a message, which [`Frame::of`] completes.
    pub(crate) fn begin(self, kind: Kind) -> Writer {
        Writer::new(self.order)
            .raw(b"GIOP")
            .raw(&[1, self.version as u8, self.order as u8, kind as u8])
            .u32(0)
    }
}

#[derive(Clone, Copy)]
struct Header {
    dialect: Dialect,
    kind: Kind,
    has_more: bool,
    size: usize,
}

impl Header {
    fn read(bytes: &[u8]) -> Result<Self, Malformed> {
        use Kind::{Cancel, Close, Error, Fragment, Locate, LocateReply, Reply, Request};
        let [b'G', b'I', b'O', b'P', major, minor, flags, kind, ..] = *bytes else {
            return Err(Malformed("it does not start with \"GIOP\""));
        };
        let version = Version::of(major, minor).ok_or(Malformed("its version is not 1.0, 1.1 or 1.2"))?;
        let kinds = [Request, Reply, Cancel, Locate, LocateReply, Close, Error, Fragment];
        let kind = *kinds.get(usize::from(kind)).ok_or(Malformed("its type is unknown"))?;
        let (order, has_more) = (Order::of_flags(flags), flags & MORE != 0);
        let may_be_split = match kind {
            Request | Reply | Fragment => version >= Version::V1_1,
            Locate | LocateReply => version == Version::V1_2,
            Cancel | Close | Error => false,
        };
        if (has_more || kind == Fragment) && !may_be_split {
            return Err(Malformed("its GIOP version does not allow such fragments"));
        }
        let size = Reader::new(bytes, 8, order).u32()? as usize;
        Ok(Self { dialect: Dialect { version, order }, kind, has_more, size })
    }

    /// Whether the header is followed by a request id that matches this piece to one of several interleaved messages.
    fn has_id(self) -> bool {
        let is_piece = self.has_more || self.kind == Kind::Fragment;
        self.kind == Kind::Cancel || (is_piece && self.dialect.version == Version::V1_2)
    }
}

/// A whole message, ready to be written.
///
/// GIOP 1.2 fragments are joined. GIOP 1.1 fragments are each aligned to their own start, so they are kept as they
/// arrived, one after another, and the message's head must fit in the first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub(crate) dialect: Dialect,
    pub(crate) kind: Kind,
    bytes: Vec<u8>,
    /// The length of the first piece.
    first: usize,
}

impl Frame {
    /// Completes a message that [`Dialect::begin`] started.
    pub(crate) fn of(message: Writer) -> Self {
        let bytes = message.into_bytes();
        let Header { dialect, kind, .. } = Header::read(&bytes).expect("it was begun with a header");
        Self { dialect, kind, first: bytes.len(), bytes }.with_header_updated(false)
    }

    /// Parses bytes that must be exactly one message.
    pub(crate) fn read(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let mut assembler = Assembler::new(usize::MAX);
        match assembler.feed(&mut bytes)? {
            Some(Assembled::Whole(frame)) if bytes.is_empty() && assembler.is_idle() => Ok(frame),
            _ => Err(Malformed("it is not one whole message")),
        }
    }

    /// A copy of this message in which `head` replaces everything before the offset `body`.
    pub(super) fn with_head(&self, head: Writer, body: usize) -> Self {
        let first = head.position() + self.first - body;
        let bytes = head.raw(&self.bytes[body..]).into_bytes();
        Self { bytes, first, ..*self }.with_header_updated(self.first < self.bytes.len())
    }

    fn with_header_updated(mut self, has_more: bool) -> Self {
        self.bytes[6] = self.dialect.order as u8 | if has_more { MORE } else { 0 };
        self.set_u32(8, (self.first - HEADER) as u32);
        self
    }

    pub(super) fn set_u32(&mut self, at: usize, number: u32) {
        self.bytes[at..at + 4].copy_from_slice(&self.dialect.order.arrange(number.to_be_bytes()));
    }

    /// A reader over the first piece, positioned after the header.
    pub(crate) fn reader(&self) -> Reader<'_> {
        Reader::new(&self.bytes[..self.first], HEADER, self.dialect.order)
    }

    pub(super) fn ends_at(&self, position: usize) -> bool {
        self.bytes.len() == position
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

#[derive(Debug)]
pub(crate) enum Assembled {
    Whole(Frame),
    /// The start of a message that is over the limit. The rest is discarded as it arrives.
    TooLarge(Frame),
}

/// A message of which only a part has arrived.
struct Unfinished {
    dialect: Dialect,
    id: Option<u32>,
    /// The bytes so far, or `None` once the message has been refused as too large.
    frame: Option<Frame>,
}

/// The piece that is being read: an unfragmented message, or one fragment.
struct Piece {
    message: Unfinished,
    left: usize,
    has_more: bool,
    /// Whether the bytes extend the first piece, instead of following it as a separate fragment.
    is_joined: bool,
}

/// Turns bytes into messages. Memory use grows with the bytes received, never with the size that a header announces.
pub(crate) struct Assembler {
    /// The most bytes that may be buffered, over all incomplete messages.
    limit: usize,
    header: Vec<u8>,
    piece: Option<Piece>,
    /// The messages that wait for their next fragment.
    waiting: Vec<Unfinished>,
    dialect: Dialect,
}

impl Assembler {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, header: Vec::new(), piece: None, waiting: Vec::new(), dialect: Dialect::OLDEST }
    }

    /// The dialect of the last valid header.
    pub(crate) fn dialect(&self) -> Dialect {
        self.dialect
    }

    /// Whether no message is partly read.
    pub(crate) fn is_idle(&self) -> bool {
        self.header.is_empty() && self.piece.is_none() && self.waiting.is_empty()
    }

    /// The number of bytes that are buffered.
    pub(crate) fn buffered(&self) -> usize {
        let messages = self.waiting.iter().chain(self.piece.as_ref().map(|piece| &piece.message));
        messages.filter_map(|message| message.frame.as_ref()).map(|frame| frame.bytes.len()).sum()
    }

    /// Consumes `input` until it ends or a message is complete. After an error, the rest of the stream cannot be
    /// parsed.
    pub(crate) fn feed(&mut self, input: &mut &[u8]) -> Result<Option<Assembled>, Malformed> {
        loop {
            let mut piece = match self.piece.take() {
                Some(piece) => piece,
                None => match self.read_header(input)? {
                    Some(header) => self.begin(header)?,
                    None => return Ok(None),
                },
            };
            let data = input.split_off(..piece.left.min(input.len())).expect("the range is within the input");
            piece.left -= data.len();
            if let Some(frame) = &mut piece.message.frame {
                frame.bytes.extend_from_slice(data);
                if piece.is_joined {
                    frame.first = frame.bytes.len();
                }
            }
            let available = self.limit.saturating_sub(self.buffered());
            let is_over = |frame: &mut Frame| frame.bytes.len().saturating_add(piece.left) > available;
            let refused = piece.message.frame.take_if(is_over).map(Assembled::TooLarge);
            if piece.left > 0 {
                self.piece = Some(piece);
                return Ok(refused);
            } else if piece.has_more {
                self.waiting.push(piece.message);
            } else if let Some(frame) = piece.message.frame {
                let has_more = frame.first < frame.bytes.len();
                return Ok(Some(Assembled::Whole(frame.with_header_updated(has_more))));
            }
            if refused.is_some() {
                return Ok(refused);
            }
        }
    }

    /// Accumulates a header, and also the request id if that is needed to match the piece to its message.
    fn read_header(&mut self, input: &mut &[u8]) -> Result<Option<Header>, Malformed> {
        let mut fill = |header: &mut Vec<u8>, length: usize| {
            let wanted = length.saturating_sub(header.len()).min(input.len());
            header.extend_from_slice(input.split_off(..wanted).expect("the range is within the input"));
            header.len() >= length
        };
        if !fill(&mut self.header, HEADER) {
            // A peer that speaks another protocol may wait for an answer after fewer bytes, so it is rejected early.
            let is_giop = self.header.iter().zip(b"GIOP").all(|(given, due)| given == due);
            return if is_giop { Ok(None) } else { Header::read(&self.header).map(Some) };
        }
        let header = Header::read(&self.header)?;
        self.dialect = header.dialect;
        if header.has_id() && header.size < 4 {
            return Err(Malformed("it has no request id"));
        }
        Ok((!header.has_id() || fill(&mut self.header, HEADER + 4)).then_some(header))
    }

    fn begin(&mut self, header: Header) -> Result<Piece, Malformed> {
        let Header { dialect, kind, has_more, size } = header;
        let bytes = std::mem::take(&mut self.header);
        let id = Reader::new(&bytes, HEADER, dialect.order).u32().ok();
        let left = size - (bytes.len() - HEADER);
        let is_joined = kind != Kind::Fragment || dialect.version == Version::V1_2;
        if has_more && dialect.version == Version::V1_2 && size % 8 != 4 {
            return Err(Malformed("the length of a fragment other than the last is not a multiple of 8"));
        }
        let earlier = self.waiting.iter().position(|message| message.id == id);
        let message = if kind == Kind::Fragment {
            let mut message =
                self.waiting.swap_remove(earlier.ok_or(Malformed("a fragment continues no message"))?);
            if message.dialect != dialect {
                return Err(Malformed("a fragment changes the version or byte order"));
            }
            if let Some(frame) = message.frame.as_mut().filter(|_| !is_joined) {
                frame.bytes.extend_from_slice(&bytes);
            }
            message
        } else {
            if kind == Kind::Cancel {
                self.waiting.retain(|message| !message.is_cancelled_by(id));
            } else if has_more && (earlier.is_some() || self.waiting.len() == UNFINISHED) {
                return Err(Malformed(
                    "too many fragmented messages are incomplete, or one of them has the same request id",
                ));
            }
            Unfinished { dialect, id, frame: Some(Frame { dialect, kind, first: bytes.len(), bytes }) }
        };
        Ok(Piece { message, left, has_more, is_joined })
    }
}

impl Unfinished {
    /// Whether a CancelRequest for `id` applies. In GIOP 1.1 a message's id follows its contexts. If that id cannot be
    /// read, the cancel is taken to apply, since 1.1 allows only one unfinished message.
    fn is_cancelled_by(&self, id: Option<u32>) -> bool {
        let behind_contexts = |frame: &Frame| {
            let mut reader = frame.reader();
            reader.list().and_then(|_| reader.u32()).ok()
        };
        self.id.or_else(|| behind_contexts(self.frame.as_ref()?)).is_none_or(|own| Some(own) == id)
    }
}
