"""Checks that TensorRT's parser accepts the graph, which is all that can be done with no GPU."""

import os
from functools import partial

from tokenrt.backends.tensorrt.library import open_library, rtx_name
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.engine.records import cache_folder
from tokenrt.errors import VERBOSE
from tokenrt.utils.files import digest, write_whole
from tokenrt.utils.subprocesses import in_child


def check_parses(bundle: Bundle) -> str:
    """Parse with TensorRT-RTX, the only TensorRT that starts without a GPU. Returns its name."""
    name, manifest = rtx_name(), bundle.manifest
    receipt = cache_folder() / "parsed" / digest(name, manifest.files[GRAPH], manifest.batch)
    if not receipt.exists() or os.environ.get(VERBOSE):
        in_child(partial(_parse, bundle))
        write_whole(receipt, "")
    return name


def _parse(bundle: Bundle) -> None:
    from tokenrt.backends.tensorrt.builder import graph_for_parser, parse

    library = open_library("rtx")
    parse(library, library.builder(), graph_for_parser(bundle), bundle.manifest.batch)
