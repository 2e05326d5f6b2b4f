//! Finds the proxy to use, and opens a tunnel through it with HTTP CONNECT or SOCKS5. Links and doors both use this
//! module.

use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::{ServiceExt, service_fn};
use waypost_config::Proxy;

use crate::{SiteError, read_value};

/// The proxy that a table names with its `proxy` or `proxy_file` key. `dir` is the site's folder.
pub fn configured(
    dir: &Path,
    proxy: Option<&Proxy>,
    file: Option<&PathBuf>,
) -> Result<Option<Proxy>, SiteError> {
    file.map_or(Ok(proxy.cloned()), |file| read_value(&dir.join(file)).map(Some))
}

/// The proxy for `url` according to `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, if its protocol is
/// supported.
pub fn from_environment(url: &Uri) -> Option<Proxy> {
    let found = Matcher::from_env().intercept(url)?;
    let basic = || {
        let encoded = found.basic_auth()?.as_bytes().strip_prefix(b"Basic ")?;
        let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
        login.split_once(':').map(|(user, password)| (user.into(), password.into()))
    };
    let login = found.raw_auth().map(|(user, password)| (user.into(), password.into())).or_else(basic);
    Some(Proxy { login, ..found.uri().to_string().parse().ok()? })
}

/// Asks the proxy at the other end of `socket` for a tunnel to the host of `url`. The proxy resolves the name.
pub async fn tunnel(proxy: &Proxy, socket: TcpStream, url: Uri) -> io::Result<TcpStream> {
    let mut socket = Some(TokioIo::new(socket));
    let connector = service_fn(move |_| std::future::ready(socket.take().ok_or(io::ErrorKind::NotConnected)));
    // The connector only hands over the open socket, so it does not need the proxy's address.
    let (connector, address) = (connector.map_err(io::Error::from), Uri::default());
    let tunnelled = match (proxy.is_socks, proxy.login.clone()) {
        (true, login) => {
            let mut socks = SocksV5::new(address, connector);
            if let Some((user, password)) = login {
                socks = socks.with_auth(user, password);
            }
            socks.oneshot(url).await.map_err(|error| error.to_string())
        }
        (false, login) => {
            let mut tunnel = Tunnel::new(address, connector);
            if let Some((user, password)) = login {
                let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
                tunnel = tunnel.with_auth(HeaderValue::try_from(basic).expect("base64 is visible ASCII"));
            }
            tunnel.oneshot(url).await.map_err(|error| error.to_string())
        }
    };
    let refused = |cause| io::Error::other(format!("the proxy {proxy} did not connect it ({cause})"));
    tunnelled.map(TokioIo::into_inner).map_err(refused)
}
