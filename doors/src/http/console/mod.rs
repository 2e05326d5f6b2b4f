//! Serves the web console. Its files contain no secret and need no token. The page asks the user for a token, and then
//! uses the API like any other client.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY};
use axum::response::IntoResponse;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::digest::{SHA256, digest};
use serde_json::json;
use utoipa_axum::routes;

use super::{ApiResult, Routes};
use crate::web::problem::Problem;

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$((concat!("console/", $name), include_str!($name))),*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "commands.js",
    "config.js",
    "console.css",
    "contracts.js",
    "dead.js",
    "drawing.js",
    "fleet.js",
    "icon.svg",
    "log.js",
    "main.js",
    "members.js",
    "message.js",
    "parts.js",
    "patch.js",
    "queues.js",
    "reading.js",
    "site.js",
    "trace.js",
];

fn files() -> impl Iterator<Item = (&'static str, &'static str)> {
    FILES.iter().chain(waypost_map::SCRIPTS).copied().chain([("map/map.css", waypost_map::STYLE)])
}

/// The page, and its content security policy. Its URLs are relative, so that a proxy can serve it under any path.
static PAGE: LazyLock<(String, String)> = LazyLock::new(|| {
    let scripts = files().filter(|(path, _)| path.ends_with(".js"));
    let imports: BTreeMap<_, _> =
        scripts.map(|(path, _)| (format!("#{path}"), format!("./static/{path}"))).collect();
    // An import map must be inline, so the policy allows it by its hash.
    let imports = json!({ "imports": imports }).to_string();
    let hash = BASE64_STANDARD.encode(digest(&SHA256, imports.as_bytes()));
    let policy = format!(
        "default-src 'none'; script-src 'self' 'sha256-{hash}'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    (
        format!(
            include_str!("index.html"),
            imports = format!("<script type=\"importmap\">{imports}</script>")
        ),
        policy,
    )
});

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(console)).route("/static/{*path}", get(file))
}

/// Open the web console
///
/// This route needs no token. The page asks for one.
#[utoipa::path(
    get, path = "/", security(()),
    responses((status = 200, description = "The page", body = String, content_type = "text/html")),
)]
async fn console() -> impl IntoResponse {
    let (page, policy) = &*PAGE;
    let head = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, policy.as_str()),
        (REFERRER_POLICY, "no-referrer"),
    ];
    (head, page.as_str())
}

async fn file(Path(wanted): Path<String>) -> ApiResult<impl IntoResponse> {
    let found = files().find(|(path, _)| *path == wanted);
    let (path, text) =
        found.ok_or_else(|| Problem::not_found("the console has no such file; reload the page"))?;
    let kind = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    Ok(([(CONTENT_TYPE, kind)], text))
}
