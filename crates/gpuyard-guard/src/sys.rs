//! The few calls into the C library, as 64-bit Linux has them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;

const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const CLOCK_MONOTONIC: c_int = 1;
const F_OFD_GETLK: c_int = 36;
const F_OFD_SETLK: c_int = 37;
const F_WRLCK: i16 = 1;
const F_UNLCK: i16 = 2;

#[repr(C)]
struct Flock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: i32,
}

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn mmap(at: *mut c_void, size: usize, rights: c_int, flags: c_int, file: c_int, from: i64)
    -> *mut c_void;
    fn clock_gettime(clock: c_int, time: *mut [i64; 2]) -> c_int;
    fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    fn pthread_atfork(before: usize, parent: usize, child: extern "C" fn()) -> c_int;
}

/// A symbol's address in a library that is loaded already, or 0.
pub fn symbol(library: &CStr, name: &CStr) -> usize {
    // SAFETY: both are C strings, and nothing new is loaded.
    unsafe {
        let library = dlopen(library.as_ptr(), RTLD_LAZY | RTLD_NOLOAD);
        if library.is_null() { 0 } else { dlsym(library, name.as_ptr()) as usize }
    }
}

/// Maps the file for the rest of this process's life.
pub fn map_shared(file: &File, size: usize) -> Option<*mut c_void> {
    // SAFETY: the kernel chooses an address that nothing else has.
    let address =
        unsafe { mmap(std::ptr::null_mut(), size, PROT_READ_WRITE, MAP_SHARED, file.as_raw_fd(), 0) };
    (address as isize != -1).then_some(address)
}

/// Nanoseconds on the clock that the daemon calls steady.
pub fn now() -> u64 {
    let mut time = [0; 2];
    // SAFETY: a `timespec` is these two numbers.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &mut time) };
    time[0] as u64 * 1_000_000_000 + time[1] as u64
}

pub fn call_in_forked_children(handler: extern "C" fn()) {
    // SAFETY: null stands for no handler, and the library is never unloaded.
    unsafe { pthread_atfork(0, 0, handler) };
}

fn lock_call(file: &File, command: c_int, kind: i16, byte: usize) -> Option<i16> {
    let mut lock = Flock { kind, whence: 0, start: byte as i64, length: 1, pid: 0 };
    // SAFETY: these commands take a pointer to this structure.
    (unsafe { fcntl(file.as_raw_fd(), command, &raw mut lock) } == 0).then_some(lock.kind)
}

/// The lock lasts as long as the open file does, which is also how long the driver keeps a process's memory.
pub fn try_lock(file: &File, byte: usize) -> bool {
    lock_call(file, F_OFD_SETLK, F_WRLCK, byte).is_some()
}

pub fn unlock(file: &File, byte: usize) {
    lock_call(file, F_OFD_SETLK, F_UNLCK, byte);
}

pub fn is_locked(file: &File, byte: usize) -> bool {
    lock_call(file, F_OFD_GETLK, F_WRLCK, byte) != Some(F_UNLCK)
}
