//! The container, pod or Slurm job that a process runs in, from the names that their managers give to cgroups.

use gpuyard_core::metrics::usage::Origin;

use crate::files::text;

pub fn of(pid: u32) -> Origin {
    let mut origin = parse(&text(format!("/proc/{pid}/cgroup")));
    // Slurm may run without cgroups, or name them otherwise. Only the process's owner and root can read this.
    let told = || {
        crate::inspect::environment(pid)
            .iter()
            .find_map(|entry| entry.strip_prefix("SLURM_JOB_ID=")?.parse::<u32>().ok())
    };
    origin.slurm_job = origin.slurm_job.or_else(|| told().map(|job| job.to_string()));
    origin
}

fn parse(membership: &str) -> Origin {
    let mut origin = Origin::default();
    for path in membership.lines().filter_map(|line| line.splitn(3, ':').nth(2)) {
        for part in path.split(['/', ':']) {
            origin.container = container(part).or(origin.container);
            // From another pod's cgroup namespace, the path leads up to just below `kubepods`.
            origin.pod =
                pod(part).filter(|_| path.contains("kubepods") || path.starts_with("/../")).or(origin.pod);
            origin.slurm_job = slurm_job(part).filter(|_| path.contains("slurm")).or(origin.slurm_job);
        }
    }
    origin
}

/// `ID`, `docker-ID.scope`, `cri-containerd-ID.scope`, `crio-ID`, `libpod-ID.scope` or `lxc.payload.NAME`.
fn container(part: &str) -> Option<String> {
    let id = part.trim_end_matches(".scope").rsplit('-').next().filter(|_| !part.contains("conmon"));
    let id = id
        .filter(|id| id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .and_then(|id| id.get(..12));
    id.or(part.strip_prefix("lxc.payload.")).map(|name| name.chars().take(64).collect())
}

/// `podUID`, or under systemd `kubepods-burstable-podUID.slice` with underscores for the UID's dashes.
fn pod(part: &str) -> Option<String> {
    let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    ((32..=36).contains(&uid.len()) && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
        .then_some(uid)
}

fn slurm_job(part: &str) -> Option<String> {
    part.strip_prefix("job_")?.parse::<u32>().ok().map(|id| id.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_managers_names_are_known() {
        let (id, uid) = ("0123456789abcdef".repeat(4), "1b4e28ba-2fa1-11d2-883f-0016d3cca427");
        let found = |path: String| {
            let origin = parse(&format!("1:cpu:/\n0::{path}\n"));
            [origin.container, origin.pod, origin.slurm_job].map(Option::unwrap_or_default)
        };
        for path in [
            format!("/docker/{id}"),
            format!("/system.slice/docker-{id}.scope"),
            format!("/machine.slice/libpod-{id}.scope/container"),
        ] {
            assert_eq!(found(path), ["0123456789ab", "", ""]);
        }
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for path in [
            format!("/kubepods/burstable/pod{uid}/{id}"),
            format!("/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{id}.scope"),
            format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
        ] {
            assert_eq!(found(path), ["0123456789ab", uid, ""]);
        }
        for path in
            ["/slurm/uid_1000/job_42/step_0", "/system.slice/slurmstepd.scope/job_42/step_batch/user/task_0"]
        {
            assert_eq!(found(path.into()), ["", "", "42"]);
        }
        assert_eq!(found("/user.slice/user-1000.slice/job_3/session-3.scope".into()), ["", "", ""]);
    }
}
