//! Runs the shell examples of the manual.

use std::fs;
use std::path::Path;

use super::{Invocation, Site};

/// The folder that holds the binary, and the `examples` folder that `cargo test` builds.
pub(crate) fn build_folder() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_waypost")).parent().unwrap()
}

/// The text of a page. `page` is a path from the root of the repository.
pub(crate) fn read_page(page: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap()
}

/// The code blocks of a page's text that are in `language`.
pub(crate) fn blocks<'a>(text: &'a str, language: &str) -> Vec<&'a str> {
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

/// Joins the `sh` blocks of a page into one script.
pub(crate) fn script(page: &str) -> String {
    blocks(&read_page(page), "sh").concat()
}

/// Runs a script with a site's binary and folder, and checks that each `# prints TEXT` comment appears as a whole line of the
/// output.
pub(crate) fn follow(script: &str, site: &Site) {
    // `cargo run -p CRATE --example NAME -- ARGS` runs the example that is already built.
    let prelude = r#"PATH="$BUILT:$PATH"; cargo() { example=$5; shift 6; "$BUILT/examples/$example" "$@"; }"#;
    let shell = Invocation::of("sh").arg("-ec").arg(format!("{prelude}\n{script}\nwait"));
    let output = shell
        .env("BUILT", site.program.parent().unwrap())
        .env("WAYPOST_DIR", &site.dir)
        .current_dir(site.dir.parent().unwrap())
        .ok();

    let promised: Vec<_> = script.lines().filter_map(|line| Some(line.split_once("# prints ")?.1)).collect();
    assert!(!promised.is_empty());
    for text in promised {
        assert!(output.lines().any(|line| line == text), "{text:?} is not in:\n{output}");
    }
}
