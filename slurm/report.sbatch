#!/bin/bash
# The report of a sweep, once its array job has ended. `cfl sweep --submit` submits this as:
#     sbatch --dependency=afterany:ARRAY_JOB report.sbatch SWEEP_DIR
# With afterany, a failed run does not hold back the report on the others.
#SBATCH --job-name=cfl-report
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=8G
#SBATCH --time=00:30:00
#SBATCH --requeue
#SBATCH --open-mode=append

exec "${CFL_PYTHON:-python}" -m cfl.cli report "$1" --out_dir "$1/report" --wandb auto
