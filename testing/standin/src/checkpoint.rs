//! The checkpoint calls. As with the real driver, a thread inside the target does the work: so a call finishes even if its
//! caller dies, others wait behind it, and none returns while the target is stopped.

use std::ffi::c_int;
use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cuda::errors::{
    ILLEGAL_STATE, INVALID_VALUE, NOT_INITIALIZED, NOT_PERMITTED, NOT_SUPPORTED, OPERATING_SYSTEM,
    OUT_OF_MEMORY, UNKNOWN,
};
use crate::cuda::{Process, make_room, uuid_of, with_any_process};
use crate::memory::Memory;
use crate::node::{Address, Node};
use crate::usage::Presence;
use crate::{Code, Out, export, folder};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Running,
    Locked,
    Checkpointed,
    Failed,
}

/// A context that has left its device.
pub struct Image {
    ordinal: usize,
    bytes: u64,
    utilization: u32,
    memory: Memory,
}

type Pair = [[u8; 16]; 2];

#[derive(Serialize, Deserialize)]
enum Request {
    State,
    Lock,
    Checkpoint,
    Restore(Vec<Pair>),
    Unlock,
}

fn socket_of(pid: u32) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!(
        "standin-{:x}-{pid}",
        gpuyard_core::text::digest(&[&folder().to_string_lossy()])
    ))
}

/// Call when the process gets its first context.
pub fn listen() {
    let Ok(listener) = socket_of(std::process::id()).and_then(|address| UnixListener::bind_addr(&address))
    else {
        return;
    };
    let answer = |stream: UnixStream| {
        let request = serde_json::from_str(&BufReader::new(&stream).lines().next()?.ok()?).ok()?;
        serde_json::to_writer(&stream, &serve(request)).ok()
    };
    _ = std::thread::Builder::new()
        .name("cuda-restore".to_owned())
        .spawn(move || listener.incoming().flatten().for_each(|stream| _ = answer(stream)));
}

/// Waits out a hang, and gives any other fault that is injected into `call`.
fn fault(call: &str) -> Result<String, Code> {
    let log = std::fs::File::options().append(true).open(folder().join("calls.log"));
    _ = log.and_then(|mut log| log.write_all(format!("{call}\n").as_bytes()));
    loop {
        match Node::load().ok_or(UNKNOWN)?.checkpoint.faults.get(call).cloned().unwrap_or_default() {
            hang if hang == "HANG" => std::thread::sleep(Duration::from_millis(10)),
            // SAFETY: it only ends this process.
            crash if crash == "CRASH" => unsafe { _ = libc::raise(libc::SIGKILL) },
            fault => return Ok(fault),
        }
    }
}

fn serve(request: Request) -> Result<u32, Code> {
    let (name, from, to) = match &request {
        Request::State => {
            fault("state")?.parse::<Code>().map_or(Ok(()), Err)?;
            return with_any_process(|process| Ok(process.state as u32));
        }
        Request::Lock => ("lock", State::Running, State::Locked),
        Request::Checkpoint => ("checkpoint", State::Locked, State::Checkpointed),
        Request::Restore(_) => ("restore", State::Checkpointed, State::Locked),
        Request::Unlock => ("unlock", State::Locked, State::Running),
    };
    let (fault, node) = (fault(name)?, Node::load().ok_or(UNKNOWN)?);
    with_any_process(|process| {
        (process.state == from).then_some(()).ok_or(ILLEGAL_STATE)?;
        if fault == "FATAL" {
            process.state = State::Failed;
            return Err(UNKNOWN);
        }
        fault.parse::<Code>().map_or(Ok(()), Err)?;
        match request {
            Request::Checkpoint => checkpoint(process, &node)?,
            Request::Restore(map) => restore(process, &node, &map, &fault)?,
            _ => {}
        }
        process.state = to;
        Ok(0)
    })
}

fn checkpoint(process: &mut Process, node: &Node) -> Result<(), Code> {
    if process.visible.iter().any(|address| address.slot.is_some()) {
        return Err(OUT_OF_MEMORY);
    }
    for (ordinal, mut presence) in std::mem::take(&mut process.presences) {
        let (bytes, utilization) = (presence.bytes, std::mem::take(&mut presence.utilization));
        process.images.push(Image {
            ordinal,
            bytes,
            utilization,
            memory: std::mem::take(&mut presence.memory),
        });
        let lag = Duration::from_millis(node.checkpoint.lag_ms);
        if !lag.is_zero() {
            std::thread::spawn(move || (std::thread::sleep(lag), drop(presence)));
        }
    }
    Ok(())
}

/// Where each of the process's devices goes. A map must be a permutation of all GPUs, each to one of its own model.
fn remap(process: &Process, node: &Node, map: &[Pair]) -> Option<Vec<Address>> {
    let gpus: Vec<_> = node.devices().filter(|device| device.instance.is_none()).collect();
    let find = |uuid: &[u8; 16]| gpus.iter().find(|gpu| uuid_of(gpu) == Some(*uuid));
    let pairs = map.iter().map(|[old, new]| find(old).zip(find(new))).collect::<Option<Vec<_>>>()?;
    let is_whole = pairs.len() == gpus.len()
        && gpus.iter().all(|gpu| {
            pairs.iter().any(|(old, _)| old.address == gpu.address)
                && pairs.iter().any(|(_, new)| new.address == gpu.address)
        });
    let is_alike = pairs.iter().all(|(old, new)| old.name() == new.name() && old.size() == new.size());
    let moved = |address: &Address| Some(pairs.iter().find(|(old, _)| old.address == *address)?.1.address);
    process.visible.iter().map(moved).collect::<Option<_>>().filter(|_| is_whole && is_alike)
}

fn restore(process: &mut Process, node: &Node, map: &[Pair], fault: &str) -> Result<(), Code> {
    if process.is_beyond_help {
        return Err(OPERATING_SYSTEM);
    }
    // Before CUDA 13 the map's place is reserved, and is not looked at.
    let places = if map.is_empty() || node.cuda_version < 13_000 || fault == "STAY" {
        process.visible.clone()
    } else {
        remap(process, node, map).filter(|_| fault != "REFUSE_MAP").ok_or(INVALID_VALUE)?
    };
    let is_masked = |places: &[Address]| places.iter().any(|place| !process.visible.contains(place));
    if fault == "MASKED" && is_masked(&places) {
        return Err(INVALID_VALUE);
    }
    for image in std::mem::take(&mut process.images) {
        let device = node.device(places[image.ordinal]).ok_or(INVALID_VALUE)?;
        let room = if device.gpu.no_persistence {
            Err(NOT_PERMITTED)
        } else {
            make_room(&device, if fault == "NO_ROOM" { u64::MAX } else { image.bytes })
        };
        let _lock = room.inspect_err(|_| process.is_beyond_help = true)?;
        let mut presence = Presence::create(&device, image.bytes).map_err(|_| UNKNOWN)?;
        presence.utilization = image.utilization;
        presence.memory = image.memory;
        if fault == "CORRUPT" {
            presence.memory.corrupt();
        }
        presence.publish().map_err(|_| UNKNOWN)?;
        process.presences.insert(image.ordinal, presence);
    }
    process.visible = places;
    Ok(())
}

fn ask(pid: c_int, request: &Request) -> Result<u32, Code> {
    with_any_process(|_| Ok(()))?;
    (Node::load().ok_or(UNKNOWN)?.cuda_version >= 12_080).then_some(()).ok_or(NOT_SUPPORTED)?;
    let stream = socket_of(pid as u32)
        .and_then(|address| UnixStream::connect_addr(&address))
        .map_err(|_| NOT_INITIALIZED)?;
    writeln!(&stream, "{}", serde_json::to_string(request).map_err(|_| UNKNOWN)?)
        .map_err(|_| OPERATING_SYSTEM)?;
    serde_json::from_reader(&stream).map_err(|_| OPERATING_SYSTEM)?
}

/// A call's 64 bytes of arguments, of which all after the first `used` must be zero.
fn arguments(given: &Out<[u8; 64]>, used: usize) -> Result<[u8; 64], Code> {
    Some(given.get().unwrap_or([0; 64]))
        .filter(|bytes| bytes[used..].iter().all(|byte| *byte == 0))
        .ok_or(INVALID_VALUE)
}

export! {
    fn cuCheckpointProcessGetState(pid: c_int, state: Out<u32>) {
        state.set(ask(pid, &Request::State)?).ok_or(INVALID_VALUE)
    }

    fn cuCheckpointProcessLock(pid: c_int, given: Out<[u8; 64]>) {
        arguments(&given, 4).and_then(|_| ask(pid, &Request::Lock)).map(drop)
    }

    fn cuCheckpointProcessCheckpoint(pid: c_int, given: Out<[u8; 64]>) {
        arguments(&given, 0).and_then(|_| ask(pid, &Request::Checkpoint)).map(drop)
    }

    fn cuCheckpointProcessRestore(pid: c_int, given: Out<[u8; 64]>) {
        let bytes = arguments(&given, 12)?;
        let [address, count] = [0, 1].map(|word| u64::from_ne_bytes(bytes.as_chunks().0[word]) as usize);
        let pairs = Out(std::ptr::with_exposed_provenance_mut::<Pair>(address));
        let map = (0..count).map(|position| pairs.get_at(position)).collect::<Option<_>>().ok_or(INVALID_VALUE)?;
        ask(pid, &Request::Restore(map)).map(drop)
    }

    fn cuCheckpointProcessUnlock(pid: c_int, given: Out<[u8; 64]>) {
        arguments(&given, 0).and_then(|_| ask(pid, &Request::Unlock)).map(drop)
    }
}
