"""`python -m tools.softgpu BOARD PROGRAM [ARGUMENTS]` runs a program on the software GPU."""

import os
import sys

from tokenrt.errors import TokenrtError
from tools.softgpu.boards import BOARDS
from tools.softgpu.environment import environment

USAGE = f"""usage: python -m tools.softgpu BOARD PROGRAM [ARGUMENTS]
The boards are {", ".join(BOARDS)}."""


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(USAGE)
    board, program, *arguments = sys.argv[1:]
    try:
        variables = environment(board)
    except TokenrtError as error:
        sys.exit(f"error: {error}")
    try:
        os.execvpe(program, [program, *arguments], variables)
    except OSError as error:
        sys.exit(f"error: Cannot run {program}: {error.strerror}.")


if __name__ == "__main__":
    main()
