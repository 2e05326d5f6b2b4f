//! The limits that bound the size of a report. Totals always count every message; only detail is left out.

/// The maximum number of runs that have a map, charts and journeys. Runs that broke a promise are chosen first.
pub(super) const DETAILED_RUNS: usize = 32;
/// The maximum number of values in all timelines together, at two to eight bytes each. A moment takes one value for
/// each site and three for each link. Moments are dropped to stay within the limit.
pub(super) const CELLS: usize = 1_200_000;
/// If timelines would get fewer moments than this, fewer runs are shown in detail instead.
pub(super) const FEWEST_MOMENTS: usize = 60;
/// The maximum number of moments in a timeline, which is about one for every two pixels of a chart.
pub(super) const MOMENTS: usize = 600;
/// The maximum number of events marked on a timeline. The earliest are kept.
pub(super) const EVENTS: usize = 100;
/// The maximum number of points on a delay curve. They are evenly spaced by rank.
pub(super) const CURVE_POINTS: usize = 200;
/// The maximum number of waits in the journeys of all runs together, at about thirty bytes each. A message has three or four
/// for each link that it crosses.
pub(super) const WAITS: usize = 120_000;
/// The maximum number of violations quoted for a detailed run. Other runs quote one.
pub(super) const VIOLATIONS: usize = 10;
/// The maximum number of characters in a site's label.
pub(super) const LABEL_CHARS: usize = 100;
/// The maximum number of characters in any other text.
pub(super) const TEXT_CHARS: usize = 400;

/// Truncates text to `chars` characters, and adds an ellipsis if anything was cut.
pub(super) fn clip(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// At most `most` evenly spaced items with their indexes, always including the first and the last.
pub(super) fn thin<T>(items: &[T], most: usize) -> impl Iterator<Item = (usize, &T)> {
    let kept = items.len().min(most.max(2));
    (0..kept).map(move |nth| nth * (items.len() - 1) / (kept - 1).max(1)).map(|index| (index, &items[index]))
}
