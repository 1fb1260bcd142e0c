//! One library that stands in for `libnvidia-ml.so.1`, `libcuda.so.1` and `libcudart.so.13`. See `docs/standin.md`.
//!
//! The folder that it is loaded from holds the node's description, `node.json`, and the state that processes share.
// Every export is a C entry point, whose safety contract is that of the driver call with its name.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod checkpoint;
mod cuda;
mod limits;
mod memory;
mod node;
mod nvml;
mod runtime;
mod usage;

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// A driver's error code.
type Code = u32;

fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        // SAFETY: `Dl_info` is plain pointers; `dladdr` fills it, and its file name lives as long as this library.
        let file = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(folder as *const _, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))
        };
        let file = Path::new(OsStr::from_bytes(file.unwrap_or_default().to_bytes()));
        // A proxy loads the library through a link in another folder.
        let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        file.parent().and_then(|folder| std::path::absolute(folder).ok()).unwrap_or_default()
    })
}

/// Where a caller wants a result. It has a pointer's ABI, and is made only by C callers, who promise that it is
/// null or has room for what the call documents.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    fn is_null(&self) -> bool {
        self.0.is_null()
    }

    fn set_at(&self, position: usize, value: T) -> Option<()> {
        // SAFETY: see the type; callers of this method keep `position` under the count that C gave them.
        (!self.0.is_null()).then(|| unsafe { self.0.add(position).write_unaligned(value) })
    }

    fn set(&self, value: T) -> Option<()> {
        self.set_at(0, value)
    }

    fn get(&self) -> Option<T> {
        self.get_at(0)
    }

    fn get_at(&self, position: usize) -> Option<T> {
        // SAFETY: see the type; this is used for in-out arguments, which the caller has initialised.
        (!self.0.is_null()).then(|| unsafe { self.0.add(position).read_unaligned() })
    }
}

impl Out<c_char> {
    /// `None` if there is no room for the text and its terminator.
    fn set_text(&self, text: &str, room: usize) -> Option<()> {
        (text.len() < room).then_some(())?;
        text.bytes()
            .chain([0])
            .enumerate()
            .try_for_each(|(position, byte)| self.set_at(position, byte as c_char))
    }

    fn text(&self) -> Option<String> {
        // SAFETY: see the type; C passes terminated strings.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

/// Exports functions whose bodies give `Result<(), Code>` as C functions that return the code.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> $crate::Code {
            fn body($($argument: $kind),*) -> Result<(), $crate::Code> $body
            // The optimiser would give exports with the same body one address, and proxies tell them apart by it.
            std::hint::black_box(stringify!($name));
            body($($argument),*).err().unwrap_or(0)
        }
    )*};
}
use export;
