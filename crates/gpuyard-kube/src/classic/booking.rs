//! Changing a node's ledger. Every change starts from a fresh read of it, and only a fresh read of the node's pods ends a booking.

use gpuyard_core::inventory::DeviceKey;
use gpuyard_core::request::Needs;
use gpuyard_core::units::Millis;
use kube::api::DynamicObject;
use serde_json::json;

use crate::api::Server;
use crate::model::objects::{ObjectName, Pod};
use crate::model::records::{self, Booking, LEDGER_OF, Ledger, Report, Uid, now};
use crate::model::site;
use crate::retry::Failure;

/// How long a booking waits for its pod to be bound, should the extender die in between.
pub const BIND_WITHIN: Millis = Millis::seconds(30);

pub struct OpenLedger<'a> {
    node: &'a str,
    lease: Option<DynamicObject>,
    stored: Ledger,
    /// Without what is known to have lapsed.
    pub ledger: Ledger,
    ended: Vec<Uid>,
    pub pods: Vec<Pod>,
}

impl<'a> OpenLedger<'a> {
    pub async fn open(server: &Server, node: &'a str) -> Result<Self, Failure> {
        let mut book = Self::read(server, node).await?;
        book.prune(server).await?;
        Ok(book)
    }

    /// With every booking that is stored, and no pods.
    pub async fn read(server: &Server, node: &'a str) -> Result<Self, Failure> {
        let lease = server.record(&format!("{LEDGER_OF}{node}")).await?;
        let stored: Ledger =
            lease.as_ref().map(records::read).transpose().map_err(Failure::Refused)?.unwrap_or_default();
        let mut ledger = stored.clone();
        ledger.lock.take_if(|(_, until)| *until <= now());
        Ok(Self { node, lease, stored, ledger, ended: Vec::new(), pods: Vec::new() })
    }

    /// Lists the node's pods, and drops what has lapsed. The API server may have to scan every pod of the cluster for that.
    pub async fn prune(&mut self, server: &Server) -> Result<(), Failure> {
        let node = self.node;
        // After the ledger, so that every pod of it that has been bound is among them.
        let pods = server.pods_on(node).await?;
        for (uid, booking) in &self.stored.bookings {
            let is_here = pods.iter().any(|pod| pod.uid() == uid);
            let may_come = |pod: Pod| {
                pod.uid() == uid && !pod.has_ended() && pod.spec.node_name.is_none_or(|other| other == node)
            };
            let stands = (is_here && !booking.is_hold)
                || (booking.until > now() && server.pod(&booking.pod).await?.is_some_and(may_come));
            if !stands {
                self.ledger.bookings.remove(uid);
                self.ended.push(uid.clone());
            }
        }
        let is_admitted =
            |uid: &Uid| pods.iter().any(|pod| pod.uid() == uid && pod.status.start_time.is_some());
        // The lock may have run out while the pods were listed.
        let Ledger { bookings, lock } = &mut self.ledger;
        lock.take_if(|(uid, until)| *until <= now() || !bookings.contains_key(uid) || is_admitted(uid));
        self.pods = pods;
        Ok(())
    }

    pub fn exists(&self) -> bool {
        self.lease.is_some()
    }

    /// Books GPUs for a pod in place of any that it had, keeping to `preferred` if it can.
    pub fn add(
        &mut self,
        report: &Report,
        (pod, uid): (&ObjectName, &str),
        needs: &Needs,
        preferred: &[DeviceKey],
    ) -> Result<Booking, Failure> {
        report.objection(now()).map_or(Ok(()), |objection| Err(Failure::Refused(objection.to_owned())))?;
        let earlier = self.ledger.bookings.remove(uid);
        let preferred = earlier.as_ref().map_or(preferred, |earlier| &earlier.gpus);
        let described = site::describe(
            report,
            &self.ledger.bookings.iter().collect::<Vec<_>>(),
            &self.ended.iter().collect::<Vec<_>>(),
        );
        let grant = site::choose(described, needs, preferred).map_err(Failure::Refused)?;
        let booking = Booking::of(pod.clone(), &grant, now() + BIND_WITHIN);
        self.ledger.bookings.insert(uid.to_owned(), booking.clone());
        Ok(booking)
    }

    /// `owner` is the node's uid, if the Lease is to name it.
    pub async fn save(self, server: &Server, owner: Option<&str>) -> Result<Ledger, Failure> {
        if self.ledger != self.stored || self.lease.is_none() {
            // For `kubectl get leases`.
            let holder = self
                .ledger
                .lock
                .as_ref()
                .and_then(|(uid, _)| self.ledger.bookings.get(uid))
                .map(|booking| booking.pod.to_string());
            let (name, owner) = (format!("{LEDGER_OF}{}", self.node), owner.map(|uid| (self.node, uid)));
            server
                .swap_record(&name, self.lease, owner, &self.ledger, json!({"holderIdentity": holder}))
                .await?;
        }
        Ok(self.ledger)
    }
}
