//! Serving HTTP so that no client, however slow or greedy, keeps another out. The exporter and `web` use it.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

/// For a request's head, however the client spreads its bytes.
pub const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    pub clients: usize,
    /// In bytes, and at least 8K.
    pub head: usize,
    /// For a request and its response together.
    pub exchange: Duration,
}

/// Each connection has one request.
pub async fn serve(listener: TcpListener, router: Router, limits: Limits) {
    let mut clients: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors. The listener stays readable, so without a pause this would spin.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() >= limits.clients
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        clients.push_back(tokio::spawn(tokio::time::timeout(
            limits.exchange,
            answer(stream, router.clone(), limits),
        )));
    }
}

async fn answer(mut stream: TcpStream, router: Router, limits: Limits) {
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(limits.exchange <= TIME_LIMIT).max_buf_size(limits.head);
    http.timer(TokioTimer::new()).header_read_timeout(TIME_LIMIT);
    _ = stream.set_nodelay(true);
    _ = http.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router)).await;
    // Closing with its bytes unread would reset the connection, and the client might lose our answer.
    _ = stream.shutdown().await;
    let (mut rest, mut nowhere) = (stream.take(16 * limits.head as u64), tokio::io::sink());
    _ = tokio::time::timeout(TIME_LIMIT, tokio::io::copy(&mut rest, &mut nowhere)).await;
}
