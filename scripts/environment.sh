# Sourced by `start` and `test`. `prepare [EXTRAS]` makes .venv and installs this clone in it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DSV41_VENV:-$root/.venv}
python=${PYTHON:-python3}

ROCM_INDEX=${DSV41_ROCM_INDEX:-https://stable.repo.amd.com/rocm/whl-next/}
ROCM_TORCH=2.13.0+rocm10.0.0
CUDA_TORCH='2.14.*'  # 2.13 brings Triton 3.7, which miscompiles some loops
KFD_NODES=${DSV41_KFD_NODES:-/sys/class/kfd/kfd/topology/nodes}

say() { echo "$*" >&2; }
has() { "$venv/bin/python" -c "import importlib.util as u; exit(not u.find_spec('$1'))"; }
pip_install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@" >&2; }
add() { pip_install --quiet "$@"; }

create() {
    "$python" -c 'import sys; exit(sys.version_info < (3, 11))' ||
        { say "Python 3.11 or later is needed. Name it: PYTHON=python3.12 $0"; exit 2; }
    "$python" -m venv "$venv"
}

# A torch that the user has installed, perhaps built for this GPU, is used where it lies.
link_users_torch() {
    local abi='import sys; print(sys.version_info[:2])' origin
    origin=$("$python" -c "import importlib.util as u; print(u.find_spec('torch').origin or '')" 2> /dev/null) || true
    [ -n "$origin" ] || return 1
    if [ "$("$python" -c "$abi")" != "$("$venv/bin/python" -c "$abi")" ]; then
        say "The torch of $python is for another Python. To use it, delete $venv."
        return 1
    fi
    dirname "$(dirname "$origin")" > "$(echo "$venv"/lib/python*/site-packages)/own-torch.pth"
    say "Using the torch in $(dirname "$origin")"
}

# One name for each AMD GPU. The driver writes gfx1151 as 110501, and a processor as 0.
amd_gpus() {
    cat "$KFD_NODES"/*/properties 2> /dev/null |
        awk '$1 == "gfx_target_version" && $2 { printf "gfx%d%x%x\n", $2 / 10000, $2 / 100 % 100, $2 % 100 }'
}

install_rocm_torch() {
    say "Found an AMD $1. Installing torch $ROCM_TORCH from $ROCM_INDEX (several GB, once)."
    pip_install --index-url "$ROCM_INDEX" "torch[device-$1]==$ROCM_TORCH"
}

install_gpu_torch() {
    local amd nvidia capability driver supported
    amd=$(amd_gpus) || true
    nvidia=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2> /dev/null) || nvidia=
    read -r capability driver <<< "$nvidia"
    supported=$(grep -m 1 -xE 'gfx(110[0-2]|1150|120[01])' <<< "$amd") || true
    if grep -qx gfx1151 <<< "$amd"; then
        install_rocm_torch gfx1151
    elif [ "${capability%%.*}" -ge 8 ] 2> /dev/null && [ "${driver%%.*}" -ge 580 ]; then
        say "Found an NVIDIA GPU. Installing torch $CUDA_TORCH for CUDA (several GB, once)."
        pip_install "torch==$CUDA_TORCH"
    elif [ -n "$supported" ]; then
        install_rocm_torch "$supported"
    elif [ -n "$nvidia" ]; then
        say "No torch is installed for this NVIDIA GPU: that takes compute capability 8.0 and driver 580. See docs/gpu.md."
    elif [ -n "$amd" ]; then
        say "No torch is installed for this AMD GPU (${amd//$'\n'/, }), which is not supported. See docs/gpu.md."
    fi
}

# At every start, since a torch or a GPU's driver may have come since the last one.
find_torch() {
    has torch || link_users_torch || [ "${DSV41_BACKEND:-}" = cpu ] || install_gpu_torch ||
        say "torch could not be installed, so the GPU stays unused. DSV41_BACKEND=cpu skips this step."
}

prepare() {
    local extras=${1:-} stamp
    stamp=$venv/installed$extras-$(cat "$root"/{pyproject.toml,setup.py,runtime/backends/csrc/*,expert_store/csrc/*} | cksum | tr -d ' ')
    [ -x "$venv/bin/pip" ] || create
    find_torch
    [ ! -e "$stamp" ] || return 0
    say "Installing into $venv"
    if [ -n "$extras" ]; then
        has torch || add torch==2.13.0
        has triton || add 'triton==3.8.*'
    fi
    add --editable "$root${extras:+[$extras]}"
    has dsv41_stream.runtime.backends._kernels || has torch || add torch==2.13.0
    touch "$stamp"
}
