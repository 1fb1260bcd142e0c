//! Seeing a GPU's memory run out before it does.

use std::collections::{BTreeMap, VecDeque};

use super::load::User;
use crate::ledger::{Account, Owner};
use crate::units::{Bytes, Millis};

/// The memory in use beyond all bookings, over time. Growth within a booking endangers nobody.
#[derive(Debug, Default)]
pub struct Growth(VecDeque<(Millis, BTreeMap<User, Bytes>)>);

impl Growth {
    pub fn observe(&mut self, account: &Account, now: Millis, span: Millis) {
        let mut excess = BTreeMap::from([(None, account.outside)]);
        for holder in &account.holders {
            if let (Some(booked), Some(used)) = (holder.booked, holder.used) {
                let user = if let Owner::Job(job) = holder.owner { Some(job) } else { None };
                *excess.entry(user).or_default() += used - booked;
            }
        }
        self.0.push_back((now, excess));
        while self.0.len() > 3 && now - self.0[1].0 >= span {
            self.0.pop_front();
        }
    }

    /// Bytes a second, of the users that `counts`. One jump is no growth, so it is that of the slower half of `span`.
    pub fn rate(&self, span: Millis, counts: impl Fn(User) -> bool) -> f64 {
        let at = |position: usize| {
            let (moment, excess) = self.0.get(position)?;
            Some((
                *moment,
                excess.iter().filter(|(user, _)| counts(**user)).map(|(_, bytes)| *bytes).sum::<Bytes>(),
            ))
        };
        let between = |from: (Millis, Bytes), to: (Millis, Bytes)| {
            (to.1 - from.1).0 as f64 * 1000.0 / (to.0 - from.0).0.max(1) as f64
        };
        match (at(0), at(self.0.len() / 2), at(self.0.len().saturating_sub(1))) {
            (Some(first), Some(middle), Some(last)) if last.0 - first.0 >= span => {
                between(first, middle).min(between(middle, last))
            }
            _ => 0.0,
        }
    }
}
