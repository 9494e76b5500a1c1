# Installs d3ds into .venv and runs all the tests. Other arguments go to pytest.
# Usage: sh launch/test.sh [fast] [ARGUMENT]...
# `fast` leaves out the tests that start ranks, a browser or another Python, or need the model hub.
set -eu
cd "$(dirname "$0")/.."
sh launch/setup.sh test
if [ "${1:-}" = fast ]; then
    shift
    set -- --fast -rfE "$@"
fi
export OMP_NUM_THREADS=1  # or the two workers' threads wait for each other
exec .venv/bin/python -m pytest -n 2 --dist loadgroup --no-loadscope-reorder "$@"
