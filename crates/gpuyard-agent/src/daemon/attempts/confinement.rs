//! The service's cgroups. They are root's, so no member can leave one.

use gpuyard_api::order::Confinement;
use gpuyard_core::inventory::Inventory;
use gpuyard_core::job::{Job, MoveMethod};
use gpuyard_core::process::JobCgroup;
use gpuyard_core::scheduler::Grant;

use crate::daemon::shared::Shared;
use crate::sys::cgroup;
use crate::sys::fence::Fence;

#[derive(Default)]
pub struct CgroupEnforcer {
    /// Those of attempts that are over, until the kernel lets them be removed.
    spent: Vec<JobCgroup>,
    problem: Option<String>,
}

impl CgroupEnforcer {
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    fn note_problem(&mut self, problem: String) {
        if self.problem.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
        self.problem = Some(problem);
    }

    /// Makes an attempt's cgroup under the service. If that is fenced, also gives the machine as it looks from inside.
    pub fn confine(
        &mut self,
        shared: Shared,
        job: &Job,
        token: &str,
        grant: &Grant,
    ) -> (Option<Confinement>, Option<Inventory>) {
        if job.owner.is_none() {
            return (None, None);
        }
        let ram = job.request.ram.filter(|_| job.adopted().is_none()).map(|_| grant.ram);
        let make = || cgroup::confine(token, job.request.cpus.filter(|cpus| cpus.0 > 0), ram);
        let Some(made) = make() else {
            let problem = "no cgroup can be made, so jobs are neither confined nor fenced; mount /sys/fs/cgroup for writing";
            self.note_problem(problem.to_owned());
            return (None, None);
        };
        // The driver can restore a live job only on a GPU that it could open from its start, and an adopted one has
        // counted its GPUs already.
        let wants_fence =
            shared.config().service.fence && job.options.means != MoveMethod::Live && job.adopted().is_none();
        let Some(inventory) =
            shared.engine.driver().inventory().filter(|known| wants_fence && !known.devices.is_empty())
        else {
            return (Some(made), None);
        };
        let granted: Vec<_> = grant.devices().filter_map(|key| inventory.device(key)).collect();
        let (cause, confinement) = match Fence::around(inventory, &granted) {
            Err(cause) => (cause, Some(made)),
            Ok((fence, inside)) => match fence.raise(&made.cgroup) {
                Ok(()) => {
                    self.problem = None;
                    return (Some(made), Some(inside));
                }
                Err(error) => {
                    // Half a fence would change how the job counts its GPUs.
                    cgroup::remove(&made.cgroup);
                    (error.to_string(), make())
                }
            },
        };
        self.note_problem(format!(
            "jobs aren't fenced off other GPUs, since {cause}; service.fence = false accepts that"
        ));
        (confinement, None)
    }

    pub fn release(&mut self, cgroup: JobCgroup) {
        self.spent.push(cgroup);
        self.tidy();
    }

    pub fn tidy(&mut self) {
        self.spent.retain(|spent| {
            cgroup::purge(spent);
            cgroup::remove(spent);
            spent.folders.iter().any(|folder| std::path::Path::new(folder).exists())
        });
    }
}
