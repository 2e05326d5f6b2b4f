//! Reading what is left of a damaged store, without redb.
//!
//! Free pages hold old rows that look as good as any, so a page counts only if a root leads to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::file::{SIZE, TABLE, size_and_version};
use super::layout::{BLOCK, DEEPEST, Header, Page, Pointer, Tree, Widths, read_at};
use super::witness::Version;
use crate::core::{self, StoreError, Tables};

/// The most nodes that are kept in memory, and the largest page among them.
const CACHED: (usize, usize) = (512, 4 * BLOCK);

/// The most roots that are tried, of those that the header does not name.
const STRAY_ROOTS: usize = 16;

enum Node {
    /// Its rows, and whether they are all.
    Leaf(Vec<(Bytes, Bytes)>, bool),
    /// The same of its children, each with its highest key. The last needs none.
    Branch(Vec<(Option<Bytes>, Pointer)>, bool),
}

pub(super) struct Wreck {
    file: Rc<File>,
    tree: Option<Tree>,
    /// Whether all that can be read is known to be the last commit's.
    pub(super) is_latest: bool,
    /// Whether a wrong branch has been followed. It may be an old one, or belong elsewhere.
    has_strayed: Cell<bool>,
    /// The rows that can be read.
    pub(super) rows: u64,
    nodes: RefCell<BTreeMap<Pointer, Rc<Node>>>,
}

impl Wreck {
    /// Takes the last commit, unless an earlier one has more rows to give and lacks less than half as many.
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
            let Tree { root, widths, .. } = commit.ours?;
            table_in(&root.read(&file, widths).ok().filter(|page| page.checksum() == Some(root.checksum))?)
        });
        let mut best = Self::of(&file, named.next().flatten());
        best.is_latest = commits[0].is_some() && !best.has_strayed.get();
        best = named.flatten().fold(best, Self::or_earlier);
        if best.lost().is_none_or(|lost| lost > best.rows) {
            best = stray_roots(&file)?.into_iter().fold(best, Self::or_earlier);
        }
        Ok(best)
    }

    fn of(file: &Rc<File>, tree: Option<Tree>) -> Self {
        let mut wreck = Self::uncounted(file, tree);
        let mut rows = 0;
        wreck.visit(&[0], &mut |_, _| {
            rows += 1;
            true
        });
        wreck.rows = rows;
        wreck
    }

    fn uncounted(file: &Rc<File>, tree: Option<Tree>) -> Self {
        Self {
            file: file.clone(),
            tree,
            is_latest: false,
            has_strayed: false.into(),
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

    /// The rows that cannot be read, if anything says how many there were.
    pub(super) fn lost(&self) -> Option<u64> {
        self.tree.map(|tree| tree.rows.saturating_sub(1 + self.rows))
    }

    /// Whether the commit that is being read is known to lack some of `confirmed`.
    pub(super) fn is_behind(&self, confirmed: Version) -> bool {
        let own = |row: Bytes| size_and_version(&row).1.unwrap_or_else(Version::of_new_store);
        self.size_row().is_some_and(|row| !own(row).includes(confirmed))
    }

    /// That row is the first, and has no checksum of its own, so every page on the way to it must be sound.
    fn size_row(&self) -> Option<Bytes> {
        let mut pointer = self.tree?.root;
        for _ in 0..DEEPEST {
            let page = pointer.read(&self.file, Widths::default()).ok()?;
            if page.checksum() != Some(pointer.checksum) {
                break;
            } else if page.is_leaf() {
                return page.rows().next()?.filter(|(key, _)| key == SIZE).map(|(_, row)| row);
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
        if nodes.len() >= CACHED.0 {
            nodes.retain(|_, node| matches!(**node, Node::Branch(_, false)));
        }
        if pointer.length <= CACHED.1 {
            nodes.insert(pointer, node.clone());
        }
        node
    }

    fn parse(&self, page: &Page, is_sound: bool, depth: usize) -> Node {
        if page.is_leaf() {
            let rows = page.rows().filter(|row| row.as_ref().is_none_or(|(key, _)| key != SIZE));
            let (rows, bad): (Vec<_>, Vec<_>) = rows.partition(|row| {
                row.as_ref().is_some_and(|(key, value)| is_sound || core::is_sound(key, value))
            });
            // A wrong page with nothing but good rows is an old one, over which a write was lost.
            let is_stale = !is_sound && bad.is_empty();
            return Node::Leaf(rows.into_iter().flatten().filter(|_| !is_stale).collect(), is_sound);
        }
        let children = page.children().enumerate().filter_map(|(index, child)| Some((index, child?)));
        if is_sound {
            let key = |index| page.key(index).filter(|_| index < page.count());
            return Node::Branch(children.map(|(index, child)| (key(index), child)).collect(), true);
        }
        // Its keys cannot be trusted, but a child that matches its checksum can.
        let children = children.filter_map(|(_, child)| {
            child
                .read(&self.file, Widths::default())
                .ok()
                .filter(|it| it.checksum() == Some(child.checksum))?;
            Some((Some(self.highest(child, depth + 1)?), child))
        });
        let children = Vec::from_iter(children);
        self.has_strayed.update(|has| has || !children.is_empty());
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

    /// Shows `see` the rows from a key on, for as long as it returns `true`.
    fn visit(&self, from: &[u8], see: &mut dyn FnMut(&Bytes, &Bytes) -> bool) {
        self.tree.map(|tree| self.visit_under(tree.root, 0, (from, None), see));
    }

    /// Only the keys from `from` up to `last` count, for those are what the pages above have sent this way.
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
                reaching(children, &from).iter().all(|(highest, child)| {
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

/// The children from the first that may hold `key` on.
fn reaching<'a>(children: &'a [(Option<Bytes>, Pointer)], key: &[u8]) -> &'a [(Option<Bytes>, Pointer)] {
    &children
        [children.partition_point(|(highest, _)| highest.as_ref().is_some_and(|highest| highest < key))..]
}

impl Tables for Wreck {
    /// Fails for a row that is missing where there is damage.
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
                        (reaching(children, key).first().map(|child| child.1), is_whole && *whole);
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

/// Fails if a later agent has written the store at `path`. It only reads, which redb cannot be made to do after a crash.
pub(in crate::driver) fn check_format(path: &Path) -> Result<(), StoreError> {
    let Ok(file) = File::open(path).map(Rc::new) else { return Ok(()) };
    let last = Header::read(&file).ok().and_then(|header| header.commits[0]?.ours);
    let table = last.and_then(|Tree { root, widths, .. }| table_in(&root.read(&file, widths).ok()?));
    core::check_format(Box::new(Wreck::uncounted(&file, table)))
}

/// Our table, if the page is a catalogue of just that.
fn table_in(page: &Page) -> Option<Tree> {
    let (name, table) = (page.is_leaf() && page.count() == 1).then(|| page.rows().next())???;
    Tree::of_table(&table).filter(|_| name == TABLE)
}

/// The roots of earlier commits that are not yet overwritten, the latest first.
fn stray_roots(file: &Rc<File>) -> io::Result<Vec<Tree>> {
    let mut found = BTreeMap::new();
    for at in (0..file.metadata()?.len()).step_by(BLOCK) {
        let mut start = [0; 256];
        let page = read_at(file, at, &mut start).map(|()| Bytes::copy_from_slice(&start));
        let tree = page.ok().and_then(|bytes| table_in(&Page { bytes, widths: Widths::default() }));
        let is_rooted = |Tree { root, widths, .. }: &Tree| {
            root.read(file, *widths).is_ok_and(|page| page.checksum() == Some(root.checksum))
        };
        if let Some(tree) = tree.filter(is_rooted) {
            found.insert((core::stored_clock(Box::new(Wreck::uncounted(file, Some(tree)))), tree.root), tree);
        }
    }
    Ok(found.into_values().rev().take(STRAY_ROOTS).collect())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::super::{Volume, file};
    use super::*;

    #[test]
    fn a_branch_in_the_place_of_another_gives_no_row_twice_and_is_not_taken_for_the_last_state() {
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
            let wreck = Wreck::open(File::open(&path).unwrap()).unwrap();
            let rows = wreck.scan(&[0], &[255], usize::MAX).unwrap();
            assert!(rows.is_sorted_by(|one, next| one.0 < next.0), "{from} over {to}");
            if wreck.is_latest {
                assert!(rows.iter().all(|(_, value)| value == "new"), "{from} over {to}");
                assert_eq!(wreck.lost(), Some(200 - rows.len() as u64), "{from} over {to}");
            }
            doubted += usize::from(!wreck.is_latest);
        }
        assert!(doubted > 0, "none of {} branches was in use", branches.len());
    }
}
