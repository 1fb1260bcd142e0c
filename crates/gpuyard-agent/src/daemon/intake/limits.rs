//! What no submission may be, whatever the state of the queue.

use gpuyard_api::protocol::{LONGEST_NAME, Mode, Submission};
use gpuyard_core::inventory::Vendor;
use gpuyard_core::job::{Code, MoveMethod, Update};
use gpuyard_core::raw::Raw;
use gpuyard_core::reservation::Beneficiary;
use gpuyard_core::selector::{MOST_SELECTORS, Selector};

use crate::helpers::notifier::LONGEST_LINE;

const MOST_DEPENDENCIES: usize = 100_000;
const MOST_AWAITED_GROUPS: usize = 64;
const LONGEST_PATH: usize = 4096;
const MOST_MODELS: usize = 16;
const MOST_RETRIES: u32 = 1000;
const LONGEST_REASON: usize = 1000;
const LONGEST_MASK: usize = 4096;

pub fn check_limits(submission: &Submission) -> Result<(), String> {
    let Submission { request, options, command, more, mode, .. } = submission;
    let mut names = [&options.name, &options.group, &options.project]
        .into_iter()
        .chain(more.iter().map(|point| &point.0))
        .flatten()
        .chain(&options.after_groups);
    let is_too_long =
        |path: &Vec<Raw>| path.iter().map(|piece| piece.as_os_str().len() + 1).sum::<usize>() > LONGEST_PATH;
    let problem = if options.parent.as_ref().is_some_and(|token| token.len() > LONGEST_NAME) {
        format!("{} is limited to {LONGEST_NAME} bytes", crate::formats::attempt::MARKER)
    } else if command.argv.is_empty() || more.iter().any(|point| point.1.is_empty()) {
        "the command is empty".to_owned()
    } else if names.any(|name| name.len() > LONGEST_NAME) {
        format!("--name, like --group and --project, is limited to {LONGEST_NAME} bytes")
    } else if !more.is_empty() && !matches!(mode, Mode::Detached(_)) {
        "a sweep can't run in the foreground".to_owned()
    } else if options.max_running.is_some() && options.group.is_none() && more.is_empty() {
        "--max-running limits a group; name one with --group".to_owned()
    } else if options.notify_group.is_some() && options.group.is_none() && more.is_empty() {
        "--notify-group is for a group; name one with --group, or use --notify".to_owned()
    } else if options
        .subscriptions()
        .any(|subscription| subscription.line.len() > LONGEST_LINE || subscription.events.len() > 16)
    {
        format!(
            "a notification's command is limited to {LONGEST_LINE} bytes, and its events to 16; put it in a script"
        )
    } else if matches!(mode, Mode::Adopted(..))
        && (options.retries > 0
            || options.means != MoveMethod::Never
            || options.begin.is_some()
            || !options.after.is_empty()
            || !options.after_groups.is_empty())
    {
        "an adopted process can't be retried, moved or made to wait".to_owned()
    } else if options.after.len() > MOST_DEPENDENCIES {
        format!("--after is limited to {MOST_DEPENDENCIES} jobs")
    } else if options.after_groups.len() > MOST_AWAITED_GROUPS {
        format!("--after-group is limited to {MOST_AWAITED_GROUPS} groups")
    } else if is_too_long(&options.output) || more.iter().any(|point| is_too_long(&point.2)) {
        format!("--output is limited to {LONGEST_PATH} bytes")
    } else if let Some(signal) =
        options.signal.filter(|signal| options.means == MoveMethod::Restart && !signal.can_be_caught())
    {
        format!("no job can save on {signal}, so it can't go with --move restart; try --signal USR1")
    } else if let Some(problem) = excess(&request.models, &request.pin, &request.exclude, options.retries) {
        problem
    } else if options.code.as_deref().is_some_and(is_too_large) {
        format!("a checkout's path is limited to {LONGEST_PATH} bytes")
    } else if let Some((variable, _)) = [Vendor::Nvidia, Vendor::Amd]
        .into_iter()
        .flat_map(|vendor| request.viewpoint.masks(vendor))
        .find(|(_, mask)| mask.len() > LONGEST_MASK)
    {
        format!("{variable} is limited to {LONGEST_MASK} bytes")
    } else {
        return Ok(());
    };
    Err(problem)
}

pub fn check_update(Update { models, pin, exclude, retries, .. }: &Update) -> Result<(), String> {
    let models = models.as_deref().unwrap_or_default();
    let [pin, exclude] = [pin, exclude].map(|gpus| gpus.as_deref().unwrap_or_default());
    excess(models, pin, exclude, retries.unwrap_or(0)).map_or(Ok(()), Err)
}

pub fn check_reason(reason: &str) -> Result<(), String> {
    if reason.len() <= LONGEST_REASON {
        Ok(())
    } else {
        Err(format!("--reason is limited to {LONGEST_REASON} bytes"))
    }
}

pub fn check_reservation(beneficiary: &Beneficiary, models: &[String]) -> Result<(), String> {
    if beneficiary.to_string().len() > LONGEST_NAME {
        return Err(format!("a name is limited to {LONGEST_NAME} bytes"));
    }
    excess(models, &[], &[], 0).map_or(Ok(()), Err)
}

/// In what both a submission and an update can give.
fn excess(models: &[String], pin: &[Selector], exclude: &[Selector], retries: u32) -> Option<String> {
    if pin.len().max(exclude.len()) > MOST_SELECTORS {
        Some(format!("--pin, like --exclude, is limited to {MOST_SELECTORS} GPUs"))
    } else if retries > MOST_RETRIES {
        Some(format!("--retries is limited to {MOST_RETRIES}"))
    } else if models.len() > MOST_MODELS || models.iter().any(|model| model.len() > LONGEST_NAME) {
        Some(format!("--model is limited to {MOST_MODELS} names of {LONGEST_NAME} bytes"))
    } else {
        None
    }
}

fn is_too_large(Code { root, revision, snapshot, .. }: &Code) -> bool {
    let commit = revision.as_ref().and_then(|revision| revision.commit.as_ref());
    snapshot.iter().chain([root]).any(|path| path.as_os_str().len() > LONGEST_PATH)
        || commit.is_some_and(|commit| commit.len() > LONGEST_NAME)
}
