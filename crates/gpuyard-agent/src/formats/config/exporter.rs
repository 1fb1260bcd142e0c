//! The values of the exporter's settings.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

/// Where to listen. A bare port means this machine alone, and `:PORT` every interface, as for other exporters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let whole = match text.rsplit_once(':') {
            None => format!("127.0.0.1:{text}"),
            Some(("", port)) => format!("0.0.0.0:{port}"),
            Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
            Some(_) => text.to_owned(),
        };
        whole.parse().map(Self).map_err(
            |_| "an address is written like 127.0.0.1:9400, [::1]:9400, or :9400 for every interface",
        )
    }
}

/// dcgm-exporter has called its label for the host's name both `Hostname` and `hostname`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct HostLabel {
    is_lower_case: bool,
}

impl FromStr for HostLabel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = ["Hostname", "hostname"].contains(&text);
        known.then(|| Self { is_lower_case: text == "hostname" }).ok_or("it must be Hostname or hostname")
    }
}

impl fmt::Display for HostLabel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(if self.is_lower_case { "hostname" } else { "Hostname" })
    }
}
