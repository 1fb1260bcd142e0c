//! The `CUresult` codes that the stand-in gives, with their names.

use std::ffi::c_char;

use super::put;
use crate::{Code, Out, export};

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Code = $code;)*

        /// Each code with its name and description, which end as C strings do.
        const ERRORS: &[(Code, &str, &str)] = &[
            (0, "CUDA_SUCCESS\0", "no error\0"),
            $(($name, concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0"))),*
        ];
    };
}

errors! {
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "initialization error";
    DEVICE_UNAVAILABLE = 46, "the device is busy or unavailable";
    NO_DEVICE = 100, "no CUDA-capable device is detected";
    INVALID_DEVICE = 101, "invalid device ordinal";
    INVALID_CONTEXT = 201, "invalid device context";
    OPERATING_SYSTEM = 304, "a call to the operating system failed";
    INVALID_HANDLE = 400, "invalid resource handle";
    ILLEGAL_STATE = 401, "the operation cannot be performed in the present state";
    NOT_FOUND = 500, "named symbol not found";
    CONTEXT_IS_DESTROYED = 709, "context is destroyed";
    NOT_PERMITTED = 800, "operation not permitted";
    NOT_SUPPORTED = 801, "operation not supported";
    SYSTEM_DRIVER_MISMATCH = 803, "the library and the kernel's driver have different versions";
    STREAM_CAPTURE_UNSUPPORTED = 900, "operation not permitted when stream is capturing";
    UNKNOWN = 999, "unknown error";
}

/// An unknown code gives a null text, as well as an error.
fn put_text(out: &Out<*const c_char>, text: Option<&'static str>) -> Result<(), Code> {
    put(out, text.map_or(std::ptr::null(), |text| text.as_ptr().cast()))?;
    text.map(drop).ok_or(INVALID_VALUE)
}

export! {
    fn cuGetErrorName(error: Code, out: Out<*const c_char>) {
        put_text(&out, ERRORS.iter().find(|(code, ..)| *code == error).map(|(_, name, _)| *name))
    }

    fn cuGetErrorString(error: Code, out: Out<*const c_char>) {
        put_text(&out, ERRORS.iter().find(|(code, ..)| *code == error).map(|(.., text)| *text))
    }
}
