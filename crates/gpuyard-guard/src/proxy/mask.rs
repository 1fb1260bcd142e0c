//! A script that sets `CUDA_VISIBLE_DEVICES=0` means the first GPU that it has, and not the machine's.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;

use super::driver::Code;
use crate::GIVEN_MASK_VARIABLE;
use crate::ledger::{BY_NUMBER, BY_POSITION, Ledger};

const VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Debug, Default, PartialEq)]
struct Reading {
    /// What the driver is to see instead, if not the script's own.
    mask: Option<String>,
    /// The positions of the GPUs that it leads to in a way that could clash, and which way that is.
    reached: Vec<(usize, u64)>,
}

fn entries(mask: &str) -> Vec<&str> {
    mask.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect()
}

/// `given` is the mask that the job started with.
fn read(mask: Option<&str>, given: &str) -> Reading {
    let Some(mask) = mask else { return Reading { mask: Some(given.to_owned()), reached: Vec::new() } };
    let (own, given) = (entries(mask), entries(given));
    // Anything but numbers means what it says, such as a UUID, or -1 for none.
    let Ok(numbers) = own.iter().map(|entry| entry.parse()).collect::<Result<Vec<usize>, _>>() else {
        return Reading::default();
    };
    if own == given {
        return Reading::default();
    }
    let named = own.iter().map(|entry| given.iter().position(|granted| granted == entry));
    if let Some(positions) = named.collect::<Option<Vec<usize>>>() {
        let doubtful = positions
            .into_iter()
            .zip(numbers)
            .filter(|(position, number)| *number < given.len() && number != position);
        return Reading {
            mask: None,
            reached: doubtful.map(|(position, _)| (position, BY_NUMBER)).collect(),
        };
    }
    // As in CUDA, the list ends at the first GPU that isn't there.
    let gpus: Vec<&str> = numbers.iter().map_while(|number| given.get(*number).copied()).collect();
    let reached = numbers.into_iter().take(gpus.len()).map(|position| (position, BY_POSITION));
    Reading { mask: Some(gpus.join(",")), reached: reached.collect() }
}

fn tell(message: std::fmt::Arguments) {
    _ = std::io::stderr().write_all(format!("gpuyard: {message}\n").as_bytes());
}

/// Calls `cuInit`, which is when the driver reads the variable. The program and its children keep their own value.
pub fn initialise(ledger: &Ledger, call: impl FnOnce() -> Code) -> Code {
    let Ok(given) = std::env::var(GIVEN_MASK_VARIABLE) else { return call() };
    let own = std::env::var_os(VARIABLE);
    let text = own.as_ref().map(|own| own.to_string_lossy());
    let Reading { mask, reached } = read(text.as_deref(), &given);
    let text = text.unwrap_or_default();
    for (position, way) in reached {
        if let Some(gpu) = ledger.gpus().get(position)
            && gpu.reached.fetch_or(way, SeqCst) | way == BY_POSITION | BY_NUMBER
        {
            tell(format_args!(
                "{VARIABLE}={text} leads to the same GPU as another mask in this job, which has GPUs {given}; \
                 give the job --uuids, so that every number is a position among its GPUs"
            ));
        }
    }
    let Some(mask) = mask else { return call() };
    if mask.is_empty() {
        tell(format_args!(
            "{VARIABLE}={text} names none of this job's GPUs ({given}), so this process has no GPU"
        ));
    }
    // SAFETY: glibc never frees a variable's old text, and replacing one only swaps a pointer, so another thread reads
    // either value. A script that has removed the variable has left room for it in the list.
    unsafe { std::env::set_var(VARIABLE, mask) };
    let code = call();
    if let Some(own) = &own {
        // SAFETY: as above.
        unsafe { std::env::set_var(VARIABLE, own) };
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_stands_if_it_names_only_granted_gpus_and_is_else_positions() {
        for (given, own, expected) in [
            ("5", Some("0"), Some("5")),
            ("5", Some("5"), None),
            ("5", Some("0,1,2,3"), Some("5")),
            ("5", Some("3"), Some("")),
            ("5", None, Some("5")),
            ("5", Some(""), None),
            ("5", Some("-1"), None),
            ("5", Some("GPU-abc"), None),
            ("4,6", Some("6"), None),
            ("4,6", Some(" 1, 0,"), Some("6,4")),
            ("1,2", Some("0,1"), Some("1,2")),
            ("1,2", Some("1"), None),
            ("GPU-a,GPU-b", Some("1"), Some("GPU-b")),
        ] {
            assert_eq!(read(own, given).mask.as_deref(), expected, "{own:?} in a job with {given}");
        }
    }

    #[test]
    fn ranks_that_count_from_zero_get_a_gpu_each_or_a_clash_is_seen() {
        for set in 1..256_u32 {
            let given: Vec<String> =
                (0..8).filter(|gpu| set >> gpu & 1 == 1).map(|gpu| gpu.to_string()).collect();
            let mut ranks = vec![0; given.len()];
            let mut ways = vec![0; given.len()];
            for rank in 0..given.len() {
                let Reading { mask, reached } = read(Some(&rank.to_string()), &given.join(","));
                let gpu = mask.unwrap_or(rank.to_string());
                ranks[given.iter().position(|granted| *granted == gpu).unwrap()] += 1;
                for (position, way) in reached {
                    ways[position] |= way;
                }
            }
            for (ranks, ways) in ranks.into_iter().zip(ways) {
                assert_eq!(ranks > 1, ways == BY_POSITION | BY_NUMBER, "{given:?}");
            }
        }
    }
}
