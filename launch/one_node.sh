# Trains on every GPU of this machine. Run it again to resume.
# Usage: sh launch/one_node.sh CONFIG [--ranks N] [--set KEY=VALUE]...
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
sh "$checkout/launch/setup.sh"
exec "$checkout/.venv/bin/d3ds" train "$@"
