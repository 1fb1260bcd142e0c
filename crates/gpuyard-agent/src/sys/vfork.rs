//! Starting a job's first process without copying the shim's memory.
//!
//! The standard library forks whenever a child has to prepare itself. Here the child borrows the shim's memory until
//! its `exec`, as in `posix_spawn`, while the shim waits.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, OsString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, PipeWriter, Read};
use std::os::unix::ffi::OsStrExt;

use gpuyard_api::invocation::Attributes;
use gpuyard_core::policy::outcome::OWN_FAILURE;
use gpuyard_core::raw::Raw;
use nix::sys::signal::SigSet;
use rustix::process::{Pid, WaitOptions};

use crate::sys::os;

/// What starting a process gives when the kernel won't have it in its cgroup.
pub const NOT_ADMITTED: i32 = libc::ENOTRECOVERABLE;
/// `execvp` needs room for a path on top of our own frames, and for a copy of the arguments if it runs a script.
const STACK_BYTES: usize = 64 << 10;

unsafe extern "C" {
    static mut environ: *const *const c_char;
}

pub struct JobProcess<'a> {
    pub argv: &'a [Raw],
    pub variables: BTreeMap<OsString, OsString>,
    /// Its standard input, and the file for both its outputs. Without these it has the shim's.
    pub streams: Option<(File, File)>,
    /// It takes these on as far as it may, and gets a session of its own, so that its `kill 0` can't reach the shim.
    pub attributes: Option<&'a Attributes>,
    pub cpus: Vec<u32>,
    /// Such a process gets a copy of the shim's memory after all. The kernel won't kill one that borrows it, so a limit
    /// too small for `exec` would look like a shortage on the host.
    pub has_ram_limit: bool,
}

/// What the child shares with the shim.
struct Start<'a> {
    process: &'a JobProcess<'a>,
    cgroup_procs_files: &'a [File],
    program: *const c_char,
    argv: *const *const c_char,
    /// It closes at `exec`, and otherwise gets the error's number.
    errors: PipeWriter,
}

impl JobProcess<'_> {
    /// Starts it in the cgroups that the files belong to, and gives its pid. This process must have one thread.
    pub fn spawn(&self, cgroup_procs_files: &[File]) -> io::Result<u32> {
        let words = self.argv.iter().map(|word| CString::new(word.as_os_str().as_bytes()));
        let words = words.collect::<Result<Vec<_>, _>>()?;
        let entries = self
            .variables
            .iter()
            .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()))
            .collect::<Result<Vec<_>, _>>()?;
        let program = words.first().ok_or(io::ErrorKind::InvalidInput)?.as_ptr();
        let argv = pointers_to(&words);
        let variables = pointers_to(&entries);
        let (mut errors, writer) = io::pipe()?;
        let start = Start { process: self, cgroup_procs_files, program, argv: argv.as_ptr(), errors: writer };
        let sharing = if self.has_ram_limit { 0 } else { libc::CLONE_VM };
        // The type gives the alignment that a stack needs.
        let mut stack =
            Vec::<u128>::with_capacity((STACK_BYTES + size_of_val(&argv[..])) / size_of::<u128>());
        let stack_top = stack.spare_capacity_mut().as_mut_ptr_range().end;

        // SAFETY: the one thread is suspended until the child has called `exec` or exited, so the stack, `start` and
        // the strings outlive the child's use of them, and nothing else sees the borrowed `environ`. That is set so
        // that `execvp` searches the job's `PATH`.
        let pid = unsafe {
            let own_variables = environ;
            environ = variables.as_ptr();
            let flags = sharing | libc::CLONE_VFORK | libc::SIGCHLD;
            let pid = libc::clone(run_child, stack_top.cast(), flags, (&raw const start).cast_mut().cast());
            environ = own_variables;
            pid
        };
        if pid < 0 {
            return Err(io::Error::last_os_error());
        }
        drop(start);
        let mut code = [0; size_of::<i32>()];
        if errors.read_exact(&mut code).is_err() {
            return Ok(pid as u32);
        }
        _ = rustix::process::waitpid(Pid::from_raw(pid), WaitOptions::empty());
        Err(io::Error::from_raw_os_error(i32::from_ne_bytes(code)))
    }

    /// This runs in the child, which a signal can kill at any point. So it must not allocate, or take a lock.
    fn prepare(&self, cgroup_procs_files: &[File]) -> io::Result<()> {
        if let Some((input, output)) = &self.streams {
            rustix::stdio::dup2_stdin(input)?;
            rustix::stdio::dup2_stdout(output)?;
            rustix::stdio::dup2_stderr(output)?;
        }
        if let Some(attributes) = self.attributes {
            os::take_on(attributes)?;
        }
        os::run_on(self.cpus.iter().map(|cpu| *cpu as usize));
        // Rust's runtime ignores it.
        os::restore_default(libc::SIGPIPE);
        SigSet::empty().thread_set_mask()?;
        for file in cgroup_procs_files {
            rustix::io::write(file, b"0").map_err(|_| io::Error::from_raw_os_error(NOT_ADMITTED))?;
        }
        Ok(())
    }
}

fn pointers_to(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

/// Returns, which ends the child, only if the program could not be run.
extern "C" fn run_child(start: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Start`, and is suspended while this runs.
    let start = unsafe { &*start.cast::<Start>() };
    let error = match start.process.prepare(start.cgroup_procs_files) {
        Ok(()) => {
            // SAFETY: these are a C string, and a list of them that ends in null.
            unsafe { libc::execvp(start.program, start.argv) };
            io::Error::last_os_error()
        }
        Err(error) => error,
    };
    _ = rustix::io::write(&start.errors, &error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
    OWN_FAILURE.into()
}
