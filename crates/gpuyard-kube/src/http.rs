//! Serving HTTP, for the extender, the webhook and their metrics.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::Error;

/// The largest pod, and the names of 50,000 nodes.
const LARGEST_REQUEST: usize = 8 << 20;
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);

pub type Answer = Result<Response, (StatusCode, String)>;

pub fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, (StatusCode, String)> {
    serde_json::from_slice(body)
        .map_err(|error| (StatusCode::BAD_REQUEST, format!("the request is malformed: {error}\n")))
}

pub fn json(answer: impl Serialize) -> Answer {
    let body = serde_json::to_vec(&answer)
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// From `tls.crt` and `tls.key`, as a Secret of Kubernetes has them.
pub fn certificate(folder: &Path) -> Result<TlsAcceptor, Error> {
    let load = || -> Result<ServerConfig, Box<dyn std::error::Error>> {
        let chain = CertificateDer::pem_file_iter(folder.join("tls.crt"))?.collect::<Result<_, _>>()?;
        let key = PrivateKeyDer::from_pem_file(folder.join("tls.key"))?;
        #[allow(
            deprecated,
            reason = "it lacks post-quantum algorithms, but the Kubernetes client brings it anyway"
        )]
        let builder = ServerConfig::builder_with_provider(crypto::ring::default_provider().into());
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?)
    };
    let config =
        load().map_err(|error| Error::Certificate { folder: folder.to_owned(), cause: error.to_string() })?;
    Ok(Arc::new(config).into())
}

pub async fn listen(address: SocketAddr) -> Result<TcpListener, Error> {
    let failed = |cause| Error::Listen { address: address.to_string(), cause };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!("serving {}", listener.local_addr().map_err(failed)?);
    Ok(listener)
}

/// It never returns.
pub async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    let service = TowerToHyperService::new(routes.layer(DefaultBodyLimit::max(LARGEST_REQUEST)));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // It is out of descriptors.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        _ = stream.set_nodelay(true);
        let (service, tls) = (service.clone(), tls.clone());
        tokio::spawn(async move {
            let builder = hyper::server::conn::http1::Builder::new();
            match tls {
                None => _ = builder.serve_connection(TokioIo::new(stream), service).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_WITHIN, tls.accept(stream)).await {
                        _ = builder.serve_connection(TokioIo::new(stream), service).await;
                    }
                }
            }
        });
    }
}
