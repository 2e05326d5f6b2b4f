//  The scripts that draw a mesh in a browser. The console serves them, and the simulator's report embeds
// them.
//!
//! They are plain modules, and import each other as `#map/NAME.js`; start at `map.js`. This crate serves the `waypost`
//! command, and has no stable API.

macro_rules! scripts {
    ($($name:literal),* $(,)?) => { &[$((concat!("map/", $name), include_str!($name))),*] };
}

/// The path and the text of each script.
pub const SCRIPTS: &[(&str, &str)] = scripts![
    "dom.js",
    "format.js",
    "geography.js",
    "graph.js",
    "labels.js",
    "layout.js",
    "map.js",
    "shape.js",
    "tip.js",
    "viewport.js",
];

/// The style sheet: the palette, light and dark, and the map.
pub const STYLE: &str = include_str!("map.css");
