//! `gpuyard web`: a page of the lab. It is a client like any other, with its user's rights and no more.

mod api;
mod board;
mod entry;

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use gpuyard_agent::formats::config::Address;
use gpuyard_agent::sys::http::{self, Limits};

use self::api::Site;
use self::entry::Entry;
use super::output;
use super::servers::Lab;
use super::servers::ssh::Server;

const USUAL_PORT: u16 = 9410;
/// A page holds a connection or two for as long as it is open. Cookies of other local programs make heads long.
const LIMITS: Limits = Limits { clients: 256, head: 64 << 10, exchange: Duration::MAX };
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/common.js", SCRIPT, include_str!("page/common.js")),
    ("/page/gpus.js", SCRIPT, include_str!("page/gpus.js")),
    ("/page/timeline.js", SCRIPT, include_str!("page/timeline.js")),
    ("/page/jobs.js", SCRIPT, include_str!("page/jobs.js")),
    ("/page/job.js", SCRIPT, include_str!("page/job.js")),
    ("/page/usage.js", SCRIPT, include_str!("page/usage.js")),
];

const HELP: &str = "\
Examples:
  gpuyard web
  gpuyard web --read-only --listen :8080

It shows this machine, and the servers that the config names. Open the address that it prints, which has a token.";

#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Web {
    /// A port on this machine alone, or an address such as :8080 for every interface [default: 9410, or any that is free]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Address>,
    /// For the whole lab: no token, no changes, and only what any user may see
    #[arg(long)]
    read_only: bool,
}

impl Web {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let mut servers = Lab::load()?.named();
        if !servers.iter().any(|server| server.is_here()) {
            servers.insert(0, Arc::new(Server::here()));
        }
        self.serve(servers)
    }

    pub fn serve(self, servers: Vec<Arc<Server>>) -> anyhow::Result<ExitCode> {
        let listener = self.bind()?;
        let address = listener.local_addr()?;
        let entry = Entry::new(self.read_only);
        output::line(entry.link(address))?;
        if !address.ip().is_loopback() && !self.read_only {
            output::notice(
                "the token crosses the network unencrypted; prefer the default address, and `ssh -L`",
            );
        } else if address.ip().is_loopback() && std::env::var_os("SSH_CONNECTION").is_some() {
            let (port, host) = (address.port(), gpuyard_probe::host::name());
            output::notice(&format!(
                "to open it from your own machine, first run `ssh -L {port}:localhost:{port} {host}` there"
            ));
        }

        let mut router = api::routes(Site::start(servers, self.read_only)?);
        for (path, kind, text) in FILES {
            router = router.route(path, get(async move || ([(CONTENT_TYPE, kind)], text)));
        }
        let router = router.layer(axum::middleware::from_fn_with_state(Arc::new(entry), entry::check));
        listener.set_nonblocking(true)?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            http::serve(tokio::net::TcpListener::from_std(listener)?, router, LIMITS).await;
            Ok(ExitCode::SUCCESS)
        })
    }

    fn bind(&self) -> anyhow::Result<TcpListener> {
        if let Some(Address(address)) = self.listen {
            return TcpListener::bind(address)
                .map_err(|cause| gpuyard_agent::Error::Listen { address, cause }.into());
        }
        // A colleague may have the usual one.
        TcpListener::bind(&[USUAL_PORT, 0].map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))[..])
            .context("can't listen on this machine")
    }
}
