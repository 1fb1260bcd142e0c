//! Which requests are let in.
//!
//! The token is never a cookie, since a browser would send that to a colleague's program on another port too.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

const POLICY: &str = "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'";

pub struct Entry {
    /// `None` if the page is read-only.
    token: Option<String>,
    host: String,
}

impl Entry {
    pub fn new(is_read_only: bool) -> Self {
        Self {
            token: (!is_read_only).then(|| uuid::Uuid::new_v4().simple().to_string()),
            host: gpuyard_probe::host::name(),
        }
    }

    pub fn link(&self, address: SocketAddr) -> String {
        let place = if address.ip().is_unspecified() {
            format!("{}:{}", self.host, address.port())
        } else {
            address.to_string()
        };
        format!(
            "http://{place}/{}",
            self.token.as_ref().map(|token| format!("?token={token}")).unwrap_or_default()
        )
    }

    /// Any other name may be one that a hostile site has pointed at this machine.
    fn is_own_name(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        let own = ["localhost", &self.host, self.host.split('.').next().unwrap_or_default()];
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || own.iter().any(|own| own.eq_ignore_ascii_case(name))
    }

    fn refusal(&self, request: &Request) -> Option<(StatusCode, &'static str)> {
        let field = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let Some(host) = field("host").filter(|host| self.is_own_name(host)) else {
            return Some((
                StatusCode::FORBIDDEN,
                "this page answers only to localhost, this machine's name or its address\n",
            ));
        };
        // A link on another site may lead to the page, but nothing there may use it.
        let is_link = request.uri().path() == "/" && field("sec-fetch-dest") == Some("document");
        if field("origin")
            .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, place)| place != host))
            || (!is_link
                && field("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site)))
        {
            return Some((StatusCode::FORBIDDEN, "requests from another site are refused\n"));
        }
        let token = self.token.as_ref().filter(|_| !request.uri().path().starts_with("/page/"))?;
        let in_query =
            request.uri().query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("token="));
        let given = field("authorization")
            .and_then(|value| value.strip_prefix("Bearer "))
            .or(in_query)
            .unwrap_or_default();
        // The time that this takes says nothing of where they differ.
        let difference =
            token.bytes().zip(given.bytes()).fold(0, |bits, (own, theirs)| bits | (own ^ theirs));
        (difference != 0 || given.len() != token.len()).then_some((
            StatusCode::UNAUTHORIZED,
            "open the address that `gpuyard web` has printed, with its token\n",
        ))
    }
}

pub async fn check(State(entry): State<Arc<Entry>>, request: Request, next: Next) -> Response {
    let mut response = match entry.refusal(&request) {
        Some(refusal) => refusal.into_response(),
        None => next.run(request).await,
    };
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
