//! The latest reading of the GPUs, and how far it can be trusted.

use std::time::Duration;

use crate::inventory::{DeviceLabel, Inventory};
use crate::job::Placed;
use crate::scheduler::Grant;
use crate::time::{Moment, Now};
use crate::units::Millis;

/// A job starts only on a reading this young, so a burst of starts asks the driver at most 20 times a second.
const CURRENT_FOR: Duration = Duration::from_millis(50);
/// What the machine has changes far more slowly than what is free.
const INVENTORY_FOR: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Driver {
    /// The last good reading.
    inventory: Option<Inventory>,
    read_at: Millis,
    /// Why there is no newer one.
    fault: Option<String>,
    answer: Option<Answer>,
    /// What no pass has taken in yet.
    news: Option<News>,
}

/// The last answer, good or bad.
#[derive(Debug, Clone, Copy)]
struct Answer {
    asked: Moment,
    came: Moment,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct News {
    /// Devices have come, gone or been renumbered.
    pub has_new_layout: bool,
    /// The driver has broken, broken otherwise, or recovered.
    pub has_new_fault: bool,
}

fn layout(inventory: &Inventory) -> impl Iterator<Item = (DeviceLabel, &Option<String>)> {
    inventory.devices.iter().map(|device| (device.label(), &device.uuid))
}

impl Driver {
    /// When the last good reading was asked for, unless there has been a fault since.
    pub(super) fn asked_at(&self) -> Option<Moment> {
        self.answer.filter(|_| self.fault.is_none()).map(|answer| answer.asked)
    }

    pub(super) fn record(&mut self, asked: Moment, result: Result<Inventory, String>, now: Now) {
        self.answer = Some(Answer { asked, came: now.steady });
        let news = self.news.get_or_insert_default();
        news.has_new_fault |= result.as_ref().err() != self.fault.as_ref();
        match result {
            Ok(inventory) => {
                news.has_new_layout |=
                    self.inventory.as_ref().is_none_or(|old| !layout(old).eq(layout(&inventory)));
                self.inventory = Some(inventory);
                self.read_at = now.wall();
                self.fault = None;
            }
            Err(fault) => self.fault = Some(fault),
        }
    }

    pub(super) fn forget_answer(&mut self) {
        self.answer = None;
    }

    pub(super) fn take_news(&mut self) -> Option<News> {
        self.news.take()
    }

    /// Whether there is an answer that the accounts don't show yet.
    pub fn has_news(&self) -> bool {
        self.news.is_some()
    }

    pub fn inventory(&self) -> Option<&Inventory> {
        self.inventory.as_ref()
    }

    pub fn read_at(&self) -> Millis {
        self.read_at
    }

    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    pub(super) fn has_answered_within(&self, age: Duration, now: Now) -> bool {
        self.answer.is_some_and(|answer| now.since(answer.came) < age)
    }

    /// Whether the last answer was asked for after `moment`.
    pub fn has_answered_since(&self, moment: Moment) -> bool {
        self.answer.is_some_and(|answer| answer.asked >= moment)
    }

    /// Whether a reading shows what happened at `moment`, or none is to be expected.
    pub(super) fn has_had_its_say_on(&self, moment: Moment) -> bool {
        self.fault.is_some() || self.has_answered_since(moment)
    }

    pub(super) fn is_current(&self, now: Now) -> bool {
        self.fault.is_none() && (self.has_news() || self.has_answered_within(CURRENT_FOR, now))
    }

    pub fn knows_the_machine(&self, now: Now) -> bool {
        self.has_answered_within(INVENTORY_FOR, now)
    }

    /// The inventory to judge requests by. An old "no GPUs" is not believed: it would send a job to the CPU.
    pub(super) fn for_admission(&self, now: Now) -> Option<&Inventory> {
        self.inventory().filter(|known| {
            !known.devices.is_empty() || (self.fault.is_none() && self.knows_the_machine(now))
        })
    }

    pub(super) fn placed(&self, grant: &Grant) -> Vec<Placed> {
        let devices = grant.devices().filter_map(|key| self.inventory()?.device(key));
        devices
            .map(|device| Placed {
                label: device.label(),
                uuid: device.uuid.clone(),
                model: device.name.clone(),
            })
            .collect()
    }

    pub(super) fn indexes(&self, grant: &Grant) -> Vec<u32> {
        self.placed(grant).iter().map(|device| device.label.index).collect()
    }
}
