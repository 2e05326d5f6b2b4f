//! Reaching a host through an HTTP CONNECT or SOCKS5 proxy, as links and doors both do.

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

/// The proxy that a table names by its keys `proxy` and `proxy_file`. `dir` is the site's folder.
pub fn configured(
    dir: &Path,
    proxy: Option<&Proxy>,
    file: Option<&PathBuf>,
) -> Result<Option<Proxy>, SiteError> {
    file.map_or(Ok(proxy.cloned()), |file| read_value(&dir.join(file)).map(Some))
}

/// The proxy for a URL by `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, if it is of a kind that we speak.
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

/// Has the proxy at the other end of `socket` connect it to the host of `url`. The proxy looks the name up.
pub async fn tunnel(proxy: &Proxy, socket: TcpStream, url: Uri) -> io::Result<TcpStream> {
    let mut socket = Some(TokioIo::new(socket));
    let connector = service_fn(move |_| std::future::ready(socket.take().ok_or(io::ErrorKind::NotConnected)));
    // The connector is connected already, and so has no use for the proxy's address.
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
