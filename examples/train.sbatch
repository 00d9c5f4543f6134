#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --cpus-per-task=4
#SBATCH --mem=4G
#SBATCH --time=1:00:00

# From this directory: sbatch train.sbatch
# Afterwards, on any node: raykeeper logs slurm:JOBID, and raykeeper why slurm:JOBID
raykeeper run -- python where.py
