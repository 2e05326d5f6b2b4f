//! The `proxy` key, which peers and the doors that make HTTP requests share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::doors::HIDDEN;
use crate::text::Fault;

/// An HTTP CONNECT or SOCKS5 proxy, written as a URL. It is printed without its password.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Proxy {
    /// Whether the proxy uses SOCKS5. Otherwise it uses HTTP CONNECT.
    pub is_socks: bool,
    /// The proxy's name or IP address. An IPv6 address is in brackets.
    pub host: String,
    /// The proxy's port.
    pub port: u16,
    /// The user name and the password, if the proxy needs them.
    pub login: Option<(String, String)>,
}

impl FromStr for Proxy {
    /// The error does not quote the text, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "a proxy is written http://HOST:PORT or socks5://HOST:PORT, with USER:PASSWORD@ before the \
                            host if it needs them; in those, write %XX for any character that is not a letter or digit";
        let url: Uri = text.trim().parse().map_err(|_| FORM)?;
        let (is_socks, default_port) = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("http") => (false, 80),
            Some("socks5" | "socks5h") => (true, 1080),
            _ => return Err(FORM),
        };
        let (authority, host) =
            url.authority().zip(url.host()).filter(|(_, host)| !host.is_empty()).ok_or(FORM)?;
        if url.path().len() > 1 || (url.port().is_none() && !authority.as_str().ends_with(host)) {
            return Err(FORM);
        }
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let login = authority.as_str().rsplit_once('@').map(|(login, _)| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            (decode(user), decode(password))
        });
        Ok(Self { is_socks, host: host.into(), port: url.port_u16().unwrap_or(default_port), login })
    }
}

impl TryFrom<String> for Proxy {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_socks { "socks5://" } else { "http://" })?;
        if let Some((user, _)) = &self.login {
            write!(f, "{}:{HIDDEN}@", user.escape_debug())?;
        }
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Proxy> for String {
    fn from(proxy: Proxy) -> Self {
        proxy.to_string()
    }
}

/// Checks that a table does not have both `proxy` and `proxy_file`.
pub(super) fn check(proxy: Option<&Proxy>, file: Option<&PathBuf>) -> Result<(), Fault> {
    match proxy.and(file) {
        Some(_) => Err(Fault::new("proxy and proxy_file are both set; give only one").within("proxy_file")),
        None => Ok(()),
    }
}
