//! The extender's routes. It authenticates nobody, which is why it serves only loopback.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Extender, Question, STARTING};
use crate::Error;

/// The largest pod, and the names of 50,000 nodes.
const LARGEST_REQUEST: usize = 8 << 20;

type Answer = Result<Vec<u8>, (StatusCode, String)>;

pub(super) async fn serve(address: SocketAddr, extender: Arc<Extender>) -> Result<(), Error> {
    let failed = |cause| Error::Listen { address: address.to_string(), cause };
    if !address.ip().is_loopback() {
        return Err(failed(std::io::Error::other(
            "whoever reaches the extender can bind pods, so it serves only loopback",
        )));
    }
    let listener = tokio::net::TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!("serving http://{}", listener.local_addr().map_err(failed)?);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        _ = stream.set_nodelay(true);
        let extender = extender.clone();
        let service = hyper::service::service_fn(move |request| respond(extender.clone(), request));
        tokio::spawn(
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
        );
    }
}

async fn respond(
    extender: Arc<Extender>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, kind, body) = match route(&extender, request).await {
        Ok(json) => (StatusCode::OK, "application/json", json),
        Err((status, text)) => (status, "text/plain; charset=utf-8", format!("{text}\n").into_bytes()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(hyper::header::CONTENT_TYPE, hyper::header::HeaderValue::from_static(kind));
    Ok(response)
}

async fn route(extender: &Extender, request: Request<Incoming>) -> Answer {
    let (head, body) = request.into_parts();
    match (head.method, head.uri.path()) {
        (Method::POST, "/filter") => json(extender.filter(&read::<Question>(body).await?)),
        (Method::POST, "/prioritize") => json(extender.prioritize(&read::<Question>(body).await?)),
        (Method::POST, "/bind") => json(extender.bind(read(body).await?).await),
        (Method::GET, "/readyz") if !extender.is_ready() => {
            Err((StatusCode::SERVICE_UNAVAILABLE, STARTING.to_owned()))
        }
        (Method::GET, "/healthz" | "/readyz") => json("ok"),
        _ => Err((
            StatusCode::NOT_FOUND,
            "POST to /filter, /prioritize or /bind, or GET /healthz or /readyz".to_owned(),
        )),
    }
}

async fn read<T: DeserializeOwned>(body: Incoming) -> Result<T, (StatusCode, String)> {
    let too_large =
        |_| (StatusCode::PAYLOAD_TOO_LARGE, format!("a request is limited to {}M", LARGEST_REQUEST >> 20));
    let bytes = Limited::new(body, LARGEST_REQUEST).collect().await.map_err(too_large)?.to_bytes();
    serde_json::from_slice(&bytes)
        .map_err(|error| (StatusCode::BAD_REQUEST, format!("the request is malformed: {error}")))
}

fn json(answer: impl Serialize) -> Answer {
    serde_json::to_vec(&answer).map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Whether the extender at `address` answers `path` well. The kubelet's own HTTP probes can't reach a pod's loopback.
pub fn probe(address: SocketAddr, path: &str) -> std::io::Result<bool> {
    let (mut stream, mut status) = (std::net::TcpStream::connect(address)?, [0; 12]);
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_exact(&mut status).map(|()| status.ends_with(b"200"))
}
