//! Keeping a [`View`] up to date. A watch that breaks or expires is begun again from a new list.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::DynamicObject;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, Event, watcher};

use crate::api::{Server, UNFINISHED};
use crate::connection::described;
use crate::objects::{Node, Pod};
use crate::records::{self, LEDGER_OF, RECORD, REPORT_OF};
use crate::view::View;

/// A page is in memory whole, as JSON.
const PAGE: u32 = 200;
/// Often, so that a request finds little to catch up on.
const SETTLE_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Watched(Arc<Mutex<View>>);

#[derive(Debug, Clone, Copy)]
enum Kind {
    Pods,
    Nodes,
    Leases,
}

impl Kind {
    fn key(self, object: &DynamicObject) -> String {
        if let Self::Pods = self { &object.metadata.uid } else { &object.metadata.name }
            .clone()
            .unwrap_or_default()
    }

    /// `None` removes it.
    fn set(self, view: &mut View, key: &str, object: Option<DynamicObject>, resource: &str) {
        match (self, object) {
            (Self::Pods, Some(pod)) => view.set_pod(Pod::of(pod), resource),
            (Self::Pods, None) => view.forget_pod(key),
            (Self::Nodes, node) => view.edit(key).node = node.map(Node::of),
            (Self::Leases, lease) if let Some(node) = key.strip_prefix(REPORT_OF) => {
                view.edit(node).report = lease.as_ref().map(records::read)
            }
            (Self::Leases, lease) if let Some(node) = key.strip_prefix(LEDGER_OF) => {
                view.edit(node).ledger = lease.as_ref().map(records::read)
            }
            (Self::Leases, _) => {}
        }
    }

    fn keys(self, view: &View) -> Vec<String> {
        let names = view.sites.iter().map(|site| &site.name).filter(|name| !name.is_empty());
        match self {
            Self::Pods => view.pods.keys().cloned().collect(),
            Self::Nodes => names.cloned().collect(),
            Self::Leases => names
                .flat_map(|node| [REPORT_OF, LEDGER_OF].map(|prefix| format!("{prefix}{node}")))
                .collect(),
        }
    }
}

impl Watched {
    /// It goes on for as long as the runtime does.
    pub fn start(server: &Server) -> Self {
        let (watched, kinds) = (Self(Arc::default()), [Kind::Pods, Kind::Nodes, Kind::Leases]);
        watched.lock().awaited_lists = kinds.len();
        for kind in kinds {
            tokio::spawn(watched.clone().follow(server.clone(), kind));
        }
        let aging = watched.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SETTLE_EVERY).await;
                aging.lock().age();
            }
        });
        watched
    }

    pub fn lock(&self) -> MutexGuard<'_, View> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow(self, server: Server, kind: Kind) {
        let config = Config::default().page_size(PAGE);
        let (api, config) = match kind {
            Kind::Pods => (server.all_pods(), config.fields(UNFINISHED)),
            Kind::Nodes => (server.nodes(), config),
            Kind::Leases => (server.leases(), config.labels(RECORD)),
        };
        let mut events = watcher(api, config).default_backoff().boxed();
        let (mut unseen, mut has_listed, mut complaint) = (HashSet::new(), false, String::new());
        while let Some(event) = events.next().await {
            let (mut view, resource) = (self.lock(), &server.cluster.resource);
            match event {
                Ok(Event::Init) => unseen = kind.keys(&view).into_iter().collect(),
                Ok(Event::InitApply(object) | Event::Apply(object)) => {
                    let key = kind.key(&object);
                    unseen.remove(&key);
                    kind.set(&mut view, &key, Some(object), resource);
                }
                Ok(Event::Delete(object)) => kind.set(&mut view, &kind.key(&object), None, resource),
                Ok(Event::InitDone) => {
                    for key in &std::mem::take(&mut unseen) {
                        kind.set(&mut view, key, None, resource);
                    }
                    view.awaited_lists -= usize::from(!std::mem::replace(&mut has_listed, true));
                    complaint.clear();
                }
                Err(error) if std::mem::replace(&mut complaint, described(&error)) != complaint => {
                    tracing::warn!("can't watch {kind:?}: {complaint}; trying again")
                }
                Err(_) => {}
            }
        }
    }
}
