"""The entry point of ranks 1 and above. Its argument is the job file that `launch_ddp_workers` wrote."""

import pickle
import sys
from pathlib import Path

from oodlab.cli.error_handling import exit_on_user_error
from oodlab.cli.job_runner import run_job
from oodlab.cli.process_settings import flush_denormals, keep_freed_memory

if __name__ == "__main__":
    with (job_path := Path(sys.argv[1])).open("rb") as file:
        sys.path[:] = pickle.load(file)
        job = pickle.load(file)
    job_path.unlink()
    keep_freed_memory()
    with exit_on_user_error(), flush_denormals():
        run_job(job)
