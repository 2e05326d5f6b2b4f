//! The HTTP/1.1 server of the HTTP API and deferred HTTP, with limits on connections, request heads and slow clients.

use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutStream;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::half_close::{HalfClosable, Phase, Progress};
use crate::door::propagate_panic;

/// The most bytes in a request's line and headers. A larger head gets 431, as does one with more than 100 headers.
const HEAD_BYTES: usize = 64 << 10;

/// How long a request in progress may continue once the door closes. Long polls and streams are then cut off.
const LAST_REQUEST: Duration = Duration::from_millis(500);

/// How long further input is read and discarded after the last response. Closing with unread bytes resets the
/// connection, and a client that writes before it reads would never see why it was refused.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) tls: Option<TlsAcceptor>,
    pub(crate) connections: usize,
    /// How long a client may take over its handshake or a request's head, stay idle, or leave a response unread.
    pub(crate) timeout: Duration,
}

impl Server {
    pub(crate) async fn serve(self, listener: TcpListener, routes: Router, stop: CancellationToken) {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                Some(ended) = connections.join_next() => propagate_panic(ended),
                accepted = listener.accept(), if connections.len() < self.connections => match accepted {
                    Ok((socket, _)) => {
                        connections.spawn(self.clone().serve_connection(socket, routes.clone(), stop.clone()));
                    }
                    // The likely cause is a lack of file descriptors, which passes as other connections close.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
            }
        }
        drop(listener);
        let _ = timeout(LAST_REQUEST, connections.join_all()).await;
    }

    async fn serve_connection(self, socket: TcpStream, routes: Router, stop: CancellationToken) {
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(self.timeout));
        let socket = Box::pin(socket);
        let mut socket: Box<dyn Socket> = match &self.tls {
            Some(tls) => {
                let Ok(Ok(socket)) = timeout(self.timeout, tls.accept(socket)).await else { return };
                Box::new(socket)
            }
            None => Box::new(socket),
        };
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(self.timeout)
            .max_buf_size(HEAD_BYTES)
            .title_case_headers(true);
        let progress = Progress::default();
        let answer = service_fn(|request| {
            let (exchange, answer) = (progress.begin(), routes.clone().oneshot(request));
            async move {
                let Ok(response) = answer.await;
                let is_stream =
                    response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream");
                exchange.enter(if is_stream { Phase::Streaming } else { Phase::Responding });
                // The closure owns `exchange`, which keeps it alive until the body has been written.
                let holding = move |error| (&exchange, error).1;
                Ok::<_, std::convert::Infallible>(response.map(|body| body.map_err(holding)))
            }
        });
        {
            let socket = TokioIo::new(HalfClosable::new(&mut socket, progress.clone()));
            let mut connection = pin!(builder.serve_connection(socket, answer));
            // Connection errors are ignored. They concern only this client, and hyper has answered it where it could.
            if stop.run_until_cancelled(&mut connection).await.is_none() {
                connection.as_mut().graceful_shutdown();
                return drop(connection.await);
            }
        }
        let linger = async { socket.shutdown().await.and(copy(&mut socket, &mut sink()).await) };
        stop.run_until_cancelled(timeout(LINGER, linger)).await;
    }
}

/// A connection, with or without TLS.
pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}
