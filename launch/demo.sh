# Installs d3ds into .venv and runs `d3ds demo`. Arguments go to the demo.
set -eu
checkout=$(dirname "$0")/..
sh "$checkout/launch/setup.sh"
exec "$(cd "$checkout" && pwd)/.venv/bin/d3ds" demo "$@"
