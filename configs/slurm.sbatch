#!/bin/bash
# Trains for as many allocations as it takes:   sbatch configs/slurm.sbatch configs/qwen25_14b_two_nodes.yaml
# The config must not set overwrite_output_dir, or each allocation would start again.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The ranks get SIGTERM 20 minutes before the limit. That must cover one step and one save.
#SBATCH --signal=TERM@1200

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# Ranks that have saved exit with 143. --wait ends those that are left five minutes after the first exit.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=300 llamafactory-sp train "$@"
status=$?

# scancel and preemption send this script SIGTERM as well, so it does not get here.
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
