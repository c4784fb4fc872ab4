#!/bin/bash
# The step between two batches of a comparison. `cfl compare --submit` submits this as:
#     sbatch --dependency=afterany:ARRAY_JOB compare.sbatch COMPARISON_DIR
# It reads the runs so far, and then submits the next batch and itself again, or else writes the verdict.
#SBATCH --job-name=cfl-compare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --open-mode=append

# The next array would inherit this job's own requests, which srun then takes for its own.
unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPU_BIND
exec "${CFL_PYTHON:-python}" -m cfl.cli compare --out_dir "$1" --submit --after_batch
