//! An HTTP client for a site's HTTP ports, and a web server for its doors to call.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::Value;
use ureq::http::{HeaderMap, HeaderName, Request, Response};

use super::{Port, Site, WAIT_LIMIT, wait_until};

/// A complete HTTP request or response.
#[derive(Clone, Debug, Default)]
pub(crate) struct HttpMessage {
    /// A request's method and target, such as `GET /orders`.
    pub(crate) line: String,
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
}

impl HttpMessage {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Checks the response's status.
    #[track_caller]
    pub(crate) fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    /// Checks the response's status, and parses its body.
    #[track_caller]
    pub(crate) fn json(self, status: u16) -> Value {
        serde_json::from_slice(&self.is(status).body).unwrap()
    }

    /// Checks that the response is a problem document with this `status`, and that its detail contains `fragment`.
    #[track_caller]
    pub(crate) fn problem(self, status: u16, fragment: &str) -> Value {
        assert_eq!(
            self.header("content-type"),
            "application/problem+json",
            "{}: {}",
            self.status,
            self.text()
        );
        let problem = self.json(status);
        assert!(
            problem["status"] == status && problem["detail"].as_str().unwrap().contains(fragment),
            "{problem}"
        );
        problem
    }
}

/// An HTTP client for one reserved port, with headers that it adds to every request.
#[derive(Clone)]
pub(crate) struct Web {
    port: Arc<Port>,
    headers: Vec<(String, String)>,
}

impl Site {
    /// Enables the HTTP API from the next start, with the TOML `keys` in its table. Returns a client that has the API's
    /// token.
    pub(crate) fn serve_http(&self, keys: &str) -> Web {
        let (web, token) = (Web::reserve(), hex::encode(rand::random::<[u8; 16]>()));
        self.configure(&format!("[http]\nlisten = '{}'\n{keys}", web.address()));
        let mut options = fs::File::options();
        let file = std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600).write(true).create(true);
        writeln!(file.open(self.dir.join("http.token")).unwrap(), "{token}").unwrap();
        web.with_token(&token)
    }
}

impl Web {
    pub(crate) fn reserve() -> Self {
        Self { port: Arc::new(Port::reserve()), headers: Vec::new() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub(crate) fn with(&self, name: &str, value: &str) -> Self {
        let mut web = self.without(name);
        web.headers.push((name.into(), value.into()));
        web
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        Self {
            port: self.port.clone(),
            headers: self.headers.iter().filter(|it| it.0 != name).cloned().collect(),
        }
    }

    pub(crate) fn with_token(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    /// The raw text of a request's first line and headers, without the empty line that ends the headers.
    pub(crate) fn head(&self, line: &str) -> String {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{line} HTTP/1.1\r\nHost: test\r\n{headers}")
    }

    #[track_caller]
    fn start(&self, method: &str, target: &str, body: &[u8]) -> Response<ureq::Body> {
        let request = Request::builder().method(method).uri(format!("http://{}{target}", self.address()));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let config = ureq::config::Config::builder().http_status_as_error(false).max_redirects(0).proxy(None);
        let agent = config.timeout_global(Some(WAIT_LIMIT)).build().new_agent();
        match method {
            "GET" | "HEAD" | "DELETE" => agent.run(request.body(()).unwrap()).unwrap(),
            _ => agent.run(request.body(body).unwrap()).unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn request(&self, method: &str, target: &str, body: impl AsRef<[u8]>) -> HttpMessage {
        let (head, body) = self.start(method, target, body.as_ref()).into_parts();
        let mut response =
            HttpMessage { status: head.status.as_u16(), headers: head.headers, ..HttpMessage::default() };
        body.into_reader().read_to_end(&mut response.body).unwrap();
        response
    }

    #[track_caller]
    pub(crate) fn get(&self, target: &str) -> HttpMessage {
        self.request("GET", target, "")
    }

    #[track_caller]
    pub(crate) fn post(&self, target: &str, body: impl AsRef<[u8]>) -> HttpMessage {
        self.request("POST", target, body)
    }

    #[track_caller]
    pub(crate) fn events(&self, target: &str) -> Events {
        let response = self.start("GET", target, &[]);
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Events { lines: BufReader::new(response.into_body().into_reader()), last_id: String::new() }
    }
}

/// An iterator over the JSON data of server-sent events.
pub(crate) struct Events {
    lines: BufReader<ureq::BodyReader<'static>>,
    pub(crate) last_id: String,
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let mut lines = (&mut self.lines).lines().map_while(Result::ok).inspect(|line| {
            line.strip_prefix("id: ").into_iter().for_each(|id| self.last_id = id.into());
        });
        lines.find_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap()))
    }
}

/// Sends raw bytes to `address`, and returns everything that is received until the server closes the connection.
pub(crate) fn raw_exchange(address: SocketAddr, bytes: impl AsRef<[u8]>) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
    // The server may refuse the request and close the connection before the write is complete.
    let _ = socket.write_all(bytes.as_ref());
    let read = socket.read_to_end(&mut answer);
    assert!(
        !read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
        "the server did not close the connection"
    );
    String::from_utf8_lossy(&answer).into()
}

/// A web server that records its requests. It listens from [`start`](Self::start) until the test process exits.
pub(crate) struct WebServer {
    port: Port,
    requests: Arc<Mutex<Vec<HttpMessage>>>,
}

impl WebServer {
    pub(crate) fn reserve() -> Self {
        Self { port: Port::reserve(), requests: Arc::default() }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Starts serving. For each request `answer` returns a status, which further header lines may follow, and a body.
    /// If it returns `None`, the server closes the connection without a response.
    pub(crate) fn start(
        &self,
        answer: impl Fn(&HttpMessage) -> Option<(&'static str, Vec<u8>)> + Send + Sync + 'static,
    ) {
        // A listener that a test has just closed stays open in any child that another test has forked, until its `exec`.
        let mut listener = None;
        super::wait_until("the server's port is free", || {
            listener = TcpListener::bind(self.address()).ok();
            listener.is_some()
        });
        let (listener, requests) = (listener.unwrap(), self.requests.clone());
        let serve = Arc::new(move |mut socket: TcpStream| {
            let request = read_request(&socket)?;
            requests.lock().unwrap().push(request.clone());
            let (status, body) = answer(&request)?;
            let head =
                format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            socket.write_all(&[head.as_bytes(), &body].concat()).ok()
        });
        thread::spawn(move || {
            for (socket, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
                thread::spawn(move || serve(socket));
            }
        });
    }

    pub(crate) fn requests(&self) -> Vec<HttpMessage> {
        self.requests.lock().unwrap().clone()
    }

    /// Waits until the server has received at least `count` requests, and returns them all.
    #[track_caller]
    pub(crate) fn wait_for(&self, count: usize) -> Vec<HttpMessage> {
        wait_until(&format!("the web server has had {count} requests"), || {
            self.requests.lock().unwrap().len() >= count
        });
        self.requests()
    }
}

fn read_request(socket: &TcpStream) -> Option<HttpMessage> {
    let (mut reader, mut head) = (BufReader::new(socket), Vec::new());
    while !head.ends_with(b"\r\n\r\n") {
        reader.read_until(b'\n', &mut head).ok().filter(|&read| read > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head).unwrap();
    let header =
        |it: &httparse::Header| (it.name.parse::<HeaderName>().unwrap(), it.value.try_into().unwrap());
    let line = format!("{} {}", request.method?, request.path?);
    let mut message =
        HttpMessage { line, headers: request.headers.iter().map(header).collect(), ..HttpMessage::default() };
    message.body = vec![0; message.header("content-length").parse().unwrap_or(0)];
    reader.read_exact(&mut message.body).ok().map(|()| message)
}
