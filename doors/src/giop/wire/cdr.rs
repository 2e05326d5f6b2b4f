//! Reads and writes CDR, CORBA's encoding: numbers in either byte order, each aligned to its own size.

/// The most service contexts, profiles, components or policies in one list. A longer list is malformed.
const ENTRIES: u32 = 256;

/// Why some bytes are not valid GIOP or CDR.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Big,
    Little,
}

impl Order {
    pub(crate) fn of_flags(flags: u8) -> Self {
        if flags & 1 == 0 { Self::Big } else { Self::Little }
    }

    /// Converts big-endian bytes to this byte order, or back.
    pub(crate) fn arrange<const N: usize>(self, mut bytes: [u8; N]) -> [u8; N] {
        if self == Self::Little {
            bytes.reverse();
        }
        bytes
    }
}

/// A service context, profile, component or policy: a tag, and bytes whose meaning depends on the tag.
pub(crate) type Tagged<'a> = (u32, &'a [u8]);

#[derive(Clone)]
pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    order: Order,
}

impl<'a> Reader<'a> {
    /// Starts reading at `at`. Alignment is relative to the start of `bytes`.
    pub(crate) fn new(bytes: &'a [u8], at: usize, order: Order) -> Self {
        Self { bytes, at, order }
    }

    /// Reads an encapsulation, whose first byte gives its byte order.
    pub(crate) fn encapsulated(bytes: &'a [u8]) -> Result<Self, Malformed> {
        match bytes.first() {
            Some(&flags @ (0 | 1)) => Ok(Self::new(bytes, 1, Order::of_flags(flags))),
            _ => Err(Malformed("an encapsulation has no byte order")),
        }
    }

    pub(crate) fn position(&self) -> usize {
        self.at
    }

    /// Skips padding. Padding may contain any bytes, and may be missing at the very end.
    pub(crate) fn align(&mut self, to: usize) {
        self.at = self.at.next_multiple_of(to).min(self.bytes.len());
    }

    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        let taken = self.bytes.get(self.at..).and_then(|rest| rest.get(..count));
        let taken = taken.ok_or(Malformed("it ends in the middle of a field"))?;
        self.at += count;
        Ok(taken)
    }

    fn number<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.align(N);
        let bytes = self.take(N)?.try_into().expect("take returns exactly N bytes");
        Ok(self.order.arrange(bytes))
    }

    pub(crate) fn u8(&mut self) -> Result<u8, Malformed> {
        self.number().map(u8::from_be_bytes)
    }

    pub(crate) fn u16(&mut self) -> Result<u16, Malformed> {
        self.number().map(u16::from_be_bytes)
    }

    pub(crate) fn i16(&mut self) -> Result<i16, Malformed> {
        self.number().map(i16::from_be_bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, Malformed> {
        self.number().map(u32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, Malformed> {
        self.number().map(u64::from_be_bytes)
    }

    pub(crate) fn octets(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    /// Reads a string, without its NUL. Some ORBs write the empty string with no NUL.
    pub(crate) fn string(&mut self) -> Result<&'a [u8], Malformed> {
        match self.octets()? {
            [text @ .., 0] | text @ [] => Ok(text),
            _ => Err(Malformed("a string does not end in NUL")),
        }
    }

    pub(crate) fn list(&mut self) -> Result<Vec<Tagged<'a>>, Malformed> {
        match self.u32()? {
            count @ ..=ENTRIES => (0..count).map(|_| Ok((self.u32()?, self.octets()?))).collect(),
            _ => Err(Malformed("a list has more than 256 entries")),
        }
    }
}

pub(crate) struct Writer {
    bytes: Vec<u8>,
    order: Order,
}

impl Writer {
    pub(crate) fn new(order: Order) -> Self {
        Self { bytes: Vec::new(), order }
    }

    pub(crate) fn encapsulation(order: Order) -> Self {
        Self::new(order).raw(&[order as u8])
    }

    pub(crate) fn position(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn align(mut self, to: usize) -> Self {
        self.bytes.resize(self.bytes.len().next_multiple_of(to), 0);
        self
    }

    pub(crate) fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    pub(crate) fn u16(self, number: u16) -> Self {
        let bytes = self.order.arrange(number.to_be_bytes());
        self.align(2).raw(&bytes)
    }

    pub(crate) fn u32(self, number: u32) -> Self {
        let bytes = self.order.arrange(number.to_be_bytes());
        self.align(4).raw(&bytes)
    }

    pub(crate) fn octets(self, bytes: &[u8]) -> Self {
        self.u32(bytes.len() as u32).raw(bytes)
    }

    pub(crate) fn string(self, text: &[u8]) -> Self {
        self.u32(text.len() as u32 + 1).raw(text).raw(&[0])
    }

    pub(crate) fn list(self, entries: &[Tagged<'_>]) -> Self {
        entries.iter().fold(self.u32(entries.len() as u32), |list, (tag, data)| list.u32(*tag).octets(data))
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
