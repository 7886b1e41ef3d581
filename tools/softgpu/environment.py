"""The environment variables that put a process on the software GPU."""

import os
from pathlib import Path

from tools.softgpu.boards import Board, find_board
from tools.softgpu.build import build


def environment(board: str) -> dict[str, str]:
    """This process's whole environment, with the board added. It builds whatever is missing."""
    facts = _facts(find_board(board))
    built = build()
    variables = dict(os.environ, SOFTGPU=board, SOFTGPU_FACTS=facts)
    variables["LD_LIBRARY_PATH"] = _search_first(built.driver, "LD_LIBRARY_PATH")
    if built.pycuda:
        variables["PYTHONPATH"] = _search_first(built.pycuda, "PYTHONPATH")
    return variables


def _facts(board: Board) -> str:
    """In the order in which driver/settings.h reads them."""
    facts = (
        board.name,
        board.sm,
        board.multiprocessors,
        board.megahertz,
        board.shared_kib,
        board.level2_kib,
        board.driver_version,
        int(board.integrated),
    )
    return " ".join(map(str, facts))


def _search_first(folder: Path, variable: str) -> str:
    present = os.environ.get(variable, "").split(os.pathsep)
    others = [each for each in present if each not in ("", str(folder))]
    return os.pathsep.join([str(folder), *others])
