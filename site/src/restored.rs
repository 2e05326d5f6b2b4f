//! What a restore does besides unpacking files: it suspends the backup's tokens, and leaves a report for the operator.
//!
//! Revoking a token only removes it from a file in the folder, so a backup cannot show which of its tokens were revoked
//! later. None of them works until the operator resumes it.

use std::path::Path;

use waypost_mcl::access::AuditKind;

use crate::tokens::SUSPENDED_TOKENS;
use crate::{HTTP_TOKEN, Site, SiteError, TOKENS, Tokens, create_secret, files};

/// The file that holds a restored `http.token` until it is resumed.
const SUSPENDED_HTTP_TOKEN: &str = "http.token.suspended";

/// The clause that tells the operator what a restore cannot bring back.
pub const LOST: &str =
    "what this site accepted after the backup is gone, unless it had already left for another site";

/// The step that the operator should take about suspended tokens.
pub const RESUME: &str = "run `waypost token resume NAME` for each that is still in use, or `waypost token resume --all` if none was revoked after the backup";

/// Suspends the tokens among the files that have been unpacked in `dir`, and makes a new `http.token` if there was one.
pub fn suspend_tokens(dir: &Path) -> Result<(), SiteError> {
    // A file that cannot be read lets nobody in, so it need not stop the restore.
    let Tokens(valid) = Tokens::load(dir).unwrap_or_default();
    let Tokens(mut suspended) = Tokens::load_suspended(dir).unwrap_or_default();
    if !valid.is_empty() {
        suspended.extend(valid);
        Tokens(suspended).save(&dir.join(SUSPENDED_TOKENS))?;
        Tokens::default().save(&dir.join(TOKENS))?;
    }
    let http_token = dir.join(HTTP_TOKEN);
    if http_token.exists() {
        std::fs::rename(&http_token, dir.join(SUSPENDED_HTTP_TOKEN))
            .map_err(SiteError::io("rename", &http_token))?;
        create_secret(&http_token)?;
    }
    Ok(())
}

/// The names of the suspended tokens of the site in `dir`, including `http.token`.
pub fn suspended_tokens(dir: &Path) -> Result<Vec<String>, SiteError> {
    let http_token = dir.join(SUSPENDED_HTTP_TOKEN).exists().then(|| HTTP_TOKEN.to_owned());
    Ok(Tokens::load_suspended(dir)?.0.keys().map(ToString::to_string).chain(http_token).collect())
}

/// Says which tokens are suspended, listing at most `most`. Returns `None` if there are none.
pub fn describe_suspended(names: &[String], most: usize) -> Option<String> {
    let (listed, others) = names.split_at(most.min(names.len()));
    let more = if others.is_empty() { String::new() } else { format!(", and {} more", others.len()) };
    let why = "these tokens are suspended, because they may have been revoked after the backup";
    (!names.is_empty()).then(|| format!("{why}: {}{more}", listed.join(", ")))
}

impl Site {
    /// Makes a suspended token valid again. Resuming `http.token` replaces the one that the restore made.
    pub fn resume_token(&self, name: &str) -> Result<(), SiteError> {
        let (action, unknown) = (format!("token resume {name}"), || SiteError::NotSuspended(name.into()));
        if name != HTTP_TOKEN {
            return self.change_tokens(&action, |valid, suspended| {
                let found = name.parse().ok().and_then(|name| suspended.remove_entry(&name));
                valid.extend([found.ok_or_else(unknown)?]);
                Ok(())
            });
        }
        let (from, to) = (self.dir.join(SUSPENDED_HTTP_TOKEN), self.dir.join(HTTP_TOKEN));
        if !from.exists() {
            return Err(unknown());
        }
        std::fs::rename(from, &to)
            .and_then(|()| files::sync_name(&to))
            .map_err(SiteError::io("write", &to))?;
        self.audit.write(AuditKind::Action, &self.actor, &action);
        Ok(())
    }
}

/// The text of the report that a restore leaves in the site's folder.
pub fn report() -> String {
    format!(
        "This site was restored from a backup.\n\n\
         Messages: {LOST}.\nWhat was consumed after the backup is delivered again.\n\
         `waypost losses list` shows what other sites know to be lost, once they have been met.\n\n\
         The backup's tokens are suspended, and `waypost token list` names them. To let their programs in again,\n\
         {RESUME}.\n\n\
         Sites and clients that were revoked after the backup are trusted until this site meets a neighbour that knows\n\
         better. If it has no neighbour, revoke them again with `waypost revoke`.\n\n\
         `waypost doctor` reports the restore until this file is deleted.\n"
    )
}
