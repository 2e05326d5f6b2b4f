//! The errors from creating, reading and locking a site's folder.

use std::io;
use std::path::{Path, PathBuf};

use waypost_config::text::TomlError;
use waypost_routing::SiteName;

use crate::{ArmourError, SECRET_BYTES};

/// Why a site cannot be created, read or run. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum SiteError {
    #[error("cannot {action} {path:?}: {error}")]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error(
        "there is no site in {0:?}; make one with `waypost init` or `waypost join`, or name its folder with --dir"
    )]
    NoSite(PathBuf),
    #[error(
        "the site's key is not at {0:?}; put it back, name its path with key_file in waypost.toml, or load it as the \
         systemd credential site.key"
    )]
    NoKey(PathBuf),
    #[error(
        "the site's key is to be kept away from its store, but {0:?} is in the site's folder; move that file out"
    )]
    KeyLeftBehind(PathBuf),
    #[error("{dir:?} is in use: it already holds a site's {file}; name another folder with --dir")]
    InUse { dir: PathBuf, file: &'static str },
    #[error(
        "another agent is already running in {dir:?} (process {pid}); stop it, or name another folder with --dir"
    )]
    Running { dir: PathBuf, pid: String },
    #[error("{path:?}, {error}")]
    Config { path: PathBuf, error: TomlError },
    #[error(
        "{path:?} is for site \"{written}\", but the certificate beside it is for \"{certified}\"; write \
         site = \"{certified}\", or join with an invitation for \"{written}\""
    )]
    OtherSite { path: PathBuf, written: SiteName, certified: SiteName },
    #[error("{path:?} cannot be used: {error}; put back a copy of the file")]
    Key { path: PathBuf, error: ArmourError },
    #[error(
        "{path:?} is not a valid invitation: {error}; copy it again whole, or make another with `waypost invite`"
    )]
    Invitation { path: PathBuf, error: ArmourError },
    #[error(
        "{0:?} holds a client's credentials, which cannot make a site; use it with --agent, or invite the site \
         without --client"
    )]
    ClientAsSite(PathBuf),
    #[error("{path:?} holds no public key from `waypost key`: {error}; copy it again whole")]
    JoinRequest { path: PathBuf, error: ArmourError },
    #[error(
        "the invitation is for a key that is not in {0:?}; join in the folder where `waypost key` was run, or run \
         that here and ask for an invitation with --replace"
    )]
    OtherKey(PathBuf),
    #[error(
        "{path:?} has a `{table}` table, but this site was invited with --relay-only, and has no messages of its own; \
         remove the table"
    )]
    RelayOnly { path: PathBuf, table: &'static str },
    #[error("there is a token called \"{0}\"; revoke it first, or use another name")]
    TokenExists(SiteName),
    #[error("there is no token called \"{0}\"; see `waypost token list`")]
    NoToken(SiteName),
    #[error("there is no suspended token called {0:?}; see `waypost token list`")]
    NotSuspended(String),
    #[error("a site may have at most {0} tokens; revoke some")]
    TooManyTokens(usize),
    #[error("the secret in {0:?} is short enough to be guessed; write at least {SECRET_BYTES} characters")]
    WeakSecret(PathBuf),
    #[error("cannot use {0:?} for TLS: {1}; name a PEM file that the agent can read")]
    Pem(PathBuf, String),
    #[error(
        "the system has no root certificates to verify a server; install them, or name a file of certificates"
    )]
    NoRoots,
    #[error("{0:?} cannot be used: {1}")]
    Value(PathBuf, String),
    #[error("{0:?} already exists and holds something else; remove it, or name another file with --out")]
    Exists(PathBuf),
}

impl SiteError {
    /// Returns a function that wraps an I/O error as "cannot `action` `path`", for use with `map_err`.
    pub fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::Io { action, path: path.to_owned(), error }
    }
}
