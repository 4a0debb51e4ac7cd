#!/bin/bash
# Runs one rank for each task, and goes on from its checkpoint when Slurm requeues it:
#     sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 train.sbatch ./resnet-cifar --device cuda --out run
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit "$@" --resume --checkpoint-every 500
