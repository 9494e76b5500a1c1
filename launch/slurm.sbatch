#!/bin/bash
# Trains under Slurm, and queues itself again until the run is finished.
# Usage, with the environment active: sbatch --nodes N launch/slurm.sbatch CONFIG [--set KEY=VALUE]...
# Options before the script's name override those below. --mem=0 is all of a node's memory.
#SBATCH --job-name=d3ds
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1} # some versions of srun do not inherit it
step_before=$(python -m d3ds.train --print-saved-step "$@") || exit

# Each task is one rank, so Slurm's signal reaches it directly: 300 s before the time limit, or on
# pre-emption. The ranks then save, and exit with 75.
srun --kill-on-bad-exit=1 bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    export LOCAL_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
    exec python -m d3ds.train "$@"' d3ds "$@"
status=$?
[ $status -eq 75 ] || exit $status

# Ranks also exit with 75 when srun ends them because another has failed. So only a job that has
# made progress is queued again.
step_after=$(python -m d3ds.train --print-saved-step "$@") || exit
if [ "$step_after" -le "$step_before" ]; then
    echo "error: the job stopped with no checkpoint after step $step_before, so it is not" \
        "queued again. Mend any error above, or raise --time, and submit it again." >&2
    exit 1
fi
exec scontrol requeue "$SLURM_JOB_ID"
