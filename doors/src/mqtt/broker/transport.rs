//! Turns an accepted socket into a stream of MQTT bytes. A port with TLS takes nothing else, and every port takes both
//! MQTT itself and WebSocket, which the first byte tells apart.

use std::future::ready;
use std::io::{self, Cursor};
use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN, SEC_WEBSOCKET_PROTOCOL};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue};
use bytes::{Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};
use tokio_websockets::{Limits, Message, ServerBuilder};
use waypost_config::MqttConfig;

use crate::web::server::Socket;

pub(super) struct Accepted {
    pub(super) socket: Box<dyn Socket>,
    /// The bytes of MQTT that have been read already.
    pub(super) input: BytesMut,
    /// Whether a web page has opened the connection that the config does not name.
    pub(super) is_foreign_page: bool,
}

pub(super) async fn accept(
    table: &MqttConfig,
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
) -> io::Result<Accepted> {
    let mut socket = crate::socket::secure(socket, tls).await?;
    let mut input = BytesMut::with_capacity(256);
    socket.read_buf(&mut input).await?;
    if !input.starts_with(b"G") {
        return Ok(Accepted { socket, input, is_foreign_page: false });
    }
    let (reader, writer) = tokio::io::split(socket);
    let whole = tokio::io::join(Cursor::new(input).chain(reader), writer);
    let builder = ServerBuilder::new().add_header(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static("mqtt"));
    let limits = Limits::default().max_payload_len(Some(table.max_packet.bytes() as usize + 5));
    let (request, frames) =
        builder.map_err(io::Error::other)?.limits(limits).accept(whole).await.map_err(io::Error::other)?;
    let frames = frames.map(bytes_of).sink_map_err(io::Error::other);
    let frames = frames.with(|bytes: Bytes| ready(Ok::<_, io::Error>(Message::binary(bytes))));
    let socket = Box::new(SinkWriter::new(StreamReader::new(CopyToBytes::new(frames))));
    Ok(Accepted {
        socket,
        input: BytesMut::new(),
        is_foreign_page: is_foreign_page(table, request.headers()),
    })
}

fn bytes_of(message: Result<Message, tokio_websockets::Error>) -> io::Result<Bytes> {
    match message.map_err(io::Error::other)? {
        message if message.is_text() => Err(io::Error::other("MQTT needs binary frames")),
        message if message.is_binary() => Ok(message.into_payload().into()),
        _ => Ok(Bytes::new()),
    }
}

/// A browser lets any page open a WebSocket to this machine, and says which in `Origin`. Other clients often repeat `Host`
/// there, which counts only for an address, since a page can make its own name resolve to this machine.
fn is_foreign_page(table: &MqttConfig, headers: &HeaderMap) -> bool {
    let Some(origin) = headers.get(ORIGIN).map(|it| it.to_str().unwrap_or_default()) else { return false };
    let is_address = |host: &Authority| {
        host.host() == "localhost" || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let host =
        headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()).filter(is_address);
    let is_own = host.is_some_and(|host| origin.split_once("://").is_some_and(|(_, rest)| host == rest));
    !is_own && !table.allow_origins.iter().any(|it| it.trim_end_matches('/').eq_ignore_ascii_case(origin))
}
