"""Giving each contestant a process of its own."""

import os
import subprocess
import sys


def run_apart(python, script, arguments, threads):
    """Run a script with its libraries held to `threads`, and give the last line that it printed."""
    variables = ("RECAFFE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    env = {**os.environ, **dict.fromkeys(variables, str(threads))}
    done = subprocess.run([python, script, *map(str, arguments)], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} failed under {python}:\n{done.stderr}")
    return done.stdout.strip().rpartition("\n")[2]
