//! The system calls that need `unsafe`, and small wrappers for waiting.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use gpuyard_api::invocation::{Attributes, Limit};
use gpuyard_core::process::ProcessId;
use gpuyard_probe::process::ProcessIdExt;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::FdFlags;

use crate::sys::error::Doing;

const LAST_SIGNAL: i32 = 64;
/// From `RLIMIT_CPU` to `RLIMIT_RTTIME`.
const RESOURCES: std::ops::Range<u32> = 0..16;

pub fn this_process() -> crate::Result<ProcessId> {
    ProcessId::current().ok_or(io::ErrorKind::NotFound).doing("read /proc/self/stat")
}

/// Takes a descriptor that the parent left open for this process, and keeps it from children.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `fcntl` accepts any number, and fails unless it is open.
    if number <= 2 || unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    // SAFETY: it is open, and the shim takes each number once, before it opens anything of its own.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Lets the next child inherit `fd`. Only one thread of a process starts any, so no other child can get it by accident.
pub fn make_inheritable(fd: impl AsFd) -> io::Result<()> {
    Ok(rustix::io::fcntl_setfd(fd, FdFlags::empty())?)
}

pub fn restore_default(signal: i32) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// All that can be, with none left blocked, so that this process doesn't pass for one that handles them.
pub fn ignore_signals() {
    for signal in 1..=LAST_SIGNAL {
        // SAFETY: ignoring a signal runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    _ = SigSet::empty().thread_set_mask();
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: with no new action, `sigaction` only fills in the old one, which is plain data.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks `signals`, and gives a descriptor to read them from. What a child would inherit stays as it is.
pub fn catch(signals: impl IntoIterator<Item = Signal>) -> io::Result<SignalFd> {
    let set: SigSet = signals.into_iter().collect();
    set.thread_block()?;
    Ok(SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Has a blocked signal do to this process what it does by default. Returns if that is to stop, once resumed.
pub fn raise_with_default_action(signal: Signal) {
    let set = SigSet::from(signal);
    _ = nix::sys::signal::raise(signal);
    _ = set.thread_unblock();
    _ = set.thread_block();
}

pub fn ignores(number: i32) -> bool {
    Signal::try_from(number).is_ok_and(is_ignored)
}

/// Whether a shell waits for this process, with its terminal given over to us.
pub fn is_a_shells_foreground() -> bool {
    use nix::unistd::{getpgrp, getpid, getsid, tcgetpgrp};
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
        && getsid(None).is_ok_and(|session| session != getpid())
}

/// Makes `command` end when the thread that starts it does, and keeps the `shielded` signals from it until then.
pub fn end_with_this_thread(command: &mut Command, shielded: &[i32]) {
    use rustix::process::{Signal as Ending, set_parent_process_death_signal};
    let blocked: SigSet = shielded.iter().filter_map(|number| Signal::try_from(*number).ok()).collect();
    let ending = if blocked.contains(Signal::SIGTERM) { Ending::KILL } else { Ending::TERM };
    let prepare = move || {
        blocked.thread_block()?;
        Ok(set_parent_process_death_signal(Some(ending))?)
    };
    // SAFETY: the closure makes only async-signal-safe system calls.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `command` start as nobody's child, in a session of its own, with nothing of ours but its standard files.
pub fn detach(command: &mut Command) {
    let prepare = || {
        rustix::process::setsid()?;
        // SAFETY: this runs in a freshly forked child with one thread; the middle process only exits.
        match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            // SAFETY: as above.
            _ => unsafe { libc::_exit(0) },
        }
        for signal in 1..=LAST_SIGNAL {
            restore_default(signal);
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes only async-signal-safe system calls.
    unsafe { command.pre_exec(prepare) };
}

/// Which side of a fork this is.
pub enum Forked {
    Original,
    Copy,
}

/// Forks a process that is a child of this one's parent. This process must have one thread.
pub fn fork_sibling() -> io::Result<Forked> {
    let flags = (libc::CLONE_PARENT | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: with no new stack and nothing shared, this is `fork` without the C library's handlers. Those only put
    // right the locks that other threads held, and there are no other threads.
    match unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0_usize, 0_usize, 0_usize) } {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(Forked::Copy),
        _ => Ok(Forked::Original),
    }
}

/// Writes over this process's arguments, which `ps` shows. What doesn't fit is cut. This process must have one thread.
pub fn set_command_line(words: &[&str]) {
    unsafe extern "C" {
        /// The C library's pointer to the first argument.
        static program_invocation_name: *mut u8;
    }
    let room: usize = std::env::args_os().map(|word| word.len() + 1).sum();
    let mut line = words.join("\0").into_bytes();
    line.truncate(room.saturating_sub(1));
    line.resize(room, 0);
    // SAFETY: the kernel puts the arguments end to end in writable memory, which nothing borrows. The last byte stays
    // zero, so each argument is still a C string.
    unsafe { program_invocation_name.copy_from_nonoverlapping(line.as_ptr(), room) };
}

/// Closes all but the standard files. Only for the very start of a process, before anything owns a descriptor.
pub fn close_inherited_files() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|number| *number > 2) {
        // SAFETY: nothing owns them; the one that listed them is closed already, and only gives an error.
        unsafe { libc::close(number) };
    }
}

pub fn limit(resource: u32) -> Option<Limit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is the struct that the call fills.
    if unsafe { libc::getrlimit(resource as _, &mut limit) } != 0 {
        return None;
    }
    Some((resource, limit.rlim_cur, limit.rlim_max))
}

pub fn set_limit((resource, soft, hard): Limit) {
    // SAFETY: the call only reads the struct.
    unsafe { libc::setrlimit(resource as _, &libc::rlimit { rlim_cur: soft, rlim_max: hard }) };
}

/// A kernel without keyrings has none to leave.
pub fn join_new_keyring() {
    // SAFETY: with a null name the call reads no memory.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0_usize) };
}

pub fn limits() -> Vec<Limit> {
    RESOURCES.filter_map(limit).collect()
}

/// Makes `command` start as a job would, in a session of its own and with no signal blocked.
pub fn prepare_like_job(command: &mut Command, attributes: Attributes) {
    let prepare = move || {
        take_on(&attributes)?;
        run_on(attributes.cpus.iter().map(|cpu| *cpu as usize));
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes only async-signal-safe system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Starts a session, and takes on a submitter's attributes as far as this process may. It allocates nothing.
pub fn take_on(attributes: &Attributes) -> io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(attributes.umask));
    for &(resource, soft, hard) in &attributes.limits {
        // Only root may raise a hard limit. For anybody else the second call counts.
        set_limit((resource, soft, hard));
        let ceiling = limit(resource).map_or(hard, |(_, _, current)| hard.min(current));
        set_limit((resource, soft.min(ceiling), ceiling));
    }
    _ = rustix::process::setpriority_process(None, attributes.nice);
    Ok(())
}

/// Moves this process to those of `cpus` that it may use. With none, it stays where it is.
pub fn run_on(cpus: impl Iterator<Item = usize>) {
    let mut set = rustix::thread::CpuSet::new();
    for cpu in cpus.take_while(|cpu| *cpu < rustix::thread::CpuSet::MAX_CPU) {
        set.set(cpu);
    }
    _ = rustix::thread::sched_setaffinity(None, &set);
}

/// Waits until one of `files` can be read or has closed, and says which. All are false after a timeout.
pub fn readable<const N: usize>(files: [Option<BorrowedFd>; N], timeout: Option<Duration>) -> [bool; N] {
    let mut polled: Vec<_> = files.iter().flatten().map(|file| PollFd::new(file, PollFlags::IN)).collect();
    _ = rustix::event::poll(
        &mut polled,
        timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref(),
    );
    let mut answers = polled.iter().map(|file| !file.revents().is_empty());
    files.map(|file| file.is_some() && answers.next().unwrap_or(false))
}

/// A child that has ended, stopped or been resumed. It is left to be collected, so /proc still describes it.
pub fn changed_child() -> io::Result<Option<u32>> {
    let options = libc::WEXITED | libc::WSTOPPED | libc::WCONTINUED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: the struct is plain data. The call fills in a child's pid, or leaves it zero.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        if libc::waitid(libc::P_ALL, 0, &mut info, options) != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Some(info.si_pid() as u32).filter(|pid| *pid != 0))
    }
}

/// Gives the memory that has been freed back to the system, which glibc doesn't do by itself.
pub fn trim_memory() {
    // SAFETY: the call touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// How a process that is not our child has ended, as `wait` would put it. Linux tells from 6.15, once its parent has collected it.
pub fn wait_status(pidfd: BorrowedFd) -> Option<i32> {
    let wanted = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: the struct is plain data, and is the one that this request fills.
    unsafe {
        let mut info: libc::pidfd_info = std::mem::zeroed();
        info.mask = wanted;
        (libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0 && info.mask & wanted != 0)
            .then_some(info.exit_code)
    }
}

pub struct Peer {
    pub uid: u32,
    pub gid: u32,
    /// `None` if it is in a pid namespace that we can't see.
    pub pid: Option<u32>,
}

pub fn peer(socket: &std::os::unix::net::UnixStream) -> io::Result<Peer> {
    let peer = nix::sys::socket::getsockopt(socket, nix::sys::socket::sockopt::PeerCredentials)?;
    Ok(Peer { uid: peer.uid(), gid: peer.gid(), pid: u32::try_from(peer.pid()).ok().filter(|pid| *pid > 0) })
}

/// The supplementary groups that the peer had when it connected.
pub fn peer_groups(socket: &std::os::unix::net::UnixStream) -> io::Result<Vec<u32>> {
    let mut groups = vec![0_u32; 64];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes`, which is the buffer's size, and sets it to what all would take.
        let result = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut bytes,
            )
        };
        let error = io::Error::last_os_error();
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match result {
            0 => return Ok(groups),
            _ if error.raw_os_error() == Some(libc::ERANGE) => {}
            _ => return Err(error),
        }
    }
}

// From linux/bpf.h.
const CGROUP_DEVICE: u32 = 6;

/// Has a version 2 cgroup ask `program`, which is BPF, whenever a member opens a device. Programs above it still count.
pub fn filter_devices(cgroup: BorrowedFd, program: &[[u8; 8]]) -> io::Result<()> {
    const PROG_ATTACH: i32 = 8;
    const ALLOW_MULTI: u32 = 2;
    let loaded = load_device_filter(program)?;
    let attach = [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the array is the start of `bpf_attr`, whose rest the kernel takes as zero.
    match unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &raw const attach, size_of_val(&attach)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The same, but only for as long as the result is open. It needs Linux 5.7.
pub fn filter_devices_while_held(cgroup: BorrowedFd, program: &[[u8; 8]]) -> io::Result<OwnedFd> {
    const LINK_CREATE: i32 = 28;
    let loaded = load_device_filter(program)?;
    let link = [loaded.as_raw_fd() as u32, cgroup.as_raw_fd() as u32, CGROUP_DEVICE, 0];
    // SAFETY: the array is the start of `bpf_attr`, whose rest the kernel takes as zero.
    let made = unsafe { libc::syscall(libc::SYS_bpf, LINK_CREATE, &raw const link, size_of_val(&link)) };
    if made < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(made as RawFd) })
}

fn load_device_filter(program: &[[u8; 8]]) -> io::Result<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
    }

    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"".as_ptr() as u64,
    };
    // SAFETY: the struct is the start of `bpf_attr`, whose rest the kernel takes as zero, and its pointers are live.
    let loaded = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()) };
    if loaded < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the call has returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(loaded as RawFd) })
}

/// Ends this process once nobody reads its standard output. Without a terminal, that is the only sign that `ssh` has gone.
pub fn exit_when_unread(status: i32) -> io::Result<()> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    let watch = move || {
        let output = io::stdout();
        let mut polled = [rustix::event::PollFd::new(&output, rustix::event::PollFlags::empty())];
        while rustix::event::poll(&mut polled, None) != Ok(1) {}
        std::process::exit(status)
    };
    // The thread inherits this mask, so that it takes no signal that was meant for the rest of the program.
    let own = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = std::thread::Builder::new().spawn(watch);
    own.thread_set_mask()?;
    started.map(drop)
}

/// A number that no other process will draw. The standard library seeds its hasher from the kernel, but a fork
/// copies that seed.
pub fn random() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}
