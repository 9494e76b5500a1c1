# Installs d3ds into .venv and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
sh launch/setup.sh test
exec .venv/bin/python -m pytest -n 2 --dist loadgroup "$@"
