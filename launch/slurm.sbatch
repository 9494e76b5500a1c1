#!/bin/bash
# Trains under Slurm, and queues itself again until the run is finished.
# Usage, with the environment active: sbatch --nodes N launch/slurm.sbatch CONFIG [--set KEY=VALUE]...
#SBATCH --job-name=d3ds
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Each task is one rank, so Slurm's signal reaches it directly: 300 s before the time limit, or on
# pre-emption. The ranks then save, and exit with 75.
srun --kill-on-bad-exit=1 bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    export LOCAL_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    exec python -m d3ds.train "$@"' d3ds "$@"
status=$?

if [ $status -eq 75 ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
