//! GIOP requests: parsing their heads, and rewriting the heads while keeping the alignment of the arguments.

use std::fmt;
use std::str::FromStr;

use super::{Dialect, Frame, Kind, Malformed, Order, Reader, Tagged, Version, Writer};

const CODE_SETS: u32 = 1;
const BIDIRECTIONAL: u32 = 5;
const POLICIES: u32 = 7;

/// A private service context, which servers ignore. It is 12 bytes long, so adding it shifts what follows by 4 modulo
/// 8.
const PADDING: Tagged<'static> = (u32::from_be_bytes(*b"WAY\0"), &[0; 4]);

/// The longest object key or operation name, in bytes. A longer one is malformed.
const NAME: usize = 4096;

/// What the sender of a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaits {
    Nothing,
    /// An empty reply as soon as the oneway has been accepted (`SYNC_WITH_SERVER`).
    Receipt,
    Reply,
}

/// The encodings of characters and of wide characters. A client states them once for each connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CodeSets(u32, u32);

impl fmt::Display for CodeSets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x},{:08x}", self.0, self.1)
    }
}

impl FromStr for CodeSets {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let number = |text| u32::from_str_radix(text, 16).ok();
        let sets = text.split_once(',').and_then(|(narrow, wide)| Some(Self(number(narrow)?, number(wide)?)));
        sets.ok_or(Malformed("its code sets are not two hexadecimal numbers"))
    }
}

/// An IIOP profile: the address and key of an object.
#[derive(Clone, Debug)]
pub(crate) struct Profile<'a> {
    pub(crate) version: Version,
    pub(crate) host: &'a [u8],
    pub(crate) port: u16,
    pub(crate) key: &'a [u8],
    pub(crate) components: Vec<Tagged<'a>>,
}

impl<'a> Profile<'a> {
    pub(crate) const TAG: u32 = 0;

    /// Parses a tagged profile. Returns `None` if it is for another protocol.
    pub(crate) fn read((tag, data): Tagged<'a>) -> Result<Option<Self>, Malformed> {
        if tag != Self::TAG {
            return Ok(None);
        }
        let mut reader = Reader::encapsulated(data)?;
        // A server of a later minor version speaks the earlier ones too.
        let Some(version) = Version::of(reader.u8()?, reader.u8()?.min(2)) else { return Ok(None) };
        let (host, port, key) = (reader.string()?, reader.u16()?, reader.octets()?);
        let components = if version == Version::V1_0 { Vec::new() } else { reader.list()? };
        Ok(Some(Self { version, host, port, key, components }))
    }

    pub(crate) fn write(&self) -> Vec<u8> {
        let profile = Writer::encapsulation(Order::Big).raw(&[1, self.version as u8]);
        let profile = profile.string(self.host).u16(self.port).octets(self.key);
        if self.version == Version::V1_0 { profile } else { profile.list(&self.components) }.into_bytes()
    }
}

/// Reads the object key from a GIOP 1.2 target address. Returns `None` if the address is a profile of another protocol.
fn read_target<'a>(reader: &mut Reader<'a>) -> Result<Option<&'a [u8]>, Malformed> {
    let profile = match reader.u16()? {
        0 => return reader.octets().map(Some),
        1 => (reader.u32()?, reader.octets()?),
        2 => {
            let (chosen, _type_id) = (reader.u32()?, reader.string()?);
            *reader.list()?.get(chosen as usize).ok_or(Malformed("it chooses a profile that is not there"))?
        }
        _ => return Err(Malformed("its kind of address is unknown")),
    };
    Ok(Profile::read(profile)?.map(|profile| profile.key))
}

/// The head of a request. To rewrite a request, change these fields and call [`write`](Self::write).
#[derive(Clone)]
pub(crate) struct Request<'a> {
    pub(crate) id: u32,
    pub(crate) awaits: Awaits,
    /// The object key, which is empty unless `has_key` is set.
    pub(crate) key: &'a [u8],
    pub(crate) has_key: bool,
    pub(crate) operation: &'a [u8],
    contexts: Vec<Tagged<'a>>,
    principal: &'a [u8],
    arguments: Reader<'a>,
    frame: &'a Frame,
}

impl<'a> Request<'a> {
    pub(crate) fn read(frame: &'a Frame) -> Result<Self, Malformed> {
        if frame.kind != Kind::Request {
            return Err(Malformed("it is not a request"));
        }
        let mut reader = frame.reader();
        let (id, flags, key, operation, mut contexts, principal);
        if frame.dialect.version == Version::V1_2 {
            (id, flags, _) = (reader.u32()?, reader.u8()? & 3, reader.take(3)?);
            (key, operation) = (read_target(&mut reader)?, reader.string()?);
            (contexts, principal) = (reader.list()?, &[][..]);
            reader.align(8);
        } else {
            (contexts, id, flags) = (reader.list()?, reader.u32()?, if reader.u8()? == 0 { 0 } else { 3 });
            (key, operation, principal) = (Some(reader.octets()?), reader.string()?, reader.octets()?);
        }
        let (has_key, key) = (key.is_some(), key.unwrap_or_default());
        if key.len().max(operation.len()) > NAME {
            return Err(Malformed("its object key or operation is over 4096 bytes"));
        }
        let awaits = match flags {
            0 => Awaits::Nothing,
            1 => Awaits::Receipt,
            _ => Awaits::Reply,
        };
        // Bidirectional GIOP concerns only the client's own connection, and the door makes no callbacks.
        contexts.retain(|(tag, _)| ![BIDIRECTIONAL, PADDING.0].contains(tag));
        Ok(Self { id, awaits, key, has_key, operation, contexts, principal, arguments: reader, frame })
    }

    /// A harmless call that sets the code sets of a new connection, so that they need not be inserted into a real call.
    pub(crate) fn opener(dialect: Dialect, id: u32, key: &[u8], CodeSets(narrow, wide): CodeSets) -> Frame {
        let sets = Writer::encapsulation(dialect.order).u32(narrow).u32(wide).into_bytes();
        let frame = &Frame::of(dialect.begin(Kind::Request));
        let opener = Request {
            id,
            awaits: Awaits::Reply,
            key,
            has_key: true,
            operation: b"_non_existent",
            contexts: Vec::new(),
            principal: &[],
            arguments: frame.reader(),
            frame,
        };
        Frame::of(opener.head(&[(CODE_SETS, &sets)]))
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.frame.dialect
    }

    pub(crate) fn arguments(&self) -> Reader<'a> {
        self.arguments.clone()
    }

    fn context(&self, wanted: u32) -> Result<Option<Reader<'a>>, Malformed> {
        let found = self.contexts.iter().find(|(tag, _)| *tag == wanted);
        found.map(|(_, data)| Reader::encapsulated(data)).transpose()
    }

    pub(crate) fn code_sets(&self) -> Result<Option<CodeSets>, Malformed> {
        self.context(CODE_SETS)?.map(|mut sets| Ok(CodeSets(sets.u32()?, sets.u32()?))).transpose()
    }

    /// The CORBA Messaging policies in the request.
    pub(crate) fn policies(&self) -> Result<Vec<Tagged<'a>>, Malformed> {
        self.context(POLICIES)?.map_or(Ok(Vec::new()), |mut policies| policies.list())
    }

    /// Encodes the whole request, keeping the offset of its arguments modulo 8.
    pub(crate) fn write(&self) -> Frame {
        let (arguments, mut head) = (self.arguments.position(), self.head(&self.contexts));
        if self.dialect().version == Version::V1_2 {
            head = if self.frame.ends_at(arguments) { head } else { head.align(8) };
        } else if head.position() % 8 != arguments % 8 {
            head = self.head(&[&self.contexts[..], &[PADDING]].concat());
        }
        self.frame.with_head(head, arguments)
    }

    fn head(&self, contexts: &[Tagged<'_>]) -> Writer {
        let head = self.dialect().begin(Kind::Request);
        if self.dialect().version == Version::V1_2 {
            let flags = match self.awaits {
                Awaits::Nothing => 0,
                Awaits::Receipt => 1,
                Awaits::Reply => 3,
            };
            head.u32(self.id)
                .raw(&[flags, 0, 0, 0])
                .u16(0)
                .octets(self.key)
                .string(self.operation)
                .list(contexts)
        } else {
            let head = head.list(contexts).u32(self.id).raw(&[u8::from(self.awaits != Awaits::Nothing)]);
            head.octets(self.key).string(self.operation).octets(self.principal)
        }
    }
}

/// A LocateRequest, which asks whether an object is at this address.
pub(crate) struct Locate<'a> {
    pub(crate) dialect: Dialect,
    pub(crate) id: u32,
    pub(crate) key: Option<&'a [u8]>,
}

impl<'a> Locate<'a> {
    pub(crate) fn read(frame: &'a Frame) -> Result<Self, Malformed> {
        let (dialect, mut reader) = (frame.dialect, frame.reader());
        let id = reader.u32()?;
        let key =
            if dialect.version == Version::V1_2 { read_target(&mut reader)? } else { Some(reader.octets()?) };
        Ok(Self { dialect, id, key })
    }

    pub(crate) fn write(&self) -> Frame {
        let head = self.dialect.begin(Kind::Locate).u32(self.id);
        let head = if self.dialect.version == Version::V1_2 { head.u16(0) } else { head };
        Frame::of(head.octets(self.key.unwrap_or_default()))
    }

    /// The LocateReply, which says that the object is here if the request has an object key.
    pub(crate) fn answer(&self) -> Frame {
        Frame::of(self.dialect.begin(Kind::LocateReply).u32(self.id).u32(self.key.is_some().into()))
    }
}
