//! The report that a restore leaves in the site's folder: what has been lost, and which tokens are valid again.
//!
//! Revoking a token only removes it from a file in the folder. No other site learns of that, so restoring an earlier
//! backup brings the token back. Refusing every token after a restore would cut off all the programs that use one
//! legitimately. Instead the operator is warned, by `waypost restore` and then by `waypost doctor` until the report is
//! deleted.

use std::path::Path;

use waypost_config::text;
use waypost_routing::SiteName;

use crate::{HTTP_TOKEN, Token, Tokens, files};

/// The largest report, in bytes. This is enough to list the most tokens that a site may have.
const REPORT_BYTES: u64 = 1 << 20;

/// The clause that tells the operator what a restore cannot bring back.
pub const LOST: &str =
    "what this site accepted after the backup is gone, unless it had already left for another site";

/// The tokens that a restore has made valid again.
#[derive(Debug, Default)]
pub struct RestoredTokens {
    /// The names of the tokens from `waypost token create`.
    pub named: Vec<SiteName>,
    /// Whether the folder has an `http.token` too.
    pub has_http_token: bool,
}

impl RestoredTokens {
    /// The names of all the tokens, including `http.token`.
    pub fn names(&self) -> Vec<String> {
        let http_token = self.has_http_token.then(|| HTTP_TOKEN.to_owned());
        self.named.iter().map(SiteName::to_string).chain(http_token).collect()
    }

    /// Describes the problem, listing at most `most` tokens. Returns `None` if there are no tokens.
    pub fn problem(&self, most: usize) -> Option<String> {
        let mut names = self.names();
        if names.len() > most {
            let more = names.split_off(most).len();
            names.push(format!("and {more} more"));
        }
        (!names.is_empty()).then(|| {
            format!(
                "these tokens are valid again, even if they were revoked after the backup: {}",
                names.join(", ")
            )
        })
    }

    /// The steps that the operator should take about the tokens.
    pub fn remedies(&self) -> Vec<&'static str> {
        let remedies = [
            (!self.named.is_empty(), "run `waypost token revoke NAME` for each token that had been revoked"),
            (self.has_http_token, "if http.token had been replaced, write a new secret to it"),
        ];
        remedies.into_iter().filter(|(applies, _)| *applies).map(|(_, remedy)| remedy).collect()
    }

    /// The tokens from the last restore that have not been revoked since. Returns `None` if the folder has no report.
    pub fn of(dir: &Path) -> Option<Self> {
        let report = text::read(&dir.join(files::RESTORED), REPORT_BYTES).ok()?;
        let lines = std::collections::BTreeSet::from_iter(report.lines());
        let mut tokens = Tokens::load(dir).unwrap_or_default().0;
        tokens.retain(|name, token| lines.contains(&*line(name, token)));
        Some(Self { named: tokens.into_keys().collect(), has_http_token: dir.join(HTTP_TOKEN).exists() })
    }
}

/// A token's line in the report. The start of its hash distinguishes it from a later token with the same name.
fn line(name: &SiteName, token: &Token) -> String {
    format!("  {name} ({})", hex::encode(&token.hash[..4]))
}

/// The text of the report for the site whose files have been unpacked in `dir`.
pub fn report(dir: &Path) -> String {
    let tokens = Tokens::load(dir).unwrap_or_default().0;
    let listed = String::from_iter(tokens.iter().map(|(name, token)| line(name, token) + "\n"));
    let listed = if listed.is_empty() { "  none\n" } else { &listed };
    format!(
        "This site was restored from a backup.\n\n\
         Messages: {LOST}.\nWhat was consumed after the backup is delivered again.\n\
         `waypost losses list` shows what other sites know to be lost, once they have been met.\n\n\
         Tokens that are valid again, even if they were revoked after the backup:\n{listed}\
         Run `waypost token revoke NAME` for each that had been revoked. If the folder has an http.token and that had\n\
         been replaced, write a new secret to it.\n\n\
         Sites and clients that were revoked after the backup are trusted until this site meets a neighbour that knows\n\
         better. If it has no neighbour, revoke them again with `waypost revoke`.\n\n\
         `waypost doctor` reports the restore until this file is deleted.\n"
    )
}
