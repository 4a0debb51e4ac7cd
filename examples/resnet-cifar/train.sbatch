#!/bin/bash
# Runs one rank for each task, and goes on from its checkpoint when Slurm requeues it:
#     sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 train.sbatch ./resnet-cifar --device cuda --out run
# A rank on a GPU needs three cores. Some versions of srun do not take that number over from sbatch.
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task "$SLURM_CPUS_PER_TASK" --kill-on-bad-exit "$@" --resume --checkpoint-every 500
