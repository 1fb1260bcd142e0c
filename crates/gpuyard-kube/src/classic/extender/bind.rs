//! Booking a pod's GPUs in its node's ledger, and then binding it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use gpuyard_core::units::Millis;
use serde::Deserialize;
use serde_json::json;

use super::filter::STARTING;
use crate::api::Server;
use crate::classic::booking::OpenLedger;
use crate::model::ask::Ask;
use crate::model::objects::ObjectName;
use crate::model::records::{Uid, now};
use crate::model::view::NO_AGENT;
use crate::retry::{Failure, persist};
use crate::watch::Watched;

/// For people to read. The booking that counts is in the node's ledger.
const CHOSEN: &str = "gpuyard.io/gpus";
/// Less than the time that the chart has kube-scheduler wait.
const BIND_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Binding {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

pub struct Binder {
    server: Server,
    view: Watched,
    lock_time: Millis,
    /// So that of this process's bindings for a node, only one at a time asks the API server about its lock.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Binder {
    pub fn new(server: Server, view: Watched, lock_time: Millis) -> Self {
        Self { server, view, lock_time, turns: Mutex::default() }
    }

    /// Gives what has gone wrong, if anything has.
    pub async fn bind(&self, binding: Binding) -> Option<String> {
        let pod = ObjectName { namespace: binding.pod_namespace.clone(), name: binding.pod_name.clone() };
        let turn = {
            let mut turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&binding.node).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(binding.node.clone(), Arc::downgrade(&turn));
            turn
        };
        let began = std::time::Instant::now();
        let result = match tokio::time::timeout(BIND_PATIENCE, turn.lock()).await {
            Ok(_turn) => {
                persist(BIND_PATIENCE.saturating_sub(began.elapsed()), || self.try_to_bind(&pod, &binding))
                    .await
            }
            Err(_) => Err(Failure::Busy("other pods are being bound there".to_owned())),
        };
        let error =
            result.err().map(|failure| format!("gpuyard can't bind {pod} to {}: {failure}", binding.node));
        if let Some(error) = &error {
            self.view.lock().assume(&binding.pod_uid, None);
            tracing::warn!("{error}");
        }
        error
    }

    /// Another device plugin chooses the GPUs there.
    fn is_anothers(&self, node: &str) -> bool {
        let view = self.view.lock();
        view.number_of(node).is_some_and(|site| view.sites[site].is_anothers)
    }

    /// The view may be behind, but a booking that is kept too long gives no GPU out twice.
    fn may_have_lapsed(&self, book: &OpenLedger, node: &str) -> bool {
        let view = self.view.lock();
        let is_in_use = |uid: &Uid| {
            view.number_of(node).is_some_and(|site| {
                view.sites[site].has_pod(uid) && view.sites[site].booked_pods.contains(uid)
            })
        };
        book.ledger.lock.is_some() || !book.ledger.bookings.keys().all(is_in_use)
    }

    async fn try_to_bind(
        &self,
        name: &ObjectName,
        Binding { pod_uid: uid, node, .. }: &Binding,
    ) -> Result<(), Failure> {
        let pod = self
            .server
            .pod(name)
            .await?
            .filter(|pod| pod.uid() == uid)
            .ok_or(Failure::Refused("it has been deleted".to_owned()))?;
        match &pod.spec.node_name {
            // An earlier try's answer was lost.
            Some(bound) if bound == node => return Ok(()),
            Some(bound) => return Err(Failure::Refused(format!("it is on {bound} already"))),
            None => {}
        }
        let Some(ask) = Ask::of(&pod, &self.server.cluster.resource).map_err(Failure::Refused)? else {
            return Ok(self.server.bind(name, uid, node, json!({})).await?);
        };
        if self.is_anothers(node) {
            return Ok(self.server.bind(name, uid, node, json!({})).await?);
        }
        let mut book = OpenLedger::read(&self.server, node).await?;
        // Only the pods tell a new node from one whose ledger was deleted.
        if !book.exists() || self.may_have_lapsed(&book, node) {
            book.prune(&self.server).await?;
        }
        if !book.exists()
            && book.pods.iter().any(|pod| matches!(Ask::of(pod, &self.server.cluster.resource), Ok(Some(_))))
        {
            return Err(Failure::Busy(
                "its bookings have been deleted, and its node agent has yet to restore them".to_owned(),
            ));
        }
        if book.ledger.lock.as_ref().is_some_and(|(holder, _)| holder != uid) {
            return Err(Failure::Busy("its kubelet has yet to take the pod before".to_owned()));
        }
        let booking = {
            let mut view = self.view.lock();
            let site = view
                .number_of(node)
                .filter(|_| view.awaited_lists == 0)
                .ok_or(Failure::Busy(STARTING.to_owned()))?;
            let report = view.sites[site]
                .report
                .clone()
                .unwrap_or(Err(NO_AGENT.to_owned()))
                .map_err(Failure::Refused)?;
            let preferred = view
                .booked_for(uid)
                .find(|(other, _)| *other == site)
                .map(|(_, booking)| booking.gpus.clone());
            let booking = book.add(&report, (name, uid), &ask.needs, &preferred.unwrap_or_default())?;
            view.assume(uid, Some((site, booking.clone())));
            booking
        };
        book.ledger.lock = Some((uid.clone(), now() + self.lock_time));
        book.save(&self.server, None).await?;
        let gpus: Vec<_> = booking.gpus.iter().map(|gpu| gpu.0.as_str()).collect();
        Ok(self.server.bind(name, uid, node, json!({CHOSEN: gpus.join(",")})).await?)
    }
}
