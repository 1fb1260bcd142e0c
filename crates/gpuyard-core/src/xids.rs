//! NVIDIA's Xid codes, classed by the first action that its catalogue gives for each
//! (docs.nvidia.com/deploy/xid-errors, as of October 2025).

/// What an Xid says of its GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// It is unfit until it is reset, or its machine is restarted.
    Fatal,
    /// Only some of the errors with this code need a reset. NVML's event has none of the bits that tell them apart, so
    /// the recovery action that the driver then asks for decides.
    Mixed,
    /// A program's doing, or contained.
    Harmless,
}

pub const OFF_THE_BUS: u32 = 79;

pub fn class(code: u32) -> Class {
    look_up(code).0
}

pub fn meaning(code: u32) -> &'static str {
    look_up(code).1
}

fn look_up(code: u32) -> (Class, &'static str) {
    use Class::{Fatal, Harmless, Mixed};
    match code {
        46 => (Fatal, "it has stopped processing"),
        48 => (Fatal, "an uncorrectable memory error"),
        62 => (Fatal, "its power controller has halted"),
        64 => (Fatal, "bad memory could not be retired"),
        74 => (Fatal, "an NVLink error"),
        OFF_THE_BUS => (Fatal, "it has fallen off the bus"),
        95 => (Fatal, "an uncontained memory error"),
        110 => (Fatal, "a security fault"),
        119 => (Fatal, "its firmware has stopped answering"),
        120 => (Fatal, "a firmware error"),
        136 => (Fatal, "a link could not be trained"),
        140 => (Fatal, "an unrecovered memory error"),
        143 => (Fatal, "it could not be initialised"),
        150 => (Fatal, "its NVLink firmware has failed"),
        151 => (Fatal, "its encryption keys could not be rotated"),
        155 => (Fatal, "an NVLink has gone down"),
        156 => (Fatal, "a part of it is to be retired"),
        158 => (Fatal, "a fatal timeout"),
        144..=146 | 149 => (Mixed, "an NVLink error"),
        13 => (Harmless, "a program's kernel failed"),
        31 => (Harmless, "a program used a bad address"),
        43 => (Harmless, "a program's work was stopped"),
        45 => (Harmless, "a program's work was cleared away"),
        54 => (Harmless, "a power cable is not connected"),
        63 => (Harmless, "bad memory is to be retired"),
        68 => (Harmless, "a video decoder error"),
        92 => (Harmless, "many correctable memory errors"),
        94 => (Harmless, "a contained memory error"),
        // The catalogue says to reset, but NVIDIA's device plugin counts it as a program's error. If any program could
        // raise a fault, any user could close a GPU; and where a reset is needed, the driver asks for one.
        109 => (Harmless, "a program's work could not be switched out in time"),
        147 | 148 => (Harmless, "an NVLink error that needs no reset"),
        154 => (Harmless, "the recovery that the driver asks for has changed"),
        _ => (Harmless, "see NVIDIA's Xid catalog"),
    }
}
