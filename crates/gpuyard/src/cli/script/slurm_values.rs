//! Values as `sbatch` takes them. An error is the rest of a sentence that begins with the option's name.

use std::collections::BTreeSet;

use super::sbatch::TASK;

/// No sweep has more jobs.
const MOST_TASKS: usize = 100_000;

#[derive(Debug, PartialEq)]
pub struct Array {
    /// In order.
    pub ids: Vec<u32>,
    pub step: u32,
    pub most_running: Option<u32>,
}

pub fn count(text: &str) -> Result<u64, String> {
    text.parse::<u32>().map(u64::from).map_err(|_| format!("needs a whole number, and not {text:?}"))
}

/// In seconds; `None` for no limit.
pub fn time(text: &str) -> Result<Option<u64>, String> {
    if ["unlimited", "infinite"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    let problem = || format!("needs a time such as 90, 4:00:00 or 2-12, and not {text:?}");
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let parts = clock.split(':').map(count).collect::<Result<Vec<_>, _>>().map_err(|_| problem())?;
    let units: &[u64] = match (days, parts.len()) {
        (_, 4..) => return Err(problem()),
        (None, 1 | 2) => &[60, 1],
        _ => &[3600, 60, 1],
    };
    let days = days.map_or(Ok(0), count).map_err(|_| problem())?;
    let seconds = days * 86_400 + parts.iter().zip(units).map(|(part, unit)| part * unit).sum::<u64>();
    Ok((seconds > 0).then_some(seconds))
}

/// In bytes. A bare number is megabytes.
pub fn memory(text: &str) -> Result<u64, String> {
    let (digits, unit) =
        text.split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.to_ascii_uppercase().as_str() {
        "K" | "KB" => Some(10),
        "" | "M" | "MB" => Some(20),
        "G" | "GB" => Some(30),
        "T" | "TB" => Some(40),
        _ => None,
    };
    let bytes =
        digits.parse::<u64>().ok().zip(shift).and_then(|(number, shift)| number.checked_mul(1 << shift));
    bytes.ok_or_else(|| format!("needs a size such as 32G, and not {text:?}"))
}

/// Such as `0-15:2,20%4`.
pub fn array(text: &str) -> Result<Array, String> {
    let problem = || format!("needs tasks such as 0-15, 1,3,7 or 0-99:2%4, and not {text:?}");
    let number = |text: &str| text.parse::<u32>().map_err(|_| problem());
    let (ranges, most) = text.split_once('%').map_or((text, None), |(ranges, most)| (ranges, Some(most)));
    let mut ids = BTreeSet::new();
    let mut step = 1;
    for range in ranges.trim_matches(['[', ']']).split(',') {
        let (bounds, stride) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let (first, last) = (number(first)?, number(last)?);
        step = number(stride)?;
        if first > last || step == 0 {
            return Err(problem());
        }
        ids.extend((first..=last).step_by(step as usize).take(MOST_TASKS + 1));
        if ids.len() > MOST_TASKS {
            return Err(format!("is limited to {MOST_TASKS} tasks"));
        }
    }
    let most_running = most.map(number).transpose()?.filter(|most| *most > 0);
    Ok(Array { ids: ids.into_iter().collect(), step, most_running })
}

/// Text in which a sweep fills nothing in.
pub fn plain(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

/// Gives it as an `--output`, and says what will differ from Slurm's.
pub fn output(pattern: &str, is_array: bool) -> (String, Vec<String>) {
    let (mut path, mut notes) = (String::new(), Vec::new());
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        path += &plain(before);
        if after.starts_with(|digit: char| digit.is_ascii_digit()) {
            notes.push("numbers in the output's name are not padded".to_owned());
        }
        let mut letters = after.trim_start_matches(|digit: char| digit.is_ascii_digit()).chars();
        match letters.next() {
            Some('A') if is_array => path += "{array}",
            Some('a') if is_array => path += &format!("{{{TASK}}}"),
            Some('j' | 'J' | 'A') => path += "{id}",
            Some('x') => path += "{name}",
            Some('u') => path += &plain(&gpuyard_probe::host::user_name(rustix::process::geteuid().as_raw())),
            Some('N') => path += &plain(&rustix::system::uname().nodename().to_string_lossy()),
            Some('n' | 't' | 'a') => path.push('0'),
            Some('%') | None => path.push('%'),
            Some(other) => {
                notes.push(format!("%{other} is not filled in"));
                path += &plain(&format!("%{other}"));
            }
        }
        rest = letters.as_str();
    }
    path += &plain(rest);
    if is_array && !path.contains("{id}") && !path.contains(&format!("{{{TASK}}}")) {
        notes.push("tasks can't share an output file, so each adds its number to the name".to_owned());
        path += &format!(".{{{TASK}}}");
    }
    (path, notes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_slurms_forms_of_a_time_is_read() {
        let seconds = ["90", "2:30", "1:02:03", "1-2", "1-2:03", "1-2:03:04", "0", "UNLIMITED"]
            .map(|text| time(text).unwrap());
        assert_eq!(seconds.map(|limit| limit.unwrap_or(0)), [5400, 150, 3723, 93_600, 93_780, 93_784, 0, 0]);
    }

    #[test]
    fn an_array_has_ranges_steps_and_a_limit() {
        assert_eq!(array("9,0-6:3%2"), Ok(Array { ids: vec![0, 3, 6, 9], step: 3, most_running: Some(2) }));
        assert_eq!(array("0-4000000000"), Err("is limited to 100000 tasks".to_owned()));
    }
}
