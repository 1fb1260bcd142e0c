//! The kubelet's gRPC APIs, which are generated from `proto/`, and the Unix sockets that carry them.

use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hyper::body::Incoming;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinHandle, JoinSet};
use tonic::body::Body;
use tower::util::BoxService;

use crate::connection::described;

macro_rules! generated {
    ($name:ident, $package:literal) => {
        #[allow(clippy::all, clippy::pedantic, clippy::restriction, dead_code, unused_qualifications)]
        pub mod $name {
            include!(concat!(env!("OUT_DIR"), "/", $package, ".rs"));
        }
    };
}
generated!(device_plugin, "v1beta1");
generated!(pod_resources, "v1");
generated!(registration, "pluginregistration");
generated!(dra, "k8s.io.kubelet.pkg.apis.dra.v1");

pub type Channel = BoxService<Request<Body>, Response<Incoming>, hyper::Error>;

pub async fn connect(socket: &Path) -> Result<Channel, String> {
    let stream = TokioIo::new(UnixStream::connect(socket).await.map_err(|error| error.to_string())?);
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream);
    let (mut sender, connection) = handshake.await.map_err(|error| described(&error))?;
    tokio::spawn(connection);
    Ok(BoxService::new(tower::service_fn(move |request| sender.send_request(request))))
}

/// It stops serving, and hangs up on the kubelet, when it is dropped.
pub struct Served {
    path: PathBuf,
    inode: u64,
    server: JoinHandle<()>,
}

impl Served {
    pub fn start<S>(path: PathBuf, service: S) -> Result<Self, String>
    where
        S: tower::Service<Request<Incoming>, Response = Response<Body>, Error = Infallible>
            + Clone
            + Send
            + 'static,
        S::Future: Send,
    {
        _ = std::fs::remove_file(&path);
        let listen = || std::io::Result::Ok((UnixListener::bind(&path)?, std::fs::metadata(&path)?.ino()));
        let (listener, inode) =
            listen().map_err(|error| format!("can't listen on {}: {error}", path.display()))?;
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                connections.spawn(
                    builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service.clone())),
                );
            }
        });
        Ok(Self { path, inode, server })
    }

    /// False once its socket has been deleted, as a device plugin's is by a kubelet that starts.
    pub fn is_reachable(&self) -> bool {
        !self.server.is_finished()
            && std::fs::metadata(&self.path).is_ok_and(|socket| socket.ino() == self.inode)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.server.abort();
    }
}
