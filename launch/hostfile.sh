# Trains on the nodes of a DeepSpeed hostfile, whose lines read: HOST slots=GPUS.
# Usage: sh launch/hostfile.sh HOSTFILE CONFIG [--set KEY=VALUE]...
#
# The launcher reaches the nodes through pdsh. Where it cannot, run this on every node with
# NODE_RANK set to 0, 1, ... The first host is the master, and MASTER_PORT may name its port.
set -eu
hostfile=$1
shift
master=$(awk '!/^ *(#|$)/ { print $1; exit }' "$hostfile")
exec deepspeed --hostfile "$hostfile" --master_addr "$master" --master_port "${MASTER_PORT:-29500}" \
    ${NODE_RANK:+--no_ssh --node_rank "$NODE_RANK"} --module d3ds.train "$@"
