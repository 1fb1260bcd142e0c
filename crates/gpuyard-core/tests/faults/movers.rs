//! Live moves: their logs, and the helpers that work from them. Both outlive a daemon.

use std::collections::BTreeMap;

use gpuyard_core::engine::MoverStatus;
use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::live::{Image, MoveKind, Report};
use gpuyard_core::policy::outcome::Risk;
use gpuyard_core::time::{Moment, Now};

use crate::dice::{Dice, Fault};
use crate::machine::{Machine, process_id};

/// By the attempt's token and the move's ticket.
#[derive(Default)]
pub struct Movers(pub BTreeMap<(String, u64), MoveLog>);

pub struct MoveLog {
    kind: MoveKind,
    is_touched: bool,
    /// When the mover that is at work takes its next step.
    next_step: Option<Moment>,
    report: Option<Report>,
}

impl Movers {
    pub fn write_order(&mut self, token: &str, ticket: u64, kind: MoveKind) {
        self.0.insert(
            (token.to_owned(), ticket),
            MoveLog { kind, is_touched: false, next_step: None, report: None },
        );
    }

    pub fn risk(&self, token: &str, ticket: Option<u64>) -> Risk {
        match ticket.and_then(|ticket| self.0.get(&(token.to_owned(), ticket))) {
            Some(log) if log.is_touched => Risk::Touched { trouble: None },
            _ => Risk::Untouched,
        }
    }

    pub fn poll(
        &mut self,
        token: &str,
        ticket: u64,
        may_start: bool,
        now: Now,
        dice: &mut Dice,
    ) -> MoverStatus {
        let log = self.0.get_mut(&(token.to_owned(), ticket)).expect("a move that is under way has a log");
        if let Some(report) = &log.report {
            MoverStatus::Reported(report.clone())
        } else if log.next_step.is_some() {
            MoverStatus::Busy
        } else if may_start && dice.strikes(Fault::StartFails) {
            MoverStatus::Failed { problem: "no processes are left".to_owned(), is_untouched: !log.is_touched }
        } else {
            log.next_step = Some(now.steady + dice.millis(1..60)).filter(|_| may_start);
            MoverStatus::Idle { started: may_start, trouble: None }
        }
    }

    pub fn next_step(&self) -> Option<Moment> {
        self.0.values().filter_map(|log| log.next_step).min()
    }

    pub fn cut_power(&mut self) {
        for log in self.0.values_mut() {
            log.next_step = None;
        }
    }

    pub fn advance(&mut self, machine: &mut Machine, now: Now, dice: &mut Dice) {
        for ((token, _), log) in &mut self.0 {
            if log.next_step.take_if(|moment| now.has_reached(*moment)).is_none()
                || dice.strikes(Fault::MoverKilled)
            {
                continue;
            }
            log.report = log.step(token, machine, dice);
            if log.report.is_none() {
                log.next_step = Some(now.steady + dice.millis(1..60));
            }
        }
    }
}

impl MoveLog {
    fn step(&mut self, token: &str, machine: &mut Machine, dice: &mut Dice) -> Option<Report> {
        let Some(pid) = machine.pid_of(token) else { return Some(Report::Gone { trouble: None }) };
        let bytes = machine.processes[&pid].memory;
        let (source, target) = match &self.kind {
            MoveKind::Move { source, target, .. } => (source.clone(), Some(target.clone())),
            MoveKind::Suspend { source, .. } => (source.clone(), None),
            MoveKind::Resume { image, target } => (image.source.clone(), Some(target.clone())),
        };
        if !self.is_touched {
            if dice.strikes(Fault::MoveFails) {
                return Some(Report::Refused("it uses NCCL".to_owned()));
            }
            self.is_touched = true;
            machine.processes.get_mut(&pid).unwrap().is_frozen = true;
            return None;
        }

        let image =
            Image { process: process_id(pid), source: source.clone(), bytes, room: bytes, is_pinned: false };
        let Some(target) = target else { return Some(Report::Parked { image, trouble: None }) };
        let mut restore = |on: DeviceKey, trouble| {
            if machine.free(&on) < bytes {
                return None;
            }
            let process = machine.processes.get_mut(&pid).unwrap();
            process.is_frozen = false;
            process.gpus = vec![on.clone()];
            Some(Report::Running { on, bytes, trouble })
        };
        let trouble = Some("the driver refused".to_owned());
        let report = match dice.strikes(Fault::MoveFails) {
            false => restore(target, None),
            true if dice.chance(0.2) => Some(Report::Lost("the restore failed".to_owned())),
            true if matches!(self.kind, MoveKind::Move { .. }) && dice.chance(0.5) => {
                restore(source, trouble.clone())
            }
            true => None,
        };
        Some(report.unwrap_or(Report::Parked { image, trouble }))
    }
}
