//! Writes a self-contained HTML report of experiment runs, for `waypost sim run --report`.
//!
//! The Rust code reduces the results to a bounded size, and the scripts in `page/` draw them. `page/data.js` describes
//! the data that passes between the two. The map is drawn by the scripts of `waypost-map`, which the console also uses.

mod data;
mod delays;
mod journeys;
mod limits;
mod mesh;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::experiment::{Experiment, Results};

/// One run to report on.
#[derive(Clone, Debug)]
pub struct Run<'a> {
    /// The run's file and settings. Consecutive runs that have the same are the seeds of one variant.
    pub variant: String,
    /// The experiment that was run.
    pub experiment: &'a Experiment,
    /// The results of the run.
    pub results: &'a Results,
}

macro_rules! scripts {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!($path))),*] };
}

const SCRIPTS: &[(&str, &str)] = scripts![
    "page/chart.js",
    "page/data.js",
    "page/delays.js",
    "page/figures.js",
    "page/history.js",
    "page/hotspots.js",
    "page/journeys.js",
    "page/main.js",
    "page/player.js",
    "page/replay.js",
    "page/sweep.js",
    "page/trends.js",
];

fn scripts() -> impl Iterator<Item = &'static (&'static str, &'static str)> {
    waypost_map::SCRIPTS.iter().chain(SCRIPTS)
}

/// Renders the report. The page fetches nothing, and the same runs always give the same bytes.
///
/// The size is bounded, apart from a few dozen bytes for each site and link. The page says where it left out detail.
pub fn html(runs: &[Run<'_>]) -> String {
    format!(
        include_str!("page/index.html"),
        style = [waypost_map::STYLE, include_str!("page/page.css")].concat(),
        imports = script_json(&import_map()),
        data = script_json(&data::Report::new(runs)),
    )
}

/// Gives each script a `data:` URL, so that the scripts stay real modules in a single file without a bundler.
fn import_map() -> impl Serialize {
    let entry = |(path, source): &(&str, &str)| {
        let named = format!("{source}//# sourceURL={path}\n");
        (format!("#{path}"), format!("data:text/javascript;base64,{}", BASE64_STANDARD.encode(named)))
    };
    BTreeMap::from([("imports", scripts().map(entry).collect::<BTreeMap<_, _>>())])
}

/// Serialises JSON for a `script` element. Every `<` is escaped, so that no text can end the element or open a comment.
fn script_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the report's maps have only string keys").replace('<', "\\u003c")
}
