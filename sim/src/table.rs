//! The tables of figures that both the terminal and the report show. They are formatted here, so that the two cannot differ.

use serde::Serialize;

use crate::experiment::{Summary, Totals};
use crate::units::{bytes, count, duration, percent};

/// The figures of one run, or of one of its priorities. Only a whole run has totals.
pub type Figures = (Summary, Option<Totals>);

struct Column {
    /// The field of the JSON that has the same figure.
    field: &'static str,
    heading: &'static str,
    value: fn(&Figures) -> Option<f64>,
    format: fn(f64) -> String,
}

/// A column for a field of [`Summary`], or with `totals` for one of [`Totals`].
macro_rules! column {
    ($heading:literal, $field:ident, $format:ident) => {
        column!($heading, $field, $format, |(summary, _)| summary.$field.value())
    };
    ($heading:literal, totals.$field:ident, $format:ident) => {
        column!($heading, $field, $format, |(_, totals)| totals.as_ref()?.$field.value())
    };
    ($heading:literal, $field:ident, $format:ident, $value:expr) => {
        Column { field: stringify!($field), heading: $heading, value: $value, format: $format }
    };
}

trait Figure {
    fn value(&self) -> Option<f64>;
}

impl Figure for u64 {
    fn value(&self) -> Option<f64> {
        Some(*self as f64)
    }
}

impl Figure for Option<f64> {
    fn value(&self) -> Option<f64> {
        *self
    }
}

/// The first so many columns are always shown. Any other is left out if it would have only zeros.
const ALWAYS_SHOWN: usize = 3;

const COLUMNS: &[Column] = &[
    column!("Arrived", delivered_share, percent),
    column!("Sent", sent, count),
    column!("Delivered", delivered, count),
    column!("Not accepted", not_accepted, count),
    column!("Undelivered", undelivered, count),
    column!("Expired", expired, count),
    column!("Lost", lost, count),
    column!("Duplicated", duplicated, count),
    column!("Out of order", out_of_order, count),
    column!("Mean", mean_delay_s, duration),
    column!("P50", p50_delay_s, duration),
    column!("P99", p99_delay_s, duration),
    column!("Best mean", mean_least_delay_s, duration),
    column!("Replied", replied, count),
    column!("Failed requests", failed_requests, count),
    column!("Round trip", mean_round_trip_s, duration),
    column!("Peak backlog", totals.peak_backlog, count),
    column!("Peak bytes", totals.peak_bytes, bytes),
    column!("Full sites", totals.full_sites, count),
    column!("Catch-up", totals.catch_up_s, duration),
    column!("Carried", totals.link_bytes, bytes),
];

/// One figure, over all the runs of a row.
#[derive(Debug, Serialize)]
pub struct Cell {
    /// The mean, by which rows are sorted.
    pub value: Option<f64>,
    /// The mean as text.
    pub text: String,
    /// The least and the greatest value, if the runs differ, and how many runs have the figure, if some lack it.
    pub spread: Option<String>,
}

/// A table with a cell for each row and each figure.
#[derive(Debug, Serialize)]
pub struct Table {
    /// The headings of the columns.
    pub headings: Vec<&'static str>,
    /// The cells of each row.
    pub rows: Vec<Vec<Cell>>,
}

impl Column {
    fn cell(&self, runs: &[Figures]) -> Cell {
        let values = Vec::from_iter(runs.iter().filter_map(self.value));
        let value = (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64);
        let [least, most] =
            [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).map(self.format));
        let range = least.zip(most).filter(|(least, most)| least != most).map(|(a, b)| format!("{a} to {b}"));
        let some =
            (1..runs.len()).contains(&values.len()).then(|| format!("in {} of {}", values.len(), runs.len()));
        let spread = range.into_iter().chain(some).reduce(|range, some| format!("{range}, {some}"));
        Cell { value, text: value.map_or("-".into(), self.format), spread }
    }
}

impl Table {
    /// The names of the figures, as in the JSON.
    pub fn fields() -> impl Iterator<Item = &'static str> {
        COLUMNS.iter().map(|column| column.field)
    }

    /// The mean over some runs of the figure with this name.
    pub fn mean(field: &str, runs: &[Figures]) -> Option<f64> {
        COLUMNS.iter().find(|column| column.field == field)?.cell(runs).value
    }

    /// Makes a table in which each row sums up some runs.
    pub fn new(rows: &[impl AsRef<[Figures]>]) -> Self {
        let all = || rows.iter().flat_map(AsRef::as_ref);
        let is_shown = |(nth, column): &(usize, &Column)| {
            *nth < ALWAYS_SHOWN || all().filter_map(column.value).any(|value| value > 0.0)
        };
        let shown = Vec::from_iter(COLUMNS.iter().enumerate().filter(is_shown).map(|(_, column)| column));
        Self {
            headings: shown.iter().map(|column| column.heading).collect(),
            rows: rows
                .iter()
                .map(|runs| shown.iter().map(|column| column.cell(runs.as_ref())).collect())
                .collect(),
        }
    }
}
