# shellcheck shell=bash
# What .ci/run's stages need, and how each tool is installed. A tool that is already there is left alone.

tools="${GPUYARD_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuyard-ci}"
export PATH="$tools/python/bin:$PATH" TORCH_BIN="$tools/torch/bin" GUEST_TOOLS="$tools/guest"
export KUBERNETES_BIN="$tools/kubernetes/bin" SMALL_MODEL="$tools/model" APPTAINER_BIN="$tools/apptainer/bin"
export DEBIAN_ROOT="$tools/debian" LAUNCHERS_BIN="$tools/launchers/bin"
export CUDA_CLIENTS_BIN="$tools/cuda/bin" CUDARC_CLIENT="$tools/cudarc/debug/cudarc-client"
export EXPERIMENTS_BIN="$tools/experiments/bin"

declare -A installed
has_package_lists=false

# Each suite's needs beyond `basics`. A suite that lacks something fails, since CI is set.
declare -A suite_needs=(
    [allowances]="torch"
    [amd]="launchers"
    [cgroups]="guest"
    [containers]="engines apptainer"
    [differential]="torch"
    [displacement]="torch"
    [experiments]="experiments"
    [guard]="compiler cuda_clients jemalloc"
    [dra]="engines kubernetes"
    [hardware]="torch"
    [hook]="torch"
    [jax]="torch"
    [kubernetes]="engines kubernetes"
    [launchers]="launchers"
    [logout]="torch"
    [mcp]="experiments"
    [nfs]="guest"
    [node_feature]="kubernetes"
    [packages]="debian_root"
    [phases]="torch model browser"
    [prometheus]="prometheus"
    [pytorch]="torch"
    [recipes]="torch"
    [servers]="ssh tmux experiments"
    [slurm]="slurm"
    [soak]="faketime"
    [staying_up]="faketime"
    [top]="tmux"
    [web]="browser ssh"
)

suite_names() { basename --suffix=.py suites/test_*.py | sed 's/^test_//'; }

need() {
    local tool
    for tool in "$@"; do
        if [ -z "${installed[$tool]:-}" ]; then
            "install_$tool"
            installed[$tool]=yes
        fi
    done
}

need_for_suites() {
    local suite needs
    need basics
    for suite in "$@"; do
        read -ra needs <<<"${suite_needs[$suite]:-}"
        need "${needs[@]}"
    done
}

need_for_all_suites() { need_for_suites "${!suite_needs[@]}"; }

need_for_benchmarks() { need basics browser ssh tmux rivals torch kubernetes; }

from_debian() {
    local count
    count=$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) || true
    if [ "$count" -ge $# ]; then return; fi
    if ! $has_package_lists; then
        apt-get update -qq
        has_package_lists=true
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

from_conda_forge() {
    if ! command -v micromamba >/dev/null; then
        echo ".ci/run: can't install ${*:2}, since there is no micromamba; put it on the PATH" >&2
        exit 1
    fi
    rm -rf "${tools:?}/$1"
    micromamba create --yes --prefix "$tools/$1" --channel conda-forge "${@:2}"
}

install_compiler() { command -v cc >/dev/null || from_debian build-essential; }
install_basics() { from_debian git iproute2 openssl procps python3 util-linux; }
install_packaging() { from_debian build-essential dpkg-dev; }
install_browser() { from_debian chromium chromium-driver; }
install_faketime() { from_debian libfaketime; }
install_jemalloc() { from_debian libjemalloc2; }
install_prometheus() { from_debian prometheus; }
install_rivals() { from_debian prometheus-node-exporter task-spooler time; }
install_slurm() { from_debian munge slurm-client slurmctld slurmd; }
install_ssh() { from_debian openssh-client openssh-server; }
install_tmux() { from_debian tmux; }
install_guest() { .ci/guest-tools "$GUEST_TOOLS"; }

install_engines() {
    from_debian busybox-static catatonit conmon containerd containernetworking-plugins docker.io fuse-overlayfs \
        podman runc uidmap
}

install_python() {
    if ! "$tools/python/bin/pip" --version >/dev/null 2>&1; then
        rm -rf "${tools:?}/python"
        python3 -m venv "$tools/python"
    fi
    "$tools/python/bin/pip" install --quiet --requirement .ci/requirements.txt
}

install_cuda_clients() {
    need compiler
    if ! "$CUDA_CLIENTS_BIN/pip" --version >/dev/null 2>&1; then
        rm -rf "${tools:?}/cuda"
        python3 -m venv "$tools/cuda"
    fi
    "$CUDA_CLIENTS_BIN/pip" install --quiet --requirement .ci/cuda-requirements.txt
    cargo build --quiet --locked --manifest-path suites/cuda_clients/cudarc/Cargo.toml --target-dir "$tools/cudarc"
}

install_experiments() {
    if ! "$EXPERIMENTS_BIN/pip" --version >/dev/null 2>&1; then
        rm -rf "${tools:?}/experiments"
        python3 -m venv "$tools/experiments"
    fi
    "$EXPERIMENTS_BIN/pip" install --quiet --requirement .ci/experiment-requirements.txt
}

install_deny() { [ -x "$tools/deny/bin/cargo-deny" ] || from_conda_forge deny cargo-deny; }

install_apptainer() { "$APPTAINER_BIN/apptainer" --version 2>/dev/null || from_conda_forge apptainer apptainer; }

install_kubernetes() {
    [ -x "$KUBERNETES_BIN/helm" ] || from_conda_forge kubernetes kubernetes-server kubernetes-node kubernetes-helm etcd
}

install_debian_root() {
    from_debian debootstrap
    if [ ! -e "$DEBIAN_ROOT/usr/bin/dbus-daemon" ] || [ -e "$DEBIAN_ROOT/debootstrap" ]; then
        rm -rf --one-file-system "${DEBIAN_ROOT:?}"
        debootstrap --variant=minbase --include=systemd,dbus,libpam-systemd bookworm "$DEBIAN_ROOT" | tail -n 3
    fi
}

install_torch() {
    # `torch.compile` needs a C++ compiler.
    from_debian build-essential
    "$TORCH_BIN/python" -c 'import torch' 2>/dev/null || from_conda_forge torch 'pytorch-cpu>=2.13' numpy pip
    "$TORCH_BIN/python" -m pip install --quiet --root-user-action ignore --requirement .ci/training-requirements.txt
}

install_model() {
    need torch
    "$TORCH_BIN/python" -c 'import sys, huggingface_hub as hub
for name in ("config.json", "model.safetensors"):
    hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name, local_dir=sys.argv[1])' "$SMALL_MODEL"
}

# Apart from the rest, since other libraries behave differently where they find DeepSpeed.
install_launchers() {
    need torch
    [ -x "$LAUNCHERS_BIN/pip" ] || "$TORCH_BIN/python" -m venv --system-site-packages "$tools/launchers"
    "$LAUNCHERS_BIN/pip" install --quiet --requirement .ci/launcher-requirements.txt
}

# PyPI's builds, which are for CUDA. The arguments are a folder's name, Python's version, and the requirements.
other_torch() {
    [ -x "$tools/$1/bin/pip" ] || from_conda_forge "$1" "python=$2" pip
    "$tools/$1/bin/pip" install --quiet --root-user-action ignore "${@:3}"
}

install_oldest_torch() { other_torch oldest-torch 3.9 torch==2.0.0 'numpy<2' jax==0.4.30 cloudpickle; }
install_newest_torch() { other_torch newest-torch 3.14 --upgrade torch numpy torchdata jax cloudpickle; }
