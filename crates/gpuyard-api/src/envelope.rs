//! What goes around a request and a reply: the versions that each side speaks, and the request's id.
//!
//! A daemon outlives an upgrade, and so do `run` and the shims, so either side may be the older one.

use gpuyard_core::rejection::{ErrorCode, Rejection};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::library_path::LibraryPath;
use crate::lines;
use crate::protocol::{ID_VERSION, NEWEST_VERSION, OLDEST_VERSION, Reply, Request};

#[derive(Serialize, Deserialize)]
pub struct Envelope<T = Request> {
    /// The oldest version in which the request means the same. The first release serves only its own number.
    pub version: u32,
    /// The newest version that the client speaks, if that is not `version`.
    #[serde(default)]
    pub newest: Option<u32>,
    /// Chosen by the client, and repeated in each reply to this request.
    #[serde(default)]
    pub id: Option<u64>,
    /// A connection broke after this was first sent.
    #[serde(default)]
    pub again: bool,
    /// The client's, in case the daemon has not found the driver.
    #[serde(default)]
    pub library_path: Option<LibraryPath>,
    pub request: T,
}

impl<T> Envelope<T> {
    fn responder(&self) -> Responder {
        Responder { id: self.id, version: self.newest.unwrap_or(self.version).min(NEWEST_VERSION) }
    }
}

impl Envelope {
    /// Reads a client's line, and settles on the highest version that both sides speak.
    pub fn parse(line: &[u8]) -> Result<(Responder, Self), (Responder, Rejection)> {
        let error = match serde_json::from_slice::<Self>(line) {
            Ok(envelope) => {
                let responder = envelope.responder();
                let has_common_version = responder.version >= envelope.version.max(OLDEST_VERSION);
                // Any client must be able to find a daemon and replace it.
                if has_common_version || matches!(envelope.request, Request::Status | Request::Stop) {
                    return Ok((responder, envelope));
                }
                return Err((responder, unsupported()));
            }
            Err(error) => error,
        };
        match serde_json::from_slice::<Envelope<IgnoredAny>>(line) {
            Ok(envelope) => Err((envelope.responder(), unsupported())),
            Err(_) => Err((
                Responder::default(),
                Rejection::new(ErrorCode::Invalid, format!("the request is malformed: {error}")),
            )),
        }
    }
}

fn unsupported() -> Rejection {
    let ours = env!("CARGO_PKG_VERSION");
    Rejection::new(
        ErrorCode::UnsupportedVersion,
        format!(
            "the daemon is gpuyard {ours}, and doesn't know this request; `gpuyard daemon stop` replaces it, and leaves jobs running"
        ),
    )
}

/// Writes the replies to one request in the form that its client understands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Responder {
    pub id: Option<u64>,
    pub version: u32,
}

/// For a client that has not said what it speaks. Every client understands the oldest form.
impl Default for Responder {
    fn default() -> Self {
        Self { id: None, version: OLDEST_VERSION }
    }
}

impl Responder {
    /// Gives one line. A refusal may be passed in any of its forms.
    pub fn encode(&self, reply: &Reply) -> Vec<u8> {
        if self.version < ID_VERSION {
            return match reply {
                Reply::Error(Rejection { code: ErrorCode::Busy, message }) => {
                    lines::encode(&Reply::Busy(message.clone()))
                }
                Reply::Error(rejection) => lines::encode(&Reply::Refused(rejection.message.clone())),
                reply => lines::encode(reply),
            };
        }
        let reply = match reply {
            Reply::Busy(message) => &Reply::Error(Rejection::new(ErrorCode::Busy, message)),
            Reply::Refused(message) => &Reply::Error(Rejection::new(ErrorCode::Unknown, message)),
            reply => reply,
        };
        lines::encode(&Response { id: self.id, reply })
    }
}

/// A reply, with the id of the request that it answers.
#[derive(Serialize, Deserialize)]
pub struct Response<T = Reply> {
    /// `None` if the request had none, or the daemon is too old to repeat it.
    pub id: Option<u64>,
    pub reply: T,
}

impl Response {
    /// Reads a daemon's line in either form. A refusal comes out as [`Reply::Busy`] if it is that, else as [`Reply::Error`].
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        let Self { id, reply } = match serde_json::from_slice(line) {
            Ok(response) => response,
            Err(_) => Self { id: None, reply: serde_json::from_slice(line)? },
        };
        let reply = match reply {
            Reply::Refused(message) => Reply::Error(Rejection::new(ErrorCode::Unknown, message)),
            Reply::Error(Rejection { code: ErrorCode::Busy, message }) => Reply::Busy(message),
            reply => reply,
        };
        Ok(Self { id, reply })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parsed(line: Value) -> (Responder, Result<(), ErrorCode>) {
        match Envelope::parse(line.to_string().as_bytes()) {
            Ok((responder, _)) => (responder, Ok(())),
            Err((responder, rejection)) => (responder, Err(rejection.code)),
        }
    }

    fn encoded(version: u32, reply: &Reply) -> Value {
        serde_json::from_slice(&Responder { id: Some(7), version }.encode(reply)).unwrap()
    }

    #[test]
    fn the_highest_common_version_is_spoken() {
        for (version, newest, spoken) in
            [(4, None, 4), (5, None, 5), (2, Some(5), 5), (4, Some(6), 6), (4, Some(99), NEWEST_VERSION)]
        {
            let line = json!({"version": version, "newest": newest, "id": 7, "request": "overview"});
            assert_eq!(parsed(line), (Responder { id: Some(7), version: spoken }, Ok(())));
        }
    }

    #[test]
    fn without_a_common_version_only_status_and_stop_are_served() {
        for (version, newest) in [(3, None), (1, Some(3)), (99, None), (98, Some(99)), (6, Some(4))] {
            let ask = |request| parsed(json!({"version": version, "newest": newest, "request": request})).1;
            assert_eq!(ask("overview"), Err(ErrorCode::UnsupportedVersion));
            assert_eq!([ask("status"), ask("stop")], [Ok(()); 2]);
        }
    }

    #[test]
    fn an_unknown_request_is_refused_under_its_id() {
        let line = json!({"version": 4, "newest": 99, "id": 7, "request": {"unheard_of": 1}});
        let responder = Responder { id: Some(7), version: NEWEST_VERSION };
        assert_eq!(parsed(line), (responder, Err(ErrorCode::UnsupportedVersion)));
    }

    #[test]
    fn a_malformed_line_is_refused_in_the_oldest_form() {
        assert_eq!(parsed(json!("hello")), (Responder::default(), Err(ErrorCode::Invalid)));
    }

    #[test]
    fn requests_keep_their_released_names() {
        for request in
            [json!("look"), json!("roster"), json!({"move": {"job": 1, "wish": "suspend", "ticket": 2}})]
        {
            let read: Request = serde_json::from_value(request.clone()).unwrap();
            assert_eq!(serde_json::to_value(read).unwrap(), request);
        }
    }

    #[test]
    fn older_clients_get_bare_replies() {
        let error = |code| Reply::Error(Rejection::new(code, "no"));
        for version in OLDEST_VERSION..ID_VERSION {
            assert_eq!(encoded(version, &Reply::Left(2)), json!({"left": 2}));
            assert_eq!(encoded(version, &error(ErrorCode::NotFound)), json!({"refused": "no"}));
            assert_eq!(encoded(version, &error(ErrorCode::Busy)), json!({"busy": "no"}));
        }
    }

    #[test]
    fn newer_clients_get_ids_and_codes() {
        assert_eq!(encoded(ID_VERSION, &Reply::Left(2)), json!({"id": 7, "reply": {"left": 2}}));
        for (reply, code) in [
            (Reply::Error(Rejection::new(ErrorCode::NotFound, "no")), "not_found"),
            (Reply::Busy("no".to_owned()), "busy"),
            (Reply::Refused("no".to_owned()), "unknown"),
        ] {
            let expected = json!({"id": 7, "reply": {"error": {"code": code, "message": "no"}}});
            assert_eq!(encoded(ID_VERSION, &reply), expected);
        }
    }

    #[test]
    fn a_client_reads_both_forms() {
        let read = |line: &str| {
            let response = Response::parse(line.as_bytes()).unwrap();
            (response.id, serde_json::to_value(response.reply).unwrap())
        };
        let unknown = json!({"error": {"code": "unknown", "message": "no"}});
        assert_eq!(read(r#""outgrown""#), (None, json!("outgrown")));
        assert_eq!(read(r#"{"reply": {"left": 2}, "id": 7}"#), (Some(7), json!({"left": 2})));
        assert_eq!(read(r#"{"refused": "no"}"#), (None, unknown.clone()));
        assert_eq!(
            read(r#"{"id": 7, "reply": {"error": {"code": "newer", "message": "no"}}}"#),
            (Some(7), unknown)
        );
        assert_eq!(
            read(r#"{"id": 7, "reply": {"error": {"code": "busy", "message": "no"}}}"#),
            (Some(7), json!({"busy": "no"}))
        );
        assert!(Response::parse(br#"{"id": 7, "reply": "unheard_of"}"#).is_err());
    }
}
