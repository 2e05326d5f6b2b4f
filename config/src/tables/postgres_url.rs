//! The URL of a PostgreSQL database, in the form that `psql` takes.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use tokio_postgres::Config;
use tokio_postgres::config::Host;

use super::doors::HIDDEN;

/// The most servers in one URL.
const MOST_SERVERS: usize = 8;

const FORM: &str = "write the database as \"postgresql://USER:PASSWORD@HOST:PORT/NAME\", with only the parameters that the \
                    manual lists; in a password, write %XX for any character that is not a letter or digit";

/// A database, and how to reach it. It is printed without its password and its parameters.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PostgresUrl {
    /// The settings for each server that may be the primary. There is at least one.
    pub servers: Vec<Config>,
    /// The files for TLS, or `None` if the connection is not encrypted.
    pub tls: Option<PostgresTls>,
}

/// The files for a connection with TLS, which always verifies the server's certificate and name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PostgresTls {
    /// A PEM file with the certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The PEM files of a certificate and its key, with which the agent identifies itself.
    pub identity: Option<[PathBuf; 2]>,
}

impl FromStr for PostgresUrl {
    /// The error does not quote the text, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(FORM)?;
        if !["postgresql", "postgres"].contains(&&*scheme.to_ascii_lowercase()) {
            return Err(FORM);
        }
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.split_at(authority.find('@').map_or(0, |at| at + 1));
        let is_cut_login = login.is_empty() && query.contains('@');
        if is_cut_login
            || hosts.contains('@')
            || database.contains('@')
            || hosts.split(',').count() > MOST_SERVERS
        {
            return Err(FORM);
        }

        // The library knows none of the parameters that name files, and its `sslmode` does not verify.
        let mut parameters = Vec::from_iter(query.split('&').filter(|it| !it.is_empty()));
        let [mode, ca_file, certificate, key] =
            ["sslmode=", "sslrootcert=", "sslcert=", "sslkey="].map(|name| {
                let given = parameters.extract_if(.., |it| it.starts_with(name)).last()?;
                Some(percent_decode_str(&given[name.len()..]).decode_utf8_lossy().into_owned())
            });
        let server = |host| format!("postgresql://{login}{host}/{database}?{}", parameters.join("&")).parse();
        let servers = hosts.split(',').map(server).collect::<Result<Vec<Config>, _>>().map_err(|_| FORM)?;
        if servers.iter().any(|server| server.get_hosts().len() != 1) {
            return Err("name the servers after the @, or a socket's folder as in ?host=/run/postgresql");
        }

        let has_files = ca_file.is_some() || certificate.is_some();
        let has_tls = match mode.as_deref() {
            None => has_files || !servers.iter().all(is_on_this_machine),
            Some("require" | "verify-ca" | "verify-full") => true,
            Some("disable") if !has_files => false,
            Some("disable") => {
                return Err("sslmode=disable leaves the certificates unused; remove one or the other");
            }
            Some(_) => {
                return Err("TLS is either verified or off; use sslmode=verify-full or sslmode=disable");
            }
        };
        if certificate.is_some() != key.is_some() {
            return Err("give both sslcert and sslkey, or neither");
        }
        let ca_file = ca_file.filter(|file| file != "system").map(PathBuf::from);
        let identity = certificate.zip(key).map(|(certificate, key)| [certificate.into(), key.into()]);
        Ok(Self { servers, tls: has_tls.then_some(PostgresTls { ca_file, identity }) })
    }
}

fn is_on_this_machine(server: &Config) -> bool {
    let is_local = match &server.get_hosts()[0] {
        Host::Tcp(name) => name == "localhost" || name.parse::<IpAddr>().is_ok_and(|it| it.is_loopback()),
        Host::Unix(_) => true,
    };
    is_local && server.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

impl TryFrom<String> for PostgresUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = |server: &Config| {
            let port = server.get_ports().first().unwrap_or(&5432);
            match &server.get_hosts()[0] {
                Host::Tcp(name) if name.contains(':') => format!("[{name}]:{port}"),
                Host::Tcp(name) => format!("{name}:{port}"),
                Host::Unix(folder) => format!("{}:{port}", folder.to_string_lossy().replace('/', "%2F")),
            }
        };
        let first = &self.servers[0];
        let password = first.get_password().map(|_| format!(":{HIDDEN}")).unwrap_or_default();
        let login = first.get_user().map(|user| format!("{user}{password}@")).unwrap_or_default();
        let addresses = Vec::from_iter(self.servers.iter().map(address)).join(",");
        let text = format!("postgresql://{login}{addresses}/{}", first.get_dbname().unwrap_or_default());
        text.escape_debug().fmt(f)
    }
}

impl fmt::Debug for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<PostgresUrl> for String {
    fn from(url: PostgresUrl) -> Self {
        url.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_on_unless_the_server_is_on_this_machine_or_it_is_turned_off() {
        for (url, has_tls) in [
            ("postgresql://db.example.com/shop", true),
            ("postgresql://localhost,db.example.com/shop", true),
            ("postgresql://localhost/shop?hostaddr=192.0.2.1", true),
            ("postgresql://localhost/shop?sslmode=require", true),
            ("postgresql://localhost/shop?sslrootcert=system", true),
            ("postgresql://db.example.com/shop?sslmode=disable", false),
            ("POSTGRES://[::1]:5433/shop", false),
            ("postgresql:///shop?host=/run/postgresql", false),
        ] {
            assert_eq!(url.parse::<PostgresUrl>().unwrap().tls.is_some(), has_tls, "{url}");
        }
    }

    #[test]
    fn password_is_neither_printed_nor_taken_for_another_part() {
        let printed = |url: &str| url.parse::<PostgresUrl>().map(|url| format!("{url:?}"));
        assert_eq!(
            printed("postgresql://app:s%40cret@a,b:6432/shop").unwrap(),
            "postgresql://app:***@a:5432,b:6432/shop"
        );
        assert_eq!(
            printed("postgresql://app@a/shop?password=secret").unwrap(),
            "postgresql://app:***@a:5432/shop"
        );
        for password in ["s@cret", "12/cret", "12?cret"] {
            assert_eq!(printed(&format!("postgresql://app:{password}@a/shop")), Err(FORM));
        }
    }

    #[test]
    fn unverified_tls_and_unknown_parameters_are_refused() {
        for query in [
            "sslmode=prefer",
            "sslmode=disable&sslrootcert=ca.pem",
            "sslcert=own.pem",
            "colour=red",
            "host=b",
        ] {
            assert!(format!("postgresql://a/shop?{query}").parse::<PostgresUrl>().is_err(), "{query}");
        }
    }
}
