# Makes .venv in the checkout and installs d3ds there, unless that is done already.
# Usage: sh launch/setup.sh [EXTRA]
set -eu
cd "$(dirname "$0")/.."
extra=${1:-}
stamp=".venv/installed-$extra-$(cat pyproject.toml launch/setup.sh | cksum | cut -d ' ' -f 1)"
[ -f "$stamp" ] && exit 0

if [ ! -x .venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.12 python3.11 python} ""; do
        "$python" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' \
            2>/dev/null && break
    done
    if [ -z "$python" ]; then
        echo "error: d3ds needs Python 3.11 or 3.12; name one in the variable PYTHON" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "installing d3ds into .venv; the first time, this takes a few minutes" >&2
# The tested torch, unless the environment has been given another.
.venv/bin/pip show --quiet torch 2>/dev/null || .venv/bin/pip install --quiet torch==2.13.0
.venv/bin/pip install --quiet --editable ".${extra:+[$extra]}"
touch "$stamp"
