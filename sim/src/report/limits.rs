//! What bounds the size of a report. Figures always count every message; only detail is left out.

/// Runs in the comparison. Those that broke a promise are kept first.
pub(super) const RUNS: usize = 500;
/// Runs that also have a map, charts and journeys.
pub(super) const DETAILED_RUNS: usize = 32;
/// Values in all timelines together, at two to eight bytes each. A moment takes one for each site and two
/// for each link. Past this, moments are thinned.
pub(super) const CELLS: usize = 1_200_000;
/// Moments in a timeline below which it is better to detail fewer runs than to thin further.
pub(super) const FEWEST_MOMENTS: usize = 60;
/// Moments in a timeline: about one for every two pixels of a chart.
pub(super) const MOMENTS: usize = 600;
/// Events marked on a timeline, from the first.
pub(super) const EVENTS: usize = 100;
/// Points on a curve of delays, at even ranks.
pub(super) const CURVE_POINTS: usize = 200;
/// Journeys of the slowest messages of a run, and again of those that did not arrive.
pub(super) const JOURNEYS: usize = 25;
/// Journeys between one pair of sites, so that one bad pair does not hide all the others.
pub(super) const JOURNEYS_PER_PAIR: usize = 3;
/// Stops of a journey. Its ends and its longest waits are kept.
pub(super) const STOPS: usize = 64;
/// Broken promises quoted for a detailed run. Other runs quote one.
pub(super) const VIOLATIONS: usize = 10;
/// Characters in a site's label.
pub(super) const LABEL_CHARS: usize = 100;
/// Characters in any other text.
pub(super) const TEXT_CHARS: usize = 400;

/// The text, ended by an ellipsis if it has more than so many characters.
pub(super) fn clip(text: &str, chars: usize) -> String {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// At most `most` of the items, evenly spread, with the first and the last among them.
pub(super) fn thin<T>(items: &[T], most: usize) -> impl Iterator<Item = (usize, &T)> {
    let kept = items.len().min(most.max(2));
    (0..kept).map(move |nth| nth * (items.len() - 1) / (kept - 1).max(1)).map(|index| (index, &items[index]))
}
