//! As much HTTP as a scrape needs: one request for each connection, all on one thread, none waited for.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

const LARGEST_REQUEST: usize = 8 << 10;
const MOST_HEADERS: usize = 64;
const MOST_CLIENTS: usize = 64;
/// For the whole exchange, however the client spreads its bytes over it.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct Response {
    status: u16,
    kind: &'static str,
    body: String,
}

impl Response {
    pub fn text(status: u16, line: &str) -> Self {
        Self {
            status,
            kind: "text/plain; charset=utf-8",
            body: format!("{}\n", gpuyard_core::text::printable(line)),
        }
    }

    pub fn metrics(body: String) -> Self {
        Self { status: 200, kind: "text/plain; version=0.0.4; charset=utf-8", body }
    }

    fn encode(self, with_body: bool) -> Vec<u8> {
        let Self { status, kind, body } = self;
        let reason = match status {
            200 => "OK",
            404 => "Not Found",
            405 => "Method Not Allowed",
            431 => "Request Header Fields Too Large",
            503 => "Service Unavailable",
            _ => "Bad Request",
        };
        let head = format!(
            "HTTP/1.1 {status} {reason}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
             X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
            body.len()
        );
        [head.as_bytes(), if with_body { body.as_bytes() } else { &[] }].concat()
    }
}

enum Stage {
    Reading(Vec<u8>),
    Writing(Vec<u8>, usize),
    /// Closing with its bytes unread would reset the connection, and the client might lose our answer. So many more
    /// are put up with.
    Draining(usize),
}

struct Client {
    stream: TcpStream,
    until: Instant,
    stage: Stage,
}

/// Returns once `stop` can be read.
pub fn serve(listener: &TcpListener, stop: &UnixStream, route: impl Fn(&str) -> Response) {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let interest = |client: &Client| {
            if matches!(client.stage, Stage::Writing(..)) { PollFlags::OUT } else { PollFlags::IN }
        };
        let mut polled = vec![PollFd::new(stop, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        polled.extend(clients.iter().map(|client| PollFd::new(&client.stream, interest(client))));
        let left = clients.first().map(|oldest| oldest.until.saturating_duration_since(Instant::now()));
        _ = rustix::event::poll(&mut polled, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
        let mut ready = polled.iter().map(|file| !file.revents().is_empty()).collect::<Vec<_>>().into_iter();
        let (must_stop, has_caller) = (ready.next() == Some(true), ready.next() == Some(true));
        if must_stop {
            return;
        }
        clients.retain_mut(|client| {
            (ready.next() != Some(true) || client.advance(&route)) && client.until > Instant::now()
        });
        if has_caller {
            accept(listener, &mut clients, &route);
        }
    }
}

fn accept(listener: &TcpListener, clients: &mut Vec<Client>, route: &impl Fn(&str) -> Response) {
    match listener.accept().and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream)) {
        Ok(stream) => {
            let mut client =
                Client { stream, until: Instant::now() + TIME_LIMIT, stage: Stage::Reading(Vec::new()) };
            if client.advance(route) {
                // Idle connections must not keep a scraper out, so the oldest gives way.
                clients.drain(..clients.len().saturating_sub(MOST_CLIENTS - 1));
                clients.push(client);
            }
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        // Out of descriptors. The listener stays readable, so without a pause this would spin.
        Err(_) => std::thread::sleep(Duration::from_millis(10)),
    }
}

impl Client {
    /// Does what can be done without waiting. Returns whether there is more to do.
    fn advance(&mut self, route: &impl Fn(&str) -> Response) -> bool {
        let mut chunk = [0; 4096];
        loop {
            let moved = match &self.stage {
                Stage::Writing(bytes, sent) => self.stream.write(&bytes[*sent..]),
                Stage::Reading(_) | Stage::Draining(_) => self.stream.read(&mut chunk),
            };
            match (moved, &mut self.stage) {
                (Ok(0), _) => return false,
                (Err(error), _) => {
                    return matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
                }
                (Ok(count), Stage::Reading(request)) => {
                    request.extend(&chunk[..count]);
                    if let Some(bytes) = answer(request, route) {
                        self.stage = Stage::Writing(bytes, 0);
                    }
                }
                (Ok(count), Stage::Writing(bytes, sent)) if *sent + count < bytes.len() => *sent += count,
                (Ok(_), Stage::Writing(..)) => {
                    _ = self.stream.shutdown(Shutdown::Write);
                    self.stage = Stage::Draining(16 * LARGEST_REQUEST);
                }
                (Ok(count), Stage::Draining(room)) if count < *room => *room -= count,
                (Ok(_), Stage::Draining(_)) => return false,
            }
        }
    }
}

/// `None` until the request is whole.
fn answer(bytes: &[u8], route: &impl Fn(&str) -> Response) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let response = match (request.parse(&bytes[..bytes.len().min(LARGEST_REQUEST)]), request.method) {
        (Ok(httparse::Status::Partial), _) if bytes.len() < LARGEST_REQUEST => return None,
        (Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders), _) => Response::text(
            431,
            &format!("a request is limited to {LARGEST_REQUEST} bytes and {MOST_HEADERS} headers"),
        ),
        (Err(error), _) => {
            Response::text(400, &format!("this is plain HTTP, and the request is not: {error}"))
        }
        (Ok(_), Some("GET" | "HEAD")) => {
            route(request.path.and_then(|path| path.split('?').next()).unwrap_or("/"))
        }
        (Ok(_), _) => Response::text(405, "only GET and HEAD are served"),
    };
    Some(response.encode(request.method != Some("HEAD")))
}
