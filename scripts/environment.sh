# Sourced by `start` and `test`. `prepare [EXTRAS]` makes .venv and installs this clone in it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${DSV41_VENV:-$root/.venv}

has() { "$venv/bin/python" -c "import importlib.util as u; exit(not u.find_spec('$1'))"; }
add() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2; }

create() {
    local python=${PYTHON:-python3} own
    "$python" -c 'import sys; exit(sys.version_info < (3, 11))' ||
        { echo "Python 3.11 or later is needed. Name it: PYTHON=python3.12 $0" >&2; exit 2; }
    "$python" -m venv "$venv"
    # A torch that is already installed, perhaps built for this GPU, is used where it lies.
    own=$("$python" -c "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')")
    if [ -n "$own" ]; then
        dirname "$(dirname "$own")" > "$(echo "$venv"/lib/python*/site-packages)/own-torch.pth"
    fi
}

prepare() {
    local extras=${1:-} stamp
    stamp=$venv/installed$extras-$(cat "$root"/{pyproject.toml,setup.py,runtime/backends/csrc/*} | cksum | tr -d ' ')
    [ ! -e "$stamp" ] || return 0
    echo "Installing into $venv" >&2
    [ -x "$venv/bin/pip" ] || create
    if [ -n "$extras" ]; then
        has torch || add torch==2.13.0
        has triton || add 'triton==3.8.*'
    fi
    add --editable "$root${extras:+[$extras]}"
    has dsv41_stream.runtime.backends._kernels || has torch || add torch==2.13.0
    touch "$stamp"
}
