//! Messages as lines of JSON, the one framing that all our sockets and pipes use.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    // Our messages have no map keys or paths that JSON can't hold.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

pub fn send(mut sink: impl Write, message: &impl Serialize) -> io::Result<()> {
    sink.write_all(&encode(message))
}

/// Bytes received and not yet understood.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    /// How much of `bytes` is known to hold no line end.
    searched: usize,
}

impl Inbox {
    /// Reads once. Returns whether the other end is still there.
    pub fn fill(&mut self, mut source: impl Read) -> bool {
        let mut chunk = [0; 16 * 1024];
        match source.read(&mut chunk) {
            Ok(count) => {
                self.bytes.extend_from_slice(&chunk[..count]);
                count > 0
            }
            Err(error) => matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted),
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn next_line(&mut self) -> Option<Vec<u8>> {
        let Some(end) = self.bytes[self.searched..].iter().position(|byte| *byte == b'\n') else {
            self.searched = self.bytes.len();
            return None;
        };
        let rest = self.bytes.split_off(std::mem::take(&mut self.searched) + end + 1);
        Some(std::mem::replace(&mut self.bytes, rest))
    }

    pub fn next_message<T: DeserializeOwned>(&mut self) -> Option<serde_json::Result<T>> {
        self.next_line().map(|line| serde_json::from_slice(&line))
    }
}
