//! The store, and the part of new jobs that the engine has no use for: their commands and environments.

use std::rc::Rc;

use gpuyard_api::invocation::{Command, Context};
use gpuyard_core::engine::Changes;
use gpuyard_core::job::JobId;
use gpuyard_core::raw::Raw;
use gpuyard_core::units::Bytes;

use crate::formats::store::{Arrival, Store};
use crate::sys::error::Result;

pub struct Database {
    store: Store,
    /// Of the submission that the engine is judging.
    offered: Option<Commands>,
    /// Of the jobs that it has accepted since the last commit, in order of id.
    arrivals: Vec<Arrival>,
}

/// What the jobs of one submission run.
pub struct Commands {
    pub token: i64,
    pub cwd: Raw,
    pub context: Option<Context>,
    pub argvs: Vec<Vec<Raw>>,
    /// What each counts for against its user's space.
    pub size: Bytes,
}

impl Database {
    pub fn new(store: Store) -> Self {
        Self { store, offered: None, arrivals: Vec::new() }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn offer(&mut self, commands: Option<Commands>) {
        self.offered = commands;
    }

    /// The offered commands are those of the jobs from `first` on.
    pub fn number(&mut self, first: JobId) {
        let Some(Commands { token, cwd, context, argvs, size }) = self.offered.take() else { return };
        let context = context.map(Rc::new);
        for (id, argv) in (first.0..).map(JobId).zip(argvs) {
            let command = Command { argv, cwd: cwd.clone() };
            self.arrivals.push(Arrival { id, token, command, context: context.clone(), size });
        }
    }

    /// If that fails, the engine refuses the new jobs, so they are dropped either way.
    pub fn commit(&mut self, changes: &Changes) -> Result<()> {
        self.store.commit(&std::mem::take(&mut self.arrivals), &changes.jobs, &changes.books)
    }

    pub fn command(&self, id: JobId) -> Result<Command> {
        match self.arrivals.binary_search_by_key(&id, |arrival| arrival.id) {
            Ok(position) => Ok(self.arrivals[position].command.clone()),
            Err(_) => self.store.command(id),
        }
    }

    pub fn arriving_size(&self) -> Bytes {
        self.arrivals.iter().map(|arrival| arrival.size).sum()
    }
}
