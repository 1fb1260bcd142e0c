//! A script that sets `CUDA_VISIBLE_DEVICES=0` means the first GPU that it has, and not the machine's.
//!
//! The driver is given UUIDs, since CUDA's numbers shift when a GPU is lost, and would then lead to a neighbour's GPU.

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

/// Replaces each number that the job was given with its GPU's UUID. `uuids` are in the order of `given`.
fn with_uuids(mask: &str, given: &str, uuids: &[[u8; 16]]) -> String {
    let given = entries(given);
    let replace = |entry: &str| {
        let position = given.iter().position(|granted| *granted == entry && entry.parse::<usize>().is_ok());
        position.and_then(|position| uuids.get(position)).map_or(entry.to_owned(), name_of)
    };
    mask.split(',').map(str::trim).map(replace).collect::<Vec<_>>().join(",")
}

fn name_of(uuid: &[u8; 16]) -> String {
    let mut digits = format!("{:032x}", u128::from_be_bytes(*uuid));
    for position in [20, 16, 12, 8] {
        digits.insert(position, '-');
    }
    format!("GPU-{digits}")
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
    if mask.as_ref().is_some_and(String::is_empty) {
        tell(format_args!(
            "{VARIABLE}={text} names none of this job's GPUs ({given}), so this process has no GPU"
        ));
    }
    let uuids: Vec<_> = ledger.gpus().iter().map(|gpu| gpu.uuid).collect();
    let mask = with_uuids(mask.as_deref().unwrap_or(&text), &given, &uuids);
    // SAFETY: glibc never frees a variable's old text, and replacing one only swaps a pointer, so another thread reads
    // either value. A script that has removed the variable has left room for it in the list.
    unsafe { std::env::set_var(VARIABLE, mask) };
    let code = call();
    // SAFETY: as above.
    unsafe { std::env::set_var(VARIABLE, own.as_deref().unwrap_or(given.as_ref())) };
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
    fn only_the_numbers_that_a_job_was_given_become_uuids() {
        let uuids = [0x0012_3456_789a_bcde_f012_3456_789a_bcde_u128, 1].map(u128::to_be_bytes);
        let [first, second] =
            ["GPU-00123456-789a-bcde-f012-3456789abcde", "GPU-00000000-0000-0000-0000-000000000001"];
        assert_eq!(with_uuids("6, 4", "4,6", &uuids), format!("{second},{first}"));
        assert_eq!(with_uuids("4,-1,6", "4,6", &uuids), format!("{first},-1,{second}"));
        for mask in ["", "-1", "MIG-a"] {
            assert_eq!(with_uuids(mask, "MIG-a", &uuids), mask);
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
