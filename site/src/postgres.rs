//! Connects to PostgreSQL, for the store and for the `[[postgres]]` door.
//!
//! A connection is to the primary, and its settings are overridden so that a commit which succeeds is durable.

use std::error::Error as _;
use std::future::poll_fn;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, iter};

use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::net::lookup_host;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::error::DbError;
use tokio_postgres::{AsyncMessage, Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;
use waypost_config::PostgresUrl;

use crate::{SiteError, read_value, tls};

/// How long a server may take to accept a connection, unless the URL has a `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A timeout on statements could cancel the wait for a synchronous replica, and the commit would then seem to succeed.
/// Only later servers have the last two timeouts, which would end the connection of an idle site.
/// The keep-alives let the server release the locks of a machine that has vanished.
const SETTINGS: &str = "\
    SET synchronous_commit = on;
    SET statement_timeout = 0;
    SET lock_timeout = 0;
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '30s';
    SET client_min_messages = warning;
    SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET jit = off;
    SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('idle_session_timeout', 'transaction_timeout')";

/// The routine in PostgreSQL that warns when a commit has not waited for its synchronous replica.
const REPLICA_WAIT: &str = "SyncRepWaitForLSN";

/// Why a request to the database failed. The request may have been carried out, unless the server refused it.
#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    /// The server refused the request, or the connection failed.
    #[error("{}", describe(.0))]
    Failed(#[from] tokio_postgres::Error),
    /// The server did not answer within this time.
    #[error("the server has not answered for {} s", .0.as_secs())]
    Silent(Duration),
    /// A commit is visible on the primary, but its wait for the synchronous replica was cancelled.
    #[error("the server stopped waiting for its synchronous replica, so the commit may not be safe")]
    Unreplicated,
}

impl DatabaseError {
    /// The server's own error, if it refused the request.
    pub fn refusal(&self) -> Option<&DbError> {
        if let Self::Failed(error) = self { error.as_db_error() } else { None }
    }
}

/// The text of an error, on one line. The server's details are left out, because they may quote a whole row.
fn describe(error: &tokio_postgres::Error) -> String {
    let causes = iter::successors(error.source(), |&cause| cause.source()).map(|cause| format!(": {cause}"));
    let text = error
        .as_db_error()
        .map_or_else(|| error.to_string() + &String::from_iter(causes), |it| it.message().into());
    text.replace(char::is_control, " ")
}

/// A database that can be connected to. It is printed as its URL, without the password.
#[derive(Clone)]
pub struct Database {
    url: PostgresUrl,
    tls: MakeRustlsConnect,
}

impl Database {
    /// Reads the files for a database whose URL is either given or in a file. Relative paths start at `dir`.
    pub fn new(dir: &Path, url: Option<&PostgresUrl>, url_file: Option<&PathBuf>) -> Result<Self, SiteError> {
        let url: PostgresUrl = match url_file {
            Some(file) => read_value(&dir.join(file))?,
            None => url.expect("the config has been checked").clone(),
        };
        let files = url.tls.clone().unwrap_or_default();
        let ca_file = files.ca_file.map(|file| dir.join(file));
        let own = files.identity.map(|files| files.map(|file| dir.join(file)));
        let own = own.as_ref().map(|files| files.each_ref().map(PathBuf::as_path));
        Ok(Self {
            tls: MakeRustlsConnect::new(tls::client(url.tls.is_some(), ca_file.as_deref(), own)?),
            url,
        })
    }

    /// Connects to whichever server is the primary. All are tried at once, since a server that hangs still accepts
    /// connections. `purpose` is what the server lists as the connection's application.
    pub async fn connect(&self, purpose: &str) -> Result<Connection, DatabaseError> {
        let at_any_address = async |server| {
            let addressed = for_each_address(server).await.into_iter();
            select_ok(addressed.map(|server| self.connect_to(server, purpose).boxed())).await.map(|it| it.0)
        };
        select_ok(self.url.servers.iter().map(|server| at_any_address(server).boxed())).await.map(|it| it.0)
    }

    async fn connect_to(&self, mut server: Config, purpose: &str) -> Result<Connection, DatabaseError> {
        server
            .ssl_mode(if self.url.tls.is_some() { SslMode::Require } else { SslMode::Disable })
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .application_name(format!("waypost {purpose}"));
        let connect = async {
            let (client, mut socket) = server.connect(self.tls.clone()).await?;
            let is_unreplicated = Arc::new(AtomicBool::new(false));
            let noted = is_unreplicated.clone();
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                while let Some(message) = poll_fn(|context| socket.poll_message(context)).await {
                    match message {
                        Ok(AsyncMessage::Notice(it)) if it.routine() == Some(REPLICA_WAIT) => {
                            noted.store(true, Relaxed)
                        }
                        Ok(_) => {}
                        // A request on an idle connection that the server has ended is told only that it is closed.
                        Err(error) if error.as_db_error().is_some() => {
                            return tracing::warn!(
                                "the database has ended a connection: {}",
                                describe(&error)
                            );
                        }
                        Err(_) => return,
                    }
                }
            }));
            client.batch_execute(SETTINGS).await?;
            Ok(Connection { client, is_unreplicated, _task: task })
        };
        let limit = server.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
        timeout(limit, connect).await.unwrap_or(Err(DatabaseError::Silent(limit)))
    }
}

/// A server's settings, once for each address of its name. The library would try them in turn, and so never get past one
/// that is silent.
async fn for_each_address(server: &Config) -> Vec<Config> {
    let mut addressed = Vec::new();
    if let ([Host::Tcp(name)], []) = (server.get_hosts(), server.get_hostaddrs())
        && let Ok(Ok(addresses)) = timeout(CONNECT_TIMEOUT, lookup_host((name.as_str(), 0))).await
    {
        addressed.extend(addresses.map(|address| server.clone().hostaddr(address.ip()).clone()));
    }
    if addressed.is_empty() { vec![server.clone()] } else { addressed }
}

impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.url.fmt(f)
    }
}

/// An open connection, which closes as soon as it is dropped. Make each request through [`within`](Self::within).
pub struct Connection {
    client: Client,
    is_unreplicated: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

impl Connection {
    /// Waits for the answer to a request on this connection, for at most `limit`. If the request succeeds, whatever it
    /// has committed is as durable as the database can make it.
    pub async fn within<T>(
        &self,
        limit: Duration,
        request: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, DatabaseError> {
        let answer = timeout(limit, request).await.map_err(|_| DatabaseError::Silent(limit))??;
        if self.is_unreplicated.load(Relaxed) { Err(DatabaseError::Unreplicated) } else { Ok(answer) }
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
