//! Keeping a [`View`] up to date. A watch that breaks or expires is begun again from a new list.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};

use crate::api::{Kind, Server, UNFINISHED};
use crate::connection::described;
use crate::model::gang::Job;
use crate::model::objects::{Node, ObjectName, Pod};
use crate::model::records::{self, LEDGER_OF, RECORD, REPORT_OF};
use crate::model::view::View;

/// A page is in memory whole, as JSON.
const PAGE: u32 = 200;
/// Often, so that a request finds little to catch up on.
const SETTLE_EVERY: Duration = Duration::from_millis(250);

/// One object, whatever its version.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub name: ObjectName,
    pub uid: String,
}

pub enum Change {
    /// `None` if it is gone.
    Object(Key, Option<Box<DynamicObject>>),
    /// The first list is complete.
    Listed,
}

impl Key {
    fn of(object: &DynamicObject) -> Self {
        Self { name: ObjectName::of(&object.metadata), uid: object.metadata.uid.clone().unwrap_or_default() }
    }
}

/// It never returns.
pub async fn follow(server: Server, kind: Kind, config: Config, mut take: impl FnMut(Change)) {
    let mut events = watcher(server.all(kind), config.page_size(PAGE)).default_backoff().boxed();
    let mut known = HashSet::<Key>::new();
    let mut unseen = HashSet::new();
    let mut listed_names = HashSet::new();
    let mut has_listed = false;
    let mut complaint = String::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => unseen.clone_from(&known),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = Key::of(&object);
                if known.insert(key.clone()) && !unseen.is_empty() {
                    listed_names.insert(key.name.clone());
                }
                unseen.remove(&key);
                take(Change::Object(key, Some(Box::new(object))));
            }
            Ok(Event::Delete(object)) => {
                known.remove(&Key::of(&object));
                take(Change::Object(Key::of(&object), None));
            }
            Ok(Event::InitDone) => {
                let replaced = std::mem::take(&mut listed_names);
                for key in std::mem::take(&mut unseen) {
                    known.remove(&key);
                    // Where objects are kept by name, a successor has taken its place already.
                    if kind.is_kept_by_uid() || !replaced.contains(&key.name) {
                        take(Change::Object(key, None));
                    }
                }
                if !std::mem::replace(&mut has_listed, true) {
                    take(Change::Listed);
                }
                complaint.clear();
            }
            // Most clusters have no such kind.
            Err(_) if kind == Kind::PodGroup && !has_listed => {}
            Err(error) if std::mem::replace(&mut complaint, described(&error)) != complaint => {
                tracing::warn!("can't watch each {kind:?}: {complaint}; trying again")
            }
            Err(_) => {}
        }
    }
}

#[derive(Clone)]
pub struct Watched(Arc<Mutex<View>>);

pub fn apply(view: &mut View, kind: Kind, Key { name, uid }: Key, object: Option<DynamicObject>) {
    match (kind, object) {
        (Kind::Pod, Some(pod)) => view.set_pod(Pod::of(pod)),
        (Kind::Pod, None) => view.forget_pod(&uid),
        (Kind::Node, node) => view.edit(&name.name).node = node.map(Node::of),
        (Kind::Lease, lease) if let Some(node) = name.name.strip_prefix(REPORT_OF) => {
            view.edit(node).report = lease.as_ref().map(records::read)
        }
        (Kind::Lease, lease) if let Some(node) = name.name.strip_prefix(LEDGER_OF) => {
            view.edit(node).ledger = lease.as_ref().map(records::read)
        }
        (Kind::Job, Some(job)) => _ = view.gangs.jobs.insert(uid, Job::of(&job)),
        (Kind::Job, None) => _ = view.gangs.jobs.remove(&uid),
        (Kind::PodGroup, group) => match group.and_then(|group| group.data["spec"]["minMember"].as_u64()) {
            Some(size) => _ = view.gangs.groups.insert(name, size as usize),
            None => _ = view.gangs.groups.remove(&name),
        },
        (Kind::ResourceQuota, quota) => view.quotas.set(name, quota.as_ref()),
        _ => {}
    }
}

impl Watched {
    /// With all that the classic mode decides by.
    pub fn classic(server: &Server) -> Self {
        let watched = Self::new(server);
        for kind in [Kind::Pod, Kind::Node, Kind::Lease, Kind::Job, Kind::PodGroup, Kind::ResourceQuota] {
            watched.add(server, kind, move |view, key, object| apply(view, kind, key, object));
        }
        watched
    }

    /// It goes on for as long as the runtime does.
    pub fn new(server: &Server) -> Self {
        let watched = Self(Arc::new(Mutex::new(View::new(&server.cluster.resource))));
        let aging = watched.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SETTLE_EVERY).await;
                aging.lock().age();
            }
        });
        watched
    }

    pub fn add(
        &self,
        server: &Server,
        kind: Kind,
        mut set: impl FnMut(&mut View, Key, Option<DynamicObject>) + Send + 'static,
    ) {
        let config = match kind {
            Kind::Pod => Config::default().fields(UNFINISHED),
            Kind::Lease => Config::default().labels(RECORD),
            _ => Config::default(),
        };
        let awaited = usize::from(kind != Kind::PodGroup);
        self.lock().awaited_lists += awaited;
        let watched = self.clone();
        tokio::spawn(follow(server.clone(), kind, config, move |change| match change {
            Change::Object(key, object) => set(&mut watched.lock(), key, object.map(|object| *object)),
            Change::Listed => watched.lock().awaited_lists -= awaited,
        }));
    }

    pub fn lock(&self) -> MutexGuard<'_, View> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_ready(&self) -> bool {
        self.lock().awaited_lists == 0
    }
}
