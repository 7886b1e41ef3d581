"""`python -m tools.gpu_tests [PYTEST'S ARGUMENTS]`: tests/gpu, on this GPU or on software ones."""

import os
import subprocess
import sys

from tokenrt.cuda.gpu import gpu_present
from tokenrt.errors import TokenrtError
from tools.softgpu.environment import environment

BOARDS = ("orin-nano", "h100", "thor")


def main() -> None:
    command = [sys.executable, "-m", "pytest", "tests/gpu", *sys.argv[1:]]
    try:
        gpus = {"this machine's GPU": dict(os.environ)} if gpu_present() else _software_gpus()
    except TokenrtError as error:
        sys.exit(f"error: {error}")
    failed = []
    for name, variables in gpus.items():
        print(f"The GPU tests, on {name}:", flush=True)
        if subprocess.run(command, env=variables).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"The GPU tests failed on {' and '.join(failed)}.")


def _software_gpus() -> dict[str, dict[str, str]]:
    return {f"the software {board}": environment(board) for board in BOARDS}


if __name__ == "__main__":
    main()
