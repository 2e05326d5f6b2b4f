//! A parser for as much of redb's file format (version 3) as is needed to check pages and to read past damaged ones.
//!
//! Each page's checksum is in its parent, and the roots' checksums are in the header. redb verifies them only when it
//! repairs a file, so a damaged page can otherwise make it panic or miss a row. This module treats every byte as
//! untrusted. The checked file and the raw reader are built on it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

/// The size of the smallest page, in bytes. Every page is a power of two of these blocks. The header is in block 0.
pub(super) const BLOCK: usize = 4096;

/// How many bytes of block 0 the header uses.
pub(super) const HEADER_BYTES: usize = 320;

/// The largest page that is accepted, in bytes. This is well above the page of the largest row.
const LARGEST_PAGE: usize = 64 << 20;

/// The deepest tree that is accepted. Real trees are far shallower.
pub(super) const DEEPEST: usize = 32;

const MAGIC: &[u8] = b"redb\x1a\n\xa9\r\n";
const VERSION: u8 = 3;
const REGION_BLOCKS: u64 = 1 << 20;
const LEAF: u8 = 1;
const BRANCH: u8 = 2;

pub(super) fn damage(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}

pub(super) fn bad_page(at: u64) -> io::Error {
    damage(format!("the page at byte {at} fails its checksum"))
}

/// Fills `out` from offset `at`. A truncated file and an unreadable sector are both reported as damage.
pub(super) fn read_at(file: &File, at: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, at).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => damage(format!("the file ends before byte {}", at + out.len() as u64)),
        _ if rustix::io::Errno::from_io_error(&error) == Some(rustix::io::Errno::IO) => {
            damage(format!("the disk cannot read the page at byte {at}"))
        }
        _ => error,
    })
}

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], at: usize) -> Option<usize> {
    array(bytes, at).map(|number| u32::from_le_bytes(number) as usize)
}

/// Where a page is, and its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pointer {
    pub(super) at: u64,
    pub(super) length: usize,
    pub(super) checksum: u128,
}

impl Pointer {
    fn parse(bytes: &[u8], number_at: usize, checksum_at: usize) -> Option<Self> {
        let number = u64::from_le_bytes(array(bytes, number_at)?);
        let (order, region) = (number >> 59, (number >> 20) % REGION_BLOCKS);
        let block = 1 + region * REGION_BLOCKS + ((number << order) % REGION_BLOCKS);
        Some(Self {
            at: block * BLOCK as u64,
            length: usize::try_from((BLOCK as u64) << order).ok().filter(|&length| length <= LARGEST_PAGE)?,
            checksum: u128::from_le_bytes(array(bytes, checksum_at)?),
        })
    }

    /// The byte range of the page in the file.
    pub(super) fn bytes(self) -> Range<u64> {
        self.at..self.at + self.length as u64
    }

    pub(super) fn read(self, file: &File, widths: Widths) -> io::Result<Page> {
        let mut bytes = vec![0; self.length];
        read_at(file, self.at, &mut bytes)?;
        Ok(Page { bytes: bytes.into(), widths })
    }
}

/// The fixed lengths of a tree's keys and of its values. Each is `None` if the lengths vary, as they do in the core's
/// rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Widths {
    key: Option<usize>,
    value: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Tree {
    pub(super) root: Pointer,
    pub(super) rows: u64,
    pub(super) widths: Widths,
}

impl Tree {
    fn parse(bytes: &[u8], present_at: usize, at: usize, widths: Widths) -> Option<Self> {
        let (root, rows) = (Pointer::parse(bytes, at, at + 8)?, u64::from_le_bytes(array(bytes, at + 24)?));
        (bytes[present_at] != 0).then_some(Self { root, rows, widths })
    }

    /// Parses a table's tree from its row in a catalogue. Returns `None` for an empty table.
    pub(super) fn of_table(row: &[u8]) -> Option<Self> {
        let width = |at: usize| u32_at(row, at + 1).filter(|_| row[at] != 0);
        Self::parse(row, 9, 10, Widths { key: width(42), value: width(47) })
    }
}

/// The roots that one commit wrote: the catalogue of the user's tables, and that of redb's system tables.
#[derive(Clone, Copy)]
pub(super) struct Commit {
    pub(super) number: u64,
    pub(super) user_tables: Option<Tree>,
    pub(super) system_tables: Option<Tree>,
}

pub(super) struct Header {
    /// The last commit and the one before it. A commit that fails its checksum is `None`.
    pub(super) commits: [Option<Commit>; 2],
    /// Whether the last commit is known to be completely on disk. If not, redb verifies all of it when it opens the
    /// file.
    pub(super) is_complete: bool,
    /// Whether the header's constant fields have the right values.
    pub(super) is_intact: bool,
}

impl Header {
    pub(super) fn read(file: &File) -> io::Result<Self> {
        let mut bytes = [0; HEADER_BYTES];
        read_at(file, 0, &mut bytes)?;
        Self::parse(&bytes)
    }

    pub(super) fn parse(bytes: &[u8; HEADER_BYTES]) -> io::Result<Self> {
        let mut slots = [&bytes[64..192], &bytes[192..]].map(|slot| {
            Some(slot).filter(|slot| array(slot, 112) == Some(xxh3_128(&slot[..112]).to_le_bytes()))
        });
        if slots.iter().flatten().any(|slot| slot[0] != VERSION) {
            return Err(io::Error::new(ErrorKind::Unsupported, "a newer agent wrote it; upgrade waypost"));
        }
        slots.rotate_left(usize::from(bytes[9] & 1));
        let commit = |slot: &[u8]| {
            let tree = |present_at, at| Tree::parse(slot, present_at, at, Widths::default());
            Some(Commit {
                number: u64::from_le_bytes(array(slot, 104)?),
                user_tables: tree(1, 8),
                system_tables: tree(2, 40),
            })
        };
        let geometry = [12, 16, 20].map(|at| u32_at(bytes, at));
        Ok(Self {
            commits: slots.map(|slot| slot.and_then(commit)),
            is_complete: bytes[9] & 4 != 0,
            is_intact: bytes.starts_with(MAGIC) && geometry == [BLOCK, 0, REGION_BLOCKS as usize].map(Some),
        })
    }
}

/// A page whose contents are untrusted. Its keys, and a leaf's values, are packed together after a list of their end
/// offsets.
pub(super) struct Page<B = Bytes> {
    pub(super) bytes: B,
    pub(super) widths: Widths,
}

impl<B: AsRef<[u8]>> Page<B> {
    pub(super) fn is_leaf(&self) -> bool {
        self.bytes.as_ref().first() == Some(&LEAF)
    }

    /// The number of keys in the page.
    pub(super) fn count(&self) -> usize {
        array(self.bytes.as_ref(), 2).map_or(0, u16::from_le_bytes).into()
    }

    /// The offsets of the list of key ends, of the list of value ends, and of the first key.
    fn sections(&self) -> [usize; 3] {
        let list = |width: Option<usize>| if width.is_some() { 0 } else { 4 * self.count() };
        let key_ends = if self.is_leaf() { 4 } else { 8 + 24 * (self.count() + 1) };
        let value_ends = key_ends + list(self.widths.key);
        [key_ends, value_ends, value_ends + if self.is_leaf() { list(self.widths.value) } else { 0 }]
    }

    fn item(&self, index: usize, width: Option<usize>, ends: usize, start: usize) -> Option<Range<usize>> {
        let end_of = |count: usize| match width {
            _ if count == 0 => Some(start),
            Some(width) => start.checked_add(width.checked_mul(count)?),
            None => u32_at(self.bytes.as_ref(), ends + 4 * (count - 1)),
        };
        Some(end_of(index)?..end_of(index + 1)?)
            .filter(|range| self.bytes.as_ref().get(range.clone()).is_some())
    }

    fn key_range(&self, index: usize) -> Option<Range<usize>> {
        let [ends, _, start] = self.sections();
        self.item(index, self.widths.key, ends, start)
    }

    fn value_range(&self, index: usize) -> Option<Range<usize>> {
        let start = self.key_range(self.count().checked_sub(1)?).map_or(usize::MAX, |last| last.end);
        self.item(index, self.widths.value, self.sections()[1], start)
    }

    pub(super) fn checksum(&self) -> Option<u128> {
        let last = self.count().checked_sub(1)?;
        let used = match self.bytes.as_ref()[0] {
            LEAF => self.value_range(last)?,
            BRANCH => self.key_range(last)?,
            _ => return None,
        };
        Some(xxh3_128(&self.bytes.as_ref()[..used.end]))
    }

    /// The children of a branch page. No key in child `i` is greater than the branch's key `i`.
    pub(super) fn children(&self) -> impl Iterator<Item = Option<Pointer>> {
        let count = self.count() + 1;
        (0..count)
            .map(move |index| Pointer::parse(self.bytes.as_ref(), 8 + 16 * count + 8 * index, 8 + 16 * index))
    }
}

impl Page {
    pub(super) fn key(&self, index: usize) -> Option<Bytes> {
        self.key_range(index).map(|range| self.bytes.slice(range))
    }

    /// The rows of a leaf page. A malformed row is `None`.
    pub(super) fn rows(&self) -> impl Iterator<Item = Option<(Bytes, Bytes)>> {
        (0..self.count()).map(|index| Some((self.key(index)?, self.bytes.slice(self.value_range(index)?))))
    }
}

/// Visits every page of the last commit. The leaves of the user's tables are visited without being read, and all other
/// pages are read and verified. The walk therefore costs about a hundredth of reading the store.
pub(super) fn walk(file: &File, visit: &mut dyn FnMut(Pointer, Option<&[u8]>)) -> io::Result<()> {
    let last = Header::read(file)?.commits[0].ok_or_else(|| damage("its header fails its checksum"))?;
    let mut walk = Walk { file, length: file.metadata()?.len(), visit };
    for (catalogue, is_user_table) in [(last.user_tables, true), (last.system_tables, false)] {
        let mut tables = Vec::new();
        if let Some(Tree { root, widths, .. }) = catalogue {
            walk.descend(root, widths, None, &mut |row| tables.extend(Tree::of_table(&row)))?;
        }
        for Tree { root, widths, .. } in tables {
            let height = is_user_table.then(|| walk.height(root, widths)).transpose()?;
            walk.descend(root, widths, height, &mut drop)?;
        }
    }
    Ok(())
}

struct Walk<'a> {
    file: &'a File,
    length: u64,
    visit: &'a mut dyn FnMut(Pointer, Option<&[u8]>),
}

impl Walk<'_> {
    fn read(&self, pointer: Pointer, widths: Widths) -> io::Result<Page> {
        let page = pointer.read(self.file, widths)?;
        if page.checksum() == Some(pointer.checksum) { Ok(page) } else { Err(bad_page(pointer.at)) }
    }

    /// The number of levels of branches under and including `pointer`. All leaves of a B-tree are at the same depth.
    fn height(&self, pointer: Pointer, widths: Widths) -> io::Result<usize> {
        let page = self.read(pointer, widths)?;
        if page.is_leaf() {
            return Ok(0);
        }
        Ok(1 + self.height(page.children().next().flatten().ok_or_else(|| bad_page(pointer.at))?, widths)?)
    }

    /// Visits the subtree at `pointer`. If its `height` is given, the leaves are not read. Checksums rule out a cycle.
    fn descend(
        &mut self,
        pointer: Pointer,
        widths: Widths,
        height: Option<usize>,
        on_value: &mut dyn FnMut(Bytes),
    ) -> io::Result<()> {
        if pointer.bytes().end > self.length {
            return Err(damage(format!("the file ends before the page at byte {}", pointer.at)));
        }
        if height == Some(0) {
            (self.visit)(pointer, None);
            return Ok(());
        }
        let page = self.read(pointer, widths)?;
        (self.visit)(pointer, Some(&page.bytes));
        if page.is_leaf() {
            page.rows().flatten().for_each(|(_, value)| on_value(value));
            return Ok(());
        }
        page.children().try_for_each(|child| {
            let child = child.ok_or_else(|| bad_page(pointer.at))?;
            self.descend(child, widths, height.map(|height| height - 1), on_value)
        })
    }
}
