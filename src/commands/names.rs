//! Reads the file for `waypost invite --names`: a list of names, or a table as a spreadsheet saves it.

use std::path::Path;

use anyhow::{Context, bail};
use waypost_mcl::{SiteName, text};
use waypost_site::PeerAddress;

/// The largest file, in bytes.
const FILE_BYTES: u64 = 4 << 20;

/// The header is looked for among this many rows at the start, not counting blank ones.
const HEADER_WITHIN: usize = 10;

/// The headings of the column of names.
const NAME_HEADINGS: [&str; 4] = ["name", "site", "site name", "names"];

/// One member to invite.
#[derive(Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) name: SiteName,
    pub(super) peers: Vec<PeerAddress>,
    /// Whether the site is a leaf, if the row says.
    pub(super) is_leaf: Option<bool>,
}

impl From<SiteName> for Entry {
    fn from(name: SiteName) -> Self {
        Self { name, peers: Vec::new(), is_leaf: None }
    }
}

/// A line's number, and its cells.
type Row = (u64, Vec<String>);

/// The positions of the columns.
struct Columns {
    name: usize,
    peers: Vec<usize>,
    leaf: Option<usize>,
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Entry>> {
    let text = text::read(path, FILE_BYTES).with_context(|| format!("cannot read {path:?}"))?;
    parse(&text).with_context(|| format!("{path:?}"))
}

fn parse(text: &str) -> anyhow::Result<Vec<Entry>> {
    // The separator is the one that yields a header, the most filled cells in that or the first row, and then a name.
    let readings = [b'\t', b';', b','].map(|separator| rows(text, separator));
    let rank = |rows: &Vec<Row>| {
        let start = header(rows).or_else(|| rows.iter().position(|(_, cells)| !is_comment(cells, 0)));
        let first = start.map(|at| &rows[at].1);
        let quality = |cells: &Vec<String>| {
            (cells.iter().filter(|it| !it.is_empty()).count(), cells[0].parse::<SiteName>().is_ok())
        };
        (header(rows).is_some(), first.map(quality))
    };
    let rows = readings.into_iter().max_by_key(rank).unwrap_or_default();
    let (columns, body, hint) = match header(&rows) {
        Some(at) => (Columns::named(&rows[at].1), &rows[at + 1..], ""),
        None => (
            Columns { name: 0, peers: vec![1], leaf: Some(2) },
            &rows[..],
            " (without a header that has `name`, the columns are name, peer and leaf)",
        ),
    };
    body.iter()
        .filter(|(_, cells)| !is_comment(cells, columns.name))
        .map(|(line, cells)| columns.entry(cells).with_context(|| format!("line {line}{hint}")))
        .collect()
}

/// The rows that are not blank.
fn rows(text: &str, separator: u8) -> Vec<Row> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
    // The reader counts lines by LF alone, and gives a row the position at which it began to look for that row.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let line_at = |at: &csv::Position| {
        at.line() + text.bytes().skip(at.byte() as usize).take_while(|byte| *byte == b'\n').count() as u64
    };
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    let rows =
        records.map(|row| (row.position().map_or(0, line_at), Vec::from_iter(row.iter().map(String::from))));
    rows.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty())).collect()
}

/// Whether a row is a comment. A number such as `#12` in the first column does not make it one.
fn is_comment(cells: &[String], name_column: usize) -> bool {
    let is_number = |rest: &str| rest.trim().bytes().all(|byte| byte.is_ascii_digit());
    cells[0].strip_prefix('#').is_some_and(|rest| {
        name_column == 0 || cells.get(name_column).is_none_or(String::is_empty) || !is_number(rest)
    })
}

fn is_heading(cell: &str, headings: &[&str]) -> bool {
    headings.iter().any(|heading| cell.eq_ignore_ascii_case(heading))
}

fn header(rows: &[Row]) -> Option<usize> {
    let uncommented =
        rows.iter().enumerate().filter(|(_, (_, cells))| cells[0] == "#" || !cells[0].starts_with('#'));
    let has_heading = |cells: &[String]| cells.iter().any(|cell| is_heading(cell, &NAME_HEADINGS));
    uncommented.take(HEADER_WITHIN).find(|(_, (_, cells))| has_heading(cells)).map(|(at, _)| at)
}

impl Columns {
    fn named(header: &[String]) -> Self {
        let having = |headings: &[&str]| {
            Vec::from_iter((0..header.len()).filter(|at| is_heading(&header[*at], headings)))
        };
        // Beside a column `site`, the column `name` is more likely to hold a description.
        let name = [&["site"][..], &NAME_HEADINGS].into_iter().find_map(|it| having(it).first().copied());
        Self {
            name: name.unwrap_or(0),
            peers: having(&["peer", "peers"]),
            leaf: having(&["leaf"]).first().copied(),
        }
    }

    fn entry(&self, cells: &[String]) -> anyhow::Result<Entry> {
        let cell = |at: usize| cells.get(at).map_or("", String::as_str);
        let name =
            cell(self.name).parse().with_context(|| format!("{:?} is not a valid name", cell(self.name)))?;
        let addresses = self
            .peers
            .iter()
            .flat_map(|at| cell(*at).split([' ', ',', ';', '\n']))
            .filter(|it| !it.is_empty());
        let peers =
            addresses.map(|text| text.parse().with_context(|| format!("{text:?} is not a peer's address")));
        let is_leaf = match &*self.leaf.map_or("", cell).to_lowercase() {
            "" => None,
            "yes" | "y" | "true" | "1" | "x" | "leaf" => Some(true),
            "no" | "n" | "false" | "0" => Some(false),
            other => bail!("{other:?} does not say whether the site is a leaf; use yes or no"),
        };
        Ok(Entry { name, peers: peers.collect::<Result<_, _>>()?, is_leaf })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(text: &str) -> Vec<String> {
        let describe = |Entry { name, peers, is_leaf }| {
            format!("{name} {} {is_leaf:?}", Vec::from_iter(peers.iter().map(ToString::to_string)).join("+"))
        };
        parse(text).unwrap().into_iter().map(describe).collect()
    }

    #[test]
    fn tables_read_alike_however_they_were_saved() {
        let expected = ["oslo a.example:7400+b.example:7400 Some(true)", "bergen  None"];
        for text in [
            "name,peer,leaf\noslo,a.example:7400 b.example:7400,yes\nbergen\n",
            "Shops, spring;;;\r\n;;;\r\nLEAF;City;Name;Peer\r\nTRUE;\"Oslo; east\";Oslo;a.example:7400,b.example:7400\r\n\r\n;B;bergen;\r\n",
            "Name\tSite\tpeer\tpeer\tleaf\rThe big one\toslo\ta.example:7400\tb.example:7400\tx\rSmall\tbergen\r",
            "#,name,leaf,peer\n#12,oslo,y,a.example:7400 b.example:7400\n# closed,rome\n13,bergen\n",
            "# no header\n\"oslo\",\"a.example:7400,b.example:7400\",1\n bergen ,\n",
        ] {
            assert_eq!(described(text), expected, "{text:?}");
        }
        assert_eq!(described("Branches\nName\noslo\n\nbergen\n"), ["oslo  None", "bergen  None"]);
    }

    #[test]
    fn error_names_the_line_and_the_cell() {
        let error = |text| format!("{:#}", parse(text).unwrap_err());
        assert!(
            error("name,leaf\r\n\r\noslo,no\r\n\r\nbergen,perhaps")
                .starts_with("line 5: \"perhaps\" does not say")
        );
        assert!(error("name,peer\n,a.example:7400").starts_with("line 2: \"\" is not a valid name"));
        assert!(error("oslo,Karl Johans gate/1").contains("the columns are name, peer and leaf"));
    }
}
