//! A small CUDA job for tests. It loads whichever `libcuda.so.1` the system gives it.
#![allow(unsafe_code, clippy::print_stderr, clippy::print_stdout)]

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Parser;
use gpuyard_core::units::{Bytes, Millis};
use libloading::Library;

/// Allocates on every GPU that it can see, printing "on UUID" for each.
#[derive(Parser)]
struct Options {
    /// Wait this long first, like a program that is slow to import
    #[arg(long, default_value = "0")]
    delay: Millis,
    /// Allocate this much on each GPU, beside its context
    #[arg(long)]
    alloc: Option<Bytes>,
    /// Then allocate this fraction of what CUDA says is free on each GPU, and print "filled BYTES"
    #[arg(long, value_name = "FRACTION")]
    fill: Option<f64>,
    /// Allocate this much more on each GPU after a while, and print "later BYTES"
    #[arg(long, value_name = "SIZE")]
    later: Option<Bytes>,
    /// How long after the first allocation that is [default: half of --hold]
    #[arg(long, value_name = "DURATION", requires = "later")]
    later_after: Option<Millis>,
    /// Seem this busy, in percent (stand-in driver only)
    #[arg(long, visible_alias = "util")]
    busy: Option<u32>,
    /// Before holding, do work that takes this long on a GPU with time to spare (stand-in driver only)
    #[arg(long, value_name = "DURATION", conflicts_with = "train")]
    work: Option<Millis>,
    /// Keep the memory this long
    #[arg(long, default_value = "0")]
    hold: Millis,
    /// Then keep it until this file exists, or its folder is gone
    #[arg(long)]
    until: Option<PathBuf>,
    #[arg(long, default_value_t = 0)]
    exit: i32,
    /// While it trains, grow by this much each second
    #[arg(long)]
    leak: Option<Bytes>,
    /// Take steps of 20 ms without end, each of which checks and rewrites a mebibyte on the GPU, and count them in this file (stand-in driver only)
    #[arg(long, value_name = "FILE")]
    train: Option<PathBuf>,
    /// Give up on a GPU with this UUID
    #[arg(long)]
    dislike: Option<String>,
}

/// Calls a driver function, whose parameter types are given with the arguments.
macro_rules! cuda {
    ($library:expr, $name:ident($($argument:expr => $kind:ty),*)) => {
        // SAFETY: each use gives the types that cuda.h declares, and pointers to live values.
        match unsafe { $library.get::<unsafe extern "C" fn($($kind),*) -> u32>(stringify!($name).as_bytes())?($($argument),*) } {
            0 => {}
            2 => bail!("CUDA out of memory in {}: CUDA_ERROR_OUT_OF_MEMORY", stringify!($name)),
            code => bail!("{} failed with CUDA error {code}", stringify!($name)),
        }
    };
}

const STEP: Duration = Duration::from_millis(20);
static ASKED_TO_SAVE: AtomicBool = AtomicBool::new(false);

extern "C" fn ask_to_save(_: i32) {
    ASKED_TO_SAVE.store(true, Ordering::Relaxed);
}

/// On SIGUSR1 it saves beside `file` and exits 3, and it starts from what was saved.
fn train(driver: &Library, file: &Path, leak: Option<Bytes>) -> anyhow::Result<()> {
    // SAFETY: the handler only sets an atomic.
    unsafe { libc::signal(libc::SIGUSR1, ask_to_save as *const () as _) };
    let saved = file.with_extension("saved");
    let mut step: u64 = std::fs::read_to_string(&saved).map_or(Ok(0), |text| text.parse())?;
    println!("from step {step}");
    let mut noise = vec![0; 2 << 20];
    fastrand::fill(&mut noise);
    let weights = |step: u64| &noise[step as usize % (1 << 20)..][..1 << 20];
    let (mut address, mut spare, mut found) = (0, 0, vec![0; 1 << 20]);
    cuda!(driver, cuMemAlloc_v2(&mut address => *mut u64, found.len() => usize));
    let progress = std::fs::File::options().create(true).write(true).truncate(false).open(file)?;
    while !ASKED_TO_SAVE.load(Ordering::Relaxed) && file.exists() {
        cuda!(driver, cuMemcpyHtoD_v2(address => u64, weights(step).as_ptr() => *const u8, found.len() => usize));
        cuda!(driver, standinWork(STEP.as_micros() as u32 => u32));
        cuda!(driver, cuMemcpyDtoH_v2(found.as_mut_ptr() => *mut u8, address => u64, found.len() => usize));
        ensure!(found == weights(step), "its GPU memory had changed at step {step}");
        if let Some(rate) = leak {
            cuda!(driver, cuMemAlloc_v2(&mut spare => *mut u64, (rate.0 as f64 * STEP.as_secs_f64()) as usize => usize));
        }
        step += 1;
        progress.write_all_at(format!("{step:12}").as_bytes(), 0)?;
    }
    std::fs::write(saved, step.to_string())?;
    println!("saved step {step}");
    std::process::exit(3)
}

/// It goes in steps, so that its speed follows its neighbours as they come and go.
fn work(driver: &Library, mut left: Duration) -> anyhow::Result<()> {
    while !left.is_zero() {
        let step = left.min(STEP);
        cuda!(driver, standinWork(step.as_micros() as u32 => u32));
        left -= step;
    }
    Ok(())
}

fn fill(driver: &Library, fraction: f64) -> anyhow::Result<()> {
    let (mut free, mut total, mut pointer) = (0, 0, 0);
    cuda!(driver, cuMemGetInfo_v2(&mut free => *mut usize, &mut total => *mut usize));
    let bytes = (free as f64 * fraction) as usize;
    if bytes > 0 {
        cuda!(driver, cuMemAlloc_v2(&mut pointer => *mut u64, bytes => usize));
    }
    println!("filled {bytes}");
    Ok(())
}

fn allocate_more(driver: &Library, contexts: &[usize], size: Bytes) -> anyhow::Result<()> {
    for context in contexts {
        let mut pointer = 0;
        cuda!(driver, cuCtxSetCurrent(*context => usize));
        cuda!(driver, cuMemAlloc_v2(&mut pointer => *mut u64, size.0 as usize => usize));
        println!("later {}", size.0);
    }
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    sleep(options.delay.as_duration());
    // SAFETY: the CUDA driver library is made to be loaded at run time.
    let driver = Arc::new(unsafe { Library::new("libcuda.so.1") }?);
    let (mut count, mut contexts) = (0, Vec::new());
    cuda!(driver, cuInit(0 => u32));
    cuda!(driver, cuDeviceGetCount(&mut count => *mut i32));
    for ordinal in 0..count {
        let (mut device, mut context, mut pointer, mut uuid) = (0, 0, 0, [0; 16]);
        cuda!(driver, cuDeviceGet(&mut device => *mut i32, ordinal => i32));
        cuda!(driver, cuDeviceGetUuid_v2(&mut uuid => *mut [u8; 16], device => i32));
        if options.dislike.as_ref().is_some_and(|text| {
            text.replace('-', "").ends_with(&format!("{:032x}", u128::from_be_bytes(uuid)))
        }) {
            bail!("this GPU won't do");
        }
        cuda!(driver, cuDevicePrimaryCtxRetain(&mut context => *mut usize, device => i32));
        cuda!(driver, cuCtxSetCurrent(context => usize));
        contexts.push(context);
        if let Some(size) = options.alloc {
            cuda!(driver, cuMemAlloc_v2(&mut pointer => *mut u64, size.0 as usize => usize));
        }
        if let Some(fraction) = options.fill {
            fill(&driver, fraction)?;
        }
        if let Some(percent) = options.busy {
            cuda!(driver, standinSetUtilization(percent => u32));
        }
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let uuid = format!("{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]);
        println!("on {uuid}");
    }
    // This has its own thread, so that it comes on time whether the job trains, works or waits.
    let later = options.later.map(|size| {
        let driver = Arc::clone(&driver);
        let wait = options.later_after.map_or(options.hold.as_duration() / 2, Millis::as_duration);
        std::thread::spawn(move || {
            sleep(wait);
            if let Err(error) = allocate_more(&driver, &contexts, size) {
                eprintln!("Error: {error}");
                std::process::exit(1);
            }
        })
    });
    if let Some(file) = &options.train {
        return train(&driver, file, options.leak);
    }
    if let Some(amount) = options.work {
        work(&driver, amount.as_duration())?;
    }
    sleep(options.hold.as_duration());
    let until = options.until.as_ref().map(std::path::absolute).transpose()?;
    while until
        .as_ref()
        .is_some_and(|file| !file.exists() && file.parent().is_some_and(|folder| folder.exists()))
    {
        sleep(Duration::from_millis(10));
    }
    ensure!(later.is_none_or(|thread| thread.join().is_ok()), "the later allocation panicked");
    std::process::exit(options.exit)
}
