//! The options that give a container its job's GPUs, in place of any that it asked for.

use gpuyard_core::inventory::Vendor;
use gpuyard_core::raw::Raw;
use gpuyard_core::visibility::{CUDA_MASK, HIP_MASK, ROCR_MASK};

use super::line::{Engine, Flag, Line};
use super::{ContainerResources, amd};
use crate::helpers::allowance;
use crate::sys::invocation::first_numbers;

const CDI: &str = "nvidia.com/gpu=";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const ABOUT_THE_JOB: [&str; 7] = [
    "GPUYARD_JOB_ID",
    "GPUYARD_JOB_UUID",
    "PYTHONUNBUFFERED",
    "GPUYARD_RESTART_COUNT",
    "MASTER_PORT",
    "PET_MASTER_PORT",
    "NCCL_SET_THREAD_NAME",
];

fn passed_on(
    names: &[&'static str],
    variable: impl Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    names.iter().filter_map(|name| Some((*name, variable(name)?))).collect()
}

fn is_cdi(flag: &Flag) -> bool {
    flag.is("device") && flag.value.as_ref().is_some_and(|device| device.starts_with(CDI))
}

fn is_gpu_node(flag: &Flag) -> bool {
    let number = flag.value.as_deref().and_then(|device| device.strip_prefix("/dev/nvidia"));
    flag.is("device") && number.is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()))
}

/// The arguments for docker or podman. Of two values for a variable or a limit, the later counts.
pub fn for_engine(
    line: &Line,
    resources: &ContainerResources,
    label: &str,
    is_root: bool,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Vec<Raw>, &'static str> {
    let settings = |variables: Vec<(&str, String)>| {
        variables.into_iter().map(|(name, value)| format!("--env={name}={value}")).collect::<Vec<_>>()
    };
    let mut defaults = defaults_for_container(false, &variable);
    // JAX fails on two names for its limit.
    if line
        .values("e")
        .chain(line.values("env"))
        .any(|setting| setting.starts_with("XLA_CLIENT_MEM_FRACTION"))
    {
        defaults.retain(|(name, _)| !name.starts_with("XLA_"));
    }
    let mut before = settings(defaults);
    // Without root, podman often can't set limits, and fails if it is asked to.
    if line.engine == Engine::Docker || is_root {
        before.extend(resources.cpus.map(|cpus| format!("--cpus={cpus}")));
        before.extend(resources.ram.map(|ram| format!("--memory={}", ram.0)));
    }
    let (mut after, masks) = match resources.vendor {
        Vendor::Nvidia => nvidia(line, resources),
        Vendor::Amd => {
            (amd::options(line, resources), amd::masks(line, resources, is_root, variable(ROCR_MASK))?)
        }
    };
    after.extend(settings(masks).into_iter().chain([format!("--label={label}")]));
    let kept = line
        .flags
        .iter()
        .filter(|flag| !(flag.is("gpus") || is_cdi(flag) || is_gpu_node(flag)))
        .filter(|flag| !(resources.vendor == Vendor::Amd && amd::chooses_gpus(flag)))
        .flat_map(|flag| flag.words);
    let start = line.before_verb.iter().skip(1).chain(line.verb).cloned();
    Ok(start
        .chain(before.into_iter().map(Raw::from))
        .chain(kept.cloned())
        .chain(after.into_iter().map(Raw::from))
        .chain(line.rest.iter().cloned())
        .collect())
}

/// In the way that the command asked for GPUs, since that is what its host has set up.
fn nvidia(line: &Line, resources: &ContainerResources) -> (Vec<String>, Vec<(&'static str, String)>) {
    let uuids = resources.uuids.join(",");
    let by_runtime = line.values("runtime").any(|runtime| runtime.contains("nvidia"))
        && line.values("gpus").next().is_none();
    let by_cdi = !by_runtime && (line.engine == Engine::Podman || line.flags.iter().any(is_cdi));
    let options = if uuids.is_empty() || by_runtime {
        Vec::new()
    } else if by_cdi {
        resources.uuids.iter().map(|uuid| format!("--device={CDI}{uuid}")).collect()
    } else {
        vec![format!(
            "--gpus=\"device={uuids}\"{}",
            line.values("gpus").map(other_fields).collect::<String>()
        )]
    };
    // CUDA counts the GPUs that it can open, which in a privileged container are all.
    let sees_others = line.has_switch(' ', "privileged");
    let needs_uuids =
        sees_others || resources.prefers_uuids || resources.uuids.iter().any(|uuid| uuid.starts_with("MIG"));
    // NVIDIA's images set this to `all`, which its runtime would act on.
    let for_runtime = if uuids.is_empty() || by_cdi { "void".to_owned() } else { uuids.clone() };
    let mask = if needs_uuids { uuids } else { first_numbers(resources.uuids.len()) };
    (
        options,
        vec![("NVIDIA_VISIBLE_DEVICES", for_runtime), (ORDER, "PCI_BUS_ID".to_owned()), (CUDA_MASK, mask)],
    )
}

/// The fields of a `--gpus` that don't choose GPUs, such as its capabilities, each after a comma.
fn other_fields(request: &str) -> String {
    let mut is_quoted = false;
    let fields = request.split(|c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    });
    let is_kept = |field: &&str| {
        ["capabilities=", "driver=", "options="]
            .iter()
            .any(|key| field.trim_start_matches('"').starts_with(key))
    };
    fields.filter(is_kept).map(|field| format!(",{field}")).collect()
}

/// Apptainer shows every GPU or none, so the job's mask means the same inside.
pub fn for_apptainer(line: &Line, resources: &ContainerResources) -> Vec<Raw> {
    let switch = if resources.vendor == Vendor::Amd { "--rocm" } else { "--nv" };
    let switch = (!resources.uuids.is_empty()).then(|| Raw::from(switch));
    line.before_verb
        .iter()
        .skip(1)
        .chain(line.verb)
        .cloned()
        .chain(switch)
        .chain(line.rest.iter().cloned())
        .collect()
}

fn defaults_for_container(
    is_in_cgroup: bool,
    variable: impl Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    passed_on(&[&ABOUT_THE_JOB[..], &allowance::VARIABLES].concat(), |name| {
        allowance::unguarded(name, is_in_cgroup, &variable)
    })
}

/// These get through `--cleanenv` and `--containall`.
pub fn apptainer_variables(
    program: &Raw,
    variable: impl Fn(&str) -> Option<String>,
) -> Vec<(String, String)> {
    let prefix = if program.as_path().ends_with("singularity") { "SINGULARITYENV_" } else { "APPTAINERENV_" };
    let inside = |(name, value)| (format!("{prefix}{name}"), value);
    let defaults = defaults_for_container(true, &variable).into_iter().map(inside);
    let masks = passed_on(&[ORDER, CUDA_MASK, ROCR_MASK, HIP_MASK], &variable).into_iter().map(inside);
    defaults.filter(|(name, _)| variable(name).is_none()).chain(masks).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(command: &str, vendor: Vendor, uuids: &[&str]) -> Option<String> {
        let uuids = uuids.iter().map(|uuid| uuid.to_string()).collect();
        rewritten_for(command, &ContainerResources { vendor, uuids, ..ContainerResources::default() })
    }

    fn rewritten_for(command: &str, resources: &ContainerResources) -> Option<String> {
        let argv: Vec<_> = command.split(' ').map(Raw::from).collect();
        let variable = |name: &str| (name == ROCR_MASK).then(|| "3".to_owned());
        let words = for_engine(&Line::parse(&argv)?, resources, "L", false, variable).ok()?;
        Some(
            words
                .iter()
                .map(Raw::lossy)
                .filter(|word| !word.contains(ORDER))
                .collect::<Vec<_>>()
                .join(" ")
                .replace("--env=", "")
                .replace("_VISIBLE_DEVICES", ""),
        )
    }

    #[test]
    fn the_jobs_gpus_replace_those_asked_for_and_the_images_own_arguments_stay() {
        for (command, expected) in [
            (
                "docker run --gpus all -itv a:b --rm img --gpus 2",
                r#"run -itv a:b --rm --gpus="device=A,B" NVIDIA=A,B CUDA=0,1 --label=L img --gpus 2"#,
            ),
            (
                r#"docker -H run container run --gpus="device=0,1","capabilities=compute,video" img"#,
                r#"-H run container run --gpus="device=A,B","capabilities=compute,video" NVIDIA=A,B CUDA=0,1 --label=L img"#,
            ),
            (
                "docker run --runtime nvidia -eX=1 --privileged img",
                "run --runtime nvidia -eX=1 --privileged NVIDIA=A,B CUDA=A,B --label=L img",
            ),
            (
                "docker run --device nvidia.com/gpu=all --device=/dev/nvidia7 --device /dev/fuse img",
                "run --device /dev/fuse --device=nvidia.com/gpu=A --device=nvidia.com/gpu=B NVIDIA=void CUDA=0,1 --label=L img",
            ),
            (
                "/bin/podman run --name --gpus -- img",
                "run --name --gpus --device=nvidia.com/gpu=A --device=nvidia.com/gpu=B NVIDIA=void CUDA=0,1 --label=L -- img",
            ),
        ] {
            assert_eq!(rewritten(command, Vendor::Nvidia, &["A", "B"]).unwrap(), expected);
        }
        assert_eq!(
            rewritten("docker run --gpus all img", Vendor::Nvidia, &[]).unwrap(),
            "run NVIDIA=void CUDA= --label=L img"
        );
    }

    #[test]
    fn on_amd_the_mask_names_the_jobs_gpu_among_those_that_the_container_can_open() {
        let on = |id: &str, is_fenced, options: &str| {
            let (uuids, minors) = (vec![id.to_owned()], vec![131]);
            let resources = ContainerResources {
                vendor: Vendor::Amd,
                uuids,
                minors,
                is_fenced,
                ..ContainerResources::default()
            };
            let line = rewritten_for(&format!("{options} img"), &resources)?;
            Some(
                line.replace("--device=/dev/kfd --device=/dev/dri/renderD131", "OWN")
                    .replace(" --label=L img", ""),
            )
        };
        let greedy = "docker run --device /dev/dri/ --device=/dev/dri/renderD128:/dev/dri/renderD128 --device amd.com/gpu=all";
        assert_eq!(on("GPU-a", true, greedy).unwrap(), "run OWN ROCR=GPU-a HIP=0");
        assert_eq!(on("3", true, greedy).unwrap(), "run OWN ROCR=0 HIP=0");
        assert_eq!(
            on("3", false, "docker run --device /dev/kfd -v /dev:/dev").unwrap(),
            "run --device /dev/kfd -v /dev:/dev --device=/dev/dri/renderD131 ROCR=0 HIP=0"
        );
        for wide in ["docker run --privileged", "docker run --runtime=amd", "podman run -v /dev/dri:/dev/dri"]
        {
            assert!(on("GPU-a", true, wide).unwrap().ends_with("OWN ROCR=GPU-a HIP=0"), "{wide}");
            assert!(on("3", false, wide).unwrap().ends_with("OWN ROCR=3 HIP=0"), "{wide}");
            assert_eq!(on("3", true, wide), None, "{wide}");
        }
        assert_eq!(
            rewritten("docker run --device /dev/dri img", Vendor::Amd, &[]).unwrap(),
            "run ROCR= HIP= --label=L img"
        );
    }

    #[test]
    fn other_commands_are_left_alone() {
        for command in [
            "docker",
            "docker ps -a",
            "docker exec c run x",
            "docker run",
            "docker run --rm",
            "docker run -e",
            "docker run -é",
            "echo docker run img",
        ] {
            assert_eq!(rewritten(command, Vendor::Nvidia, &[]), None, "{command}");
        }
    }

    #[test]
    fn detaching_is_seen_however_it_is_written() {
        for (options, expected) in [
            ("-d", true),
            ("-itd", true),
            ("--detach", true),
            ("-dp 80", true),
            ("--detach=false", false),
            ("-d=0", false),
            ("-wd", false),
            ("-e -d", false),
        ] {
            let argv: Vec<_> = format!("docker run {options} img -d").split(' ').map(Raw::from).collect();
            assert_eq!(Line::parse(&argv).unwrap().has_switch('d', "detach"), expected, "{options}");
        }
    }
}
