//! Running gpuyard on a server, through the user's own `ssh`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use gpuyard_agent::formats::config::ServerName;
use gpuyard_core::raw::Raw;
use gpuyard_core::text::digest;
use serde::{Deserialize, Serialize};

/// `ssh` exits with this when the failure is its own.
pub const LINK_FAILED: i32 = 255;
/// As a shell reports SIGHUP.
pub const HUNG_UP: i32 = 129;
/// Set for a command that only watches: how many milliseconds ago its caller began to, over this link or an earlier one.
pub const WATCHED_FOR: &str = "GPUYARD_WATCHED_MS";
/// Printed just before gpuyard starts, since a shell's start-up files may print things too.
pub const MARK: &str = "<gpuyard>\n";

/// Has a login shell run [`IN_LOGIN`], away from our input and output while it reads its profile.
const LOG_IN: &str = r#"case $SHELL in */bash|*/zsh|*/ksh) login=$SHELL;; *) login=sh;; esac; exec "$login" -lc "$0" gpuyard "$PATH" "$@" 7<&0 8>&1 9>&2 </dev/null >/dev/null 2>&1"#;
/// Its arguments are the earlier PATH, the mark, three folders of which it takes the first that it can, and gpuyard's own.
const IN_LOGIN: &str = concat!(
    r#"exec <&7 >&8 2>&9 7<&- 8>&- 9>&-; case :$PATH: in *:"$1":*) ;; *) PATH=$PATH:$1;; esac; "#,
    r#"command -v gpuyard >/dev/null || PATH=$PATH:$HOME/.local/bin:$HOME/.cargo/bin; "#,
    r#"{ cd "$3" || cd "$HOME/$4" || cd "$5"; } 2>/dev/null || { printf "gpuyard: there is no folder %s there" "$3" >&2; echo >&2; exit 1; }; "#,
    r#"[ -z "$2" ] || echo "$2"; shift 5; exec gpuyard "$@""#
);

pub struct Server {
    /// `None` for this machine, when it wasn't named.
    pub name: Option<ServerName>,
    /// Empty for this machine.
    ssh: Vec<String>,
    socket: OnceLock<Option<PathBuf>>,
}

/// A folder, as another machine may have it: at the same path, or at the same place in the user's home.
#[derive(Clone, Serialize, Deserialize)]
pub struct Folder {
    pub path: Raw,
    pub in_home: Option<Raw>,
}

#[derive(Default, Clone)]
pub struct Session {
    pub folder: Option<Folder>,
    pub needs_folder: bool,
    pub has_terminal: bool,
    /// For a terminal that is given no input, and so can't be measured by `ssh`.
    pub columns: Option<u16>,
    /// The command then ends with its link.
    pub watched_for: Option<Duration>,
    pub is_marked: bool,
    /// Nobody is there to answer a question of `ssh`'s.
    pub is_unattended: bool,
    /// The shared connection may be the one that has failed.
    pub is_separate: bool,
}

impl Folder {
    pub fn of(path: &Path) -> Self {
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let in_home = home.and_then(|home| Some(path.strip_prefix(home).ok()?.to_owned().into()));
        Self { path: path.to_owned().into(), in_home }
    }
}

impl Server {
    pub fn here() -> Self {
        Self { name: None, ssh: Vec::new(), socket: OnceLock::new() }
    }

    /// A config in a shared home names the machine that it is read on too.
    pub fn new(name: ServerName, ssh: &[String]) -> Self {
        let ssh = if name.to_string() == gpuyard_probe::host::name() {
            Vec::new()
        } else {
            ssh.iter().map(|word| with_home(word)).collect()
        };
        Self { name: Some(name), ssh, socket: OnceLock::new() }
    }

    pub fn label(&self) -> String {
        self.name.as_ref().map_or_else(gpuyard_probe::host::name, ServerName::to_string)
    }

    pub fn is_here(&self) -> bool {
        self.ssh.is_empty()
    }

    pub fn command(&self, words: &[impl AsRef<OsStr>], session: &Session) -> anyhow::Result<Command> {
        let [program, arguments @ ..] = &self.ssh[..] else {
            let mut command = Command::new(std::env::current_exe().context("can't find this program")?);
            command.args(words);
            return Ok(command);
        };
        let mut options = vec![format!("RequestTTY={}", if session.has_terminal { "force" } else { "no" })];
        if session.has_terminal {
            options.push("LogLevel=ERROR".to_owned());
        }
        if session.is_unattended {
            options.push("BatchMode=yes".to_owned());
        }
        // With a socket of the user's own, all is as they have set it.
        if session.is_separate {
            options.extend(["ControlPath=none", "ConnectTimeout=10"].map(str::to_owned));
        } else if let Some(socket) = self.socket() {
            options.push(format!("ControlPath={}-%C", socket.display()));
            let sharing =
                ["ControlMaster=auto", "ControlPersist=10m", "ConnectTimeout=20", "ServerAliveInterval=15"];
            options.extend(sharing.map(str::to_owned));
        }
        let mut command = Command::new(program);
        command.args(arguments).args(options.iter().flat_map(|option| ["-o", option]));
        command.arg(self.label()).arg(remote_line(words, session));
        Ok(command)
    }

    /// Whether `ssh` would have to open our shared connection first.
    pub fn has_yet_to_connect(&self) -> bool {
        self.socket().is_some_and(|socket| !exists(socket))
    }

    /// The start of the path of our shared connection. `None` if the user shares theirs already, or it can't be known.
    fn socket(&self) -> Option<&PathBuf> {
        let find = || {
            let [program, arguments @ ..] = &self.ssh[..] else { return None };
            let (name, home) = (self.label(), std::env::var("HOME").unwrap_or_default());
            let socket =
                private_folder()?.join(format!("{:08x}", digest(&[&self.ssh.join(" "), &name, &home])));
            if exists(&socket) {
                return Some(socket);
            }
            let mut query = Command::new(program);
            let settings =
                query.args(arguments).args(["-G", &name]).stdin(Stdio::null()).output().ok()?.stdout;
            let settings = String::from_utf8_lossy(&settings);
            let has = |name: &str| settings.lines().any(|line| line.starts_with(name));
            (has("controlmaster ") && !has("controlpath ")).then_some(socket)
        };
        self.socket.get_or_init(find).as_ref()
    }
}

fn with_home(word: &str) -> String {
    match word.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest).to_string_lossy().into_owned(),
        None => word.to_owned(),
    }
}

/// `ssh` ends the name with a digest of the host, port and user that it has resolved.
fn exists(socket: &Path) -> bool {
    let mut entries =
        socket.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().as_os_str().as_bytes().starts_with(socket.as_os_str().as_bytes()))
}

/// A socket's path must be short, and whoever can reach it is logged in.
fn private_folder() -> Option<PathBuf> {
    let uid = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/tmp/gpuyard-ssh-{uid}"));
    _ = DirBuilder::new().mode(0o700).create(&folder);
    let found = folder.symlink_metadata().ok()?;
    (found.is_dir() && found.uid() == uid && found.mode() & 0o077 == 0).then_some(folder)
}

fn remote_line(words: &[impl AsRef<OsStr>], session: &Session) -> OsString {
    // No folder has this name.
    let nowhere = OsStr::new("/dev/null/");
    let folders = match &session.folder {
        Some(Folder { path, in_home }) => [
            path.as_os_str(),
            in_home.as_ref().map_or(nowhere, Raw::as_os_str),
            if session.needs_folder { nowhere } else { ".".as_ref() },
        ],
        None => [".".as_ref(); 3],
    };
    let mut script = LOG_IN.to_owned();
    if let Some(columns) = session.columns {
        script.insert_str(0, &format!("stty cols {columns} rows 24 -onlcr; "));
    }
    if let Some(time) = session.watched_for {
        script.insert_str(0, &format!("export {WATCHED_FOR}={}; ", time.as_millis()));
    }
    let start =
        ["sh", "-c", &script, IN_LOGIN, if session.is_marked { MARK.trim_end() } else { "" }].map(OsStr::new);
    let all = start.into_iter().chain(folders).chain(words.iter().map(AsRef::as_ref));
    OsString::from_vec(all.map(quoted).collect::<Vec<_>>().join(&b' '))
}

/// The server hands the line to the user's shell. This form means the same to sh, csh and fish, though csh refuses a newline.
fn quoted(word: &OsStr) -> Vec<u8> {
    let mut text = vec![b'\''];
    for byte in word.as_bytes() {
        match byte {
            b'\'' | b'\\' | b'!' => text.extend([b'\'', b'\\', *byte, b'\'']),
            _ => text.push(*byte),
        }
    }
    text.push(b'\'');
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_every_byte_back() {
        let word: Vec<u8> = (1..=255).chain(*b"'' \\\\ $(x) `x` !! \n").collect();
        let line = [&b"printf %s "[..], &quoted(OsStr::from_bytes(&word))].concat();
        for shell in ["sh", "bash"] {
            assert_eq!(
                Command::new(shell).arg("-c").arg(OsStr::from_bytes(&line)).output().unwrap().stdout,
                word
            );
        }
    }
}
