# Sourced by `start` and `test`. `prepare [EXTRAS]` makes .venv and installs this clone in it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DSV41_VENV:-$root/.venv}
python=${PYTHON:-python3}

ROCM_INDEX=${DSV41_ROCM_INDEX:-https://stable.repo.amd.com/rocm/whl-next/}
ROCM_TORCH=2.13.0+rocm10.0.0
ROCM_NEWEST_PYTHON=14  # AMD builds that torch for Python 3.14 and earlier
ROCM_GPUS='gfx(110[0-2]|115[01]|120[01])'
CUDA_TORCH='2.14.*'  # 2.13 brings Triton 3.7, which miscompiles some loops
KFD_NODES=${DSV41_KFD_NODES:-/sys/class/kfd/kfd/topology/nodes}

say() { echo "$*" >&2; }
stop() { say "$@"; exit 2; }
has() { "$venv/bin/python" -c "import importlib.util as u; exit(not u.find_spec('$1'))"; }
pip_install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@" >&2; }
add() { pip_install --quiet "$@"; }

python_minor() { "$1" -c 'import sys; print(sys.version_info[1])' 2> /dev/null; }
suits_rocm() { [ "$(python_minor "$1")" -le $ROCM_NEWEST_PYTHON ] 2> /dev/null; }

# Where the system's Python is too new for AMD's torch, an older one beside it is used.
choose_python() {
    local minor
    if [ -n "${PYTHON:-}" ] || ! wants_rocm || suits_rocm "$python" || users_torch > /dev/null; then
        return
    fi
    for minor in $(seq $ROCM_NEWEST_PYTHON -1 11); do
        if suits_rocm "python3.$minor"; then
            python=python3.$minor
            say "Using $python, since AMD's torch needs Python 3.$ROCM_NEWEST_PYTHON or earlier."
            return
        fi
    done
}

create() {
    choose_python
    "$python" -c 'import sys; exit(sys.version_info < (3, 11))' ||
        stop "Python 3.11 or later is needed. Name it: PYTHON=python3.12 $0"
    "$python" -m venv "$venv"
}

users_torch() { "$python" -c "import importlib.util as u; print(u.find_spec('torch').origin or '')" 2> /dev/null; }

# A torch that the user has installed, perhaps built for this GPU, is used in place.
link_users_torch() {
    local abi='import sys; print(sys.version_info[:2])' origin
    origin=$(users_torch) || true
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

wants_rocm() { [ "${DSV41_BACKEND:-}" != cpu ] && grep -qxE "$ROCM_GPUS" <<< "$(amd_gpus)"; }

install_rocm_torch() {
    suits_rocm "$venv/bin/python" || stop "Found an AMD $1, but AMD's torch has no wheel for" \
        "Python 3.$(python_minor "$venv/bin/python"). Install python3.$ROCM_NEWEST_PYTHON, delete $venv and start" \
        "again with PYTHON=python3.$ROCM_NEWEST_PYTHON. To go without the GPU, set DSV41_BACKEND=cpu."
    say "Found an AMD $1. Installing torch $ROCM_TORCH from $ROCM_INDEX (several GB, once)."
    pip_install --index-url "$ROCM_INDEX" "torch[device-$1]==$ROCM_TORCH"
}

install_gpu_torch() {
    local amd nvidia capability driver supported
    amd=$(amd_gpus) || true
    nvidia=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2> /dev/null) || nvidia=
    read -r capability driver <<< "$nvidia"
    supported=$(grep -m 1 -xE "$ROCM_GPUS" <<< "$amd") || true
    if grep -qx gfx1151 <<< "$amd"; then
        install_rocm_torch gfx1151
    elif [ "${capability%%.*}" -ge 8 ] 2> /dev/null && [ "${driver%%.*}" -ge 580 ]; then
        say "Found an NVIDIA GPU. Installing torch $CUDA_TORCH for CUDA (several GB, once)."
        pip_install "torch==$CUDA_TORCH"
    elif [ -n "$supported" ]; then
        install_rocm_torch "$supported"
    elif [ -n "$nvidia" ]; then
        say "No torch is installed for this NVIDIA GPU: that takes compute capability 8.0 and driver 580. See docs/start.md."
    elif [ -n "$amd" ]; then
        say "No torch is installed for this AMD GPU (${amd//$'\n'/, }), which is not supported. See docs/start.md."
    fi
}

# At every start, since a torch or a GPU's driver may have come since the last one.
find_torch() {
    has torch || link_users_torch || [ "${DSV41_BACKEND:-}" = cpu ] || install_gpu_torch ||
        say "torch could not be installed, so the GPU stays unused. DSV41_BACKEND=cpu skips this step."
}

# ROCm's wheels need libraries that they do not bring, and that a minimal system lacks.
check_torch_loads() {
    local said remedy=
    if [ -e "$venv/torch-loads" ] || ! wants_rocm || ! has torch; then
        return
    fi
    if ! said=$("$venv/bin/python" -c 'import torch' 2>&1); then
        case $said in *libatomic* | *libquadmath*)
            remedy="Install libatomic1 and libquadmath0 (Debian, Ubuntu) or libatomic and libquadmath (Fedora). "
        esac
        stop "torch does not load: ${said##*$'\n'}. ${remedy}To go without the GPU, set DSV41_BACKEND=cpu."
    fi
    touch "$venv/torch-loads"
}

# What an install depends on: the version and dependencies, the build, and every C source.
install_inputs() (
    cd "$root"
    cat pyproject.toml setup.py
    find . -name '.?*' -prune -o -path '*/csrc/*' -type f -print0 | LC_ALL=C sort -z | xargs -0 -r cksum
)

prepare() {
    local extras=${1:-} stamp
    stamp=$venv/installed$extras-$(install_inputs | cksum | tr -d ' ')
    [ -x "$venv/bin/pip" ] || create
    find_torch
    check_torch_loads
    [ ! -e "$stamp" ] || return 0
    say "Installing into $venv"
    rm -f "$venv"/installed*  # or going back to an earlier commit would keep this build
    if [ -n "$extras" ]; then
        has torch || add torch==2.13.0
        has triton || add 'triton==3.8.*'
    fi
    if ! add --editable "$root${extras:+[$extras]}" || ! has dsv41_stream.runtime.backends._kernels; then
        stop "The install did not finish. It needs a C compiler and Python's headers: gcc, with" \
            "python3-dev (Debian, Ubuntu) or python3-devel (Fedora). The next start tries again."
    fi
    touch "$stamp"
}
