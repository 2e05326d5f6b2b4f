//! Reads the surviving rows of a damaged store without redb, for the salvage. It never writes to the file.
//!
//! Free pages hold old rows that look perfectly valid, so a page is used only if it can be reached from a root.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::data_file::Extent;
use super::file::{HEAD, Head, TABLE};
use super::layout::{BLOCK, DEEPEST, Header, Page, Pointer, Tree, Widths, read_at};
use super::sync_marker::Version;
use waypost_core::{StoreError, Tables};

/// The number of cached nodes at which the cache is emptied of all but the damaged branches.
const CACHED_NODES: usize = 512;

/// The largest page whose node is cached, in bytes.
const LARGEST_CACHED_PAGE: usize = 4 * BLOCK;

/// The most roots to try, among those that are found by scanning the file and not in its header.
const MAX_SCANNED_ROOTS: usize = 16;

enum Node {
    /// The leaf's readable rows, and whether the page is intact.
    Leaf(Vec<(Bytes, Bytes)>, bool),
    /// The branch's usable children, each with its highest key, and whether the page is intact. The last child of an
    /// intact branch has no highest key.
    Branch(Vec<(Option<Bytes>, Pointer)>, bool),
}

pub(super) struct RawReader {
    file: Rc<File>,
    tree: Option<Tree>,
    /// Whether every readable row is known to belong to the last commit.
    pub(super) is_latest: bool,
    /// Whether a branch page that fails its checksum has been followed. Such a page may be stale or misplaced.
    followed_bad_branch: Cell<bool>,
    /// The number of rows that can be read.
    pub(super) rows: u64,
    nodes: RefCell<BTreeMap<Pointer, Rc<Node>>>,
}

impl RawReader {
    /// Chooses the commit to read. That is the last one, unless an earlier commit has more readable rows and has lost
    /// fewer than half as many.
    pub(super) fn open(file: File) -> io::Result<Self> {
        let file = Rc::new(file);
        let commits = match Header::read(&file) {
            Ok(header) => header.commits,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => [None; 2],
            Err(error) => return Err(error),
        };
        let mut named = Vec::from_iter(commits.into_iter().flatten());
        named.sort_by_key(|commit| std::cmp::Reverse(commit.number));
        let mut named = named.into_iter().map(|commit| {
            let Tree { root, widths, .. } = commit.user_tables?;
            table_in(&root.read(&file, widths).ok().filter(|page| page.checksum() == Some(root.checksum))?)
        });
        let mut best = Self::of(&file, named.next().flatten());
        best.is_latest = commits[0].is_some() && !best.followed_bad_branch.get();
        best = named.flatten().fold(best, Self::or_earlier);
        if best.lost().is_none_or(|lost| lost > best.rows) {
            best = scan_for_roots(&file)?.into_iter().fold(best, Self::or_earlier);
        }
        Ok(best)
    }

    fn of(file: &Rc<File>, tree: Option<Tree>) -> Self {
        let mut reader = Self::uncounted(file, tree);
        let mut rows = 0;
        reader.visit(&[0], &mut |_, _| {
            rows += 1;
            true
        });
        reader.rows = rows;
        reader
    }

    fn uncounted(file: &Rc<File>, tree: Option<Tree>) -> Self {
        Self {
            file: file.clone(),
            tree,
            is_latest: false,
            followed_bad_branch: false.into(),
            rows: 0,
            nodes: RefCell::default(),
        }
    }

    fn or_earlier(self, tree: Tree) -> Self {
        if self.lost() == Some(0) || self.tree.is_some_and(|own| own.root == tree.root) {
            return self;
        }
        let earlier = Self::of(&self.file, Some(tree));
        let lacks_less = self.lost().is_none_or(|lost| earlier.lost() < Some(lost / 2));
        if earlier.rows > self.rows && (lacks_less || self.rows == 0) { earlier } else { self }
    }

    /// The number of rows that cannot be read, or `None` if the total is unknown.
    pub(super) fn lost(&self) -> Option<u64> {
        self.tree.map(|tree| tree.rows.saturating_sub(1 + self.rows))
    }

    /// The version of the commit that is being read, unless its [`HEAD`] row is damaged.
    pub(super) fn version(&self) -> Option<Version> {
        self.head_row().map(|row| Head::decode(&row).version.unwrap_or_else(Version::of_new_store))
    }

    /// Reads the [`HEAD`] row, which is the first. It has no checksum of its own, so every page on the path to it must
    /// be intact.
    fn head_row(&self) -> Option<Bytes> {
        let mut pointer = self.tree?.root;
        for _ in 0..DEEPEST {
            let page = pointer.read(&self.file, Widths::default()).ok()?;
            if page.checksum() != Some(pointer.checksum) {
                break;
            } else if page.is_leaf() {
                return page.rows().next()?.filter(|(key, _)| key == HEAD).map(|(_, row)| row);
            }
            pointer = page.children().next()??;
        }
        None
    }

    fn node(&self, pointer: Pointer, depth: usize) -> Rc<Node> {
        if let Some(node) = self.nodes.borrow().get(&pointer) {
            return node.clone();
        }
        let node = Rc::new(match pointer.read(&self.file, Widths::default()) {
            Ok(page) if depth < DEEPEST => {
                self.parse(&page, page.checksum() == Some(pointer.checksum), depth)
            }
            _ => Node::Leaf(Vec::new(), false),
        });
        let mut nodes = self.nodes.borrow_mut();
        if nodes.len() >= CACHED_NODES {
            nodes.retain(|_, node| matches!(**node, Node::Branch(_, false)));
        }
        if pointer.length <= LARGEST_CACHED_PAGE {
            nodes.insert(pointer, node.clone());
        }
        node
    }

    fn parse(&self, page: &Page, is_intact: bool, depth: usize) -> Node {
        if page.is_leaf() {
            let rows = page.rows().filter(|row| row.as_ref().is_none_or(|(key, _)| key != HEAD));
            let (rows, bad): (Vec<_>, Vec<_>) = rows
                .partition(|row| row.as_ref().is_some_and(|(key, value)| is_intact || is_valid(key, value)));
            // A page that fails its checksum but has only valid rows is stale: the write that should have replaced it
            // was lost.
            let is_stale = !is_intact && bad.is_empty();
            return Node::Leaf(rows.into_iter().flatten().filter(|_| !is_stale).collect(), is_intact);
        }
        let children = page.children().enumerate().filter_map(|(index, child)| Some((index, child?)));
        if is_intact {
            let key = |index| page.key(index).filter(|_| index < page.count());
            return Node::Branch(children.map(|(index, child)| (key(index), child)).collect(), true);
        }
        // The keys of a damaged branch cannot be trusted, but a child that matches its checksum can.
        let children = children.filter_map(|(_, child)| {
            child
                .read(&self.file, Widths::default())
                .ok()
                .filter(|it| it.checksum() == Some(child.checksum))?;
            Some((Some(self.highest(child, depth + 1)?), child))
        });
        let children = Vec::from_iter(children);
        self.followed_bad_branch.update(|has| has || !children.is_empty());
        Node::Branch(children, false)
    }

    fn highest(&self, pointer: Pointer, depth: usize) -> Option<Bytes> {
        match &*self.node(pointer, depth) {
            Node::Leaf(rows, _) => rows.last().map(|(key, _)| key.clone()),
            Node::Branch(children, _) => {
                children.iter().rev().find_map(|&(_, child)| self.highest(child, depth + 1))
            }
        }
    }

    /// Calls `see` with each row from the key `from` onwards, until it returns `false`.
    fn visit(&self, from: &[u8], see: &mut dyn FnMut(&Bytes, &Bytes) -> bool) {
        self.tree.map(|tree| self.visit_under(tree.root, 0, (from, None), see));
    }

    /// Visits one subtree. Keys outside `from..=last` are skipped, because the parent pages place those in other
    /// subtrees.
    fn visit_under(
        &self,
        at: Pointer,
        depth: usize,
        (from, last): (&[u8], Option<&Bytes>),
        see: &mut dyn FnMut(&Bytes, &Bytes) -> bool,
    ) -> bool {
        match &*self.node(at, depth) {
            Node::Leaf(rows, _) => rows
                .iter()
                .filter(|(key, _)| key >= from && last.is_none_or(|last| key <= last))
                .all(|(key, value)| see(key, value)),
            Node::Branch(children, _) => {
                let mut from = from.to_vec();
                children_from(children, &from).iter().all(|(highest, child)| {
                    let last = last.into_iter().chain(highest).min();
                    let goes_on = self.visit_under(*child, depth + 1, (&from, last), see);
                    if let Some(highest) = highest {
                        from = [highest, &[0][..]].concat().max(std::mem::take(&mut from));
                    }
                    goes_on
                })
            }
        }
    }
}

/// Whether a stored row passes its own checksum, as a value or as a pointer to one.
fn is_valid(key: &[u8], stored: &Bytes) -> bool {
    waypost_core::is_valid(key, stored) || Extent::of_row(key, stored).is_some()
}

/// Skips the children whose keys are all below `key`.
fn children_from<'a>(children: &'a [(Option<Bytes>, Pointer)], key: &[u8]) -> &'a [(Option<Bytes>, Pointer)] {
    &children
        [children.partition_point(|(highest, _)| highest.as_ref().is_some_and(|highest| highest < key))..]
}

impl Tables for RawReader {
    /// Returns an error, and not `None`, if the row is missing from a damaged part of the tree.
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let (mut next, mut is_whole) = (self.tree.map(|tree| tree.root), self.tree.is_some());
        for depth in 0.. {
            let Some(pointer) = next else { break };
            match &*self.node(pointer, depth) {
                Node::Leaf(rows, whole) => match rows.iter().find(|(other, _)| other == key) {
                    Some((_, value)) => return Ok(Some(value.clone())),
                    None => (next, is_whole) = (None, is_whole && *whole),
                },
                Node::Branch(children, whole) => {
                    (next, is_whole) =
                        (children_from(children, key).first().map(|child| child.1), is_whole && *whole);
                }
            }
        }
        if is_whole { Ok(None) } else { Err(StoreError::Damaged("a page cannot be read".into())) }
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let mut rows = Vec::new();
        self.visit(from, &mut |key, value| {
            rows.extend((key < to).then(|| (key.clone(), value.clone())));
            key < to && rows.len() < limit
        });
        Ok(rows)
    }
}

/// Fails if a newer version of waypost wrote the store at `path`. This avoids redb, which cannot open a file read-only
/// after a crash.
pub(super) fn check_format(path: &Path) -> Result<(), StoreError> {
    let Ok(file) = File::open(path).map(Rc::new) else { return Ok(()) };
    let last = Header::read(&file).ok().and_then(|header| header.commits[0]?.user_tables);
    let table = last.and_then(|Tree { root, widths, .. }| table_in(&root.read(&file, widths).ok()?));
    waypost_core::check_format(Box::new(RawReader::uncounted(&file, table)))
}

/// Returns the tree of the core's table, if `page` is a catalogue that lists only that table.
fn table_in(page: &Page) -> Option<Tree> {
    if !page.is_leaf() || page.count() != 1 {
        return None;
    }
    let (name, table) = page.rows().next()??;
    Tree::of_table(&table).filter(|_| name == TABLE)
}

/// Scans the file for the roots of earlier commits that have not been overwritten. Returns the newest first.
fn scan_for_roots(file: &Rc<File>) -> io::Result<Vec<Tree>> {
    let mut found = BTreeMap::new();
    for at in (0..file.metadata()?.len()).step_by(BLOCK) {
        let mut start = [0; 256];
        let page = read_at(file, at, &mut start).map(|()| Bytes::copy_from_slice(&start));
        let tree = page.ok().and_then(|bytes| table_in(&Page { bytes, widths: Widths::default() }));
        let is_rooted = |Tree { root, widths, .. }: &Tree| {
            root.read(file, *widths).is_ok_and(|page| page.checksum() == Some(root.checksum))
        };
        if let Some(tree) = tree.filter(is_rooted) {
            found.insert(
                (waypost_core::stored_clock(Box::new(RawReader::uncounted(file, Some(tree)))), tree.root),
                tree,
            );
        }
    }
    Ok(found.into_values().rev().take(MAX_SCANNED_ROOTS).collect())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::super::{Volume, file};
    use super::*;

    #[test]
    fn misplaced_branch_yields_no_duplicate_or_stale_rows_as_latest() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        let mut store = file::File::create(&path, &Arc::new(Volume::of(dir.path()))).unwrap();
        // Long keys make a deep tree of few rows.
        let keys = Vec::from_iter((1..=200).map(|number| [number; 400]));
        for value in [b"old", b"new"] {
            store.commit(keys.iter().map(|key| (&key[..], Some(&value[..])))).unwrap();
        }
        drop(store);
        let whole = fs::read(&path).unwrap();
        let branches =
            Vec::from_iter((0..whole.len()).step_by(BLOCK).filter(|&at| whole[at..at + 2] == [2, 0]));
        let mut doubted = 0;
        for (&from, &to) in branches.iter().flat_map(|from| branches.iter().map(move |to| (from, to))) {
            let mut bytes = whole.clone();
            bytes.copy_within(from..from + BLOCK, to);
            fs::write(&path, bytes).unwrap();
            let reader = RawReader::open(File::open(&path).unwrap()).unwrap();
            let rows = reader.scan(&[0], &[255], usize::MAX).unwrap();
            assert!(rows.is_sorted_by(|one, next| one.0 < next.0), "{from} over {to}");
            if reader.is_latest {
                assert!(rows.iter().all(|(_, value)| value == "new"), "{from} over {to}");
                assert_eq!(reader.lost(), Some(200 - rows.len() as u64), "{from} over {to}");
            }
            doubted += usize::from(!reader.is_latest);
        }
        assert!(doubted > 0, "none of {} branches was in use", branches.len());
    }
}
