"""Gives a bundle kernels that are wrong, fault or hang. They are real cubins."""

import json
from pathlib import Path

from triton import knobs

from tokenrt.bundle import MANIFEST, open_bundle
from tokenrt.plugins.planner.compiler import assemble
from tokenrt.utils.files import digest

WAIT = "griddepcontrol.wait ;"


def idle(ptx):
    """It writes nothing."""
    return _starting_with(ptx, "ret;")


def faulting(ptx):
    return _starting_with(ptx, "mov.b64 %rd1, 8; st.global.b64 [%rd1], %rd1;")


def hanging(ptx):
    return _starting_with(ptx, "$L__forever: bra.uni $L__forever;")


def never_waiting(ptx):
    assert WAIT in ptx
    return ptx.replace(WAIT, "")


def _starting_with(ptx, instructions):
    first = ptx.index("\tld.param")
    wait = WAIT if WAIT in ptx else ""
    return f"{ptx[:first]}{wait} {instructions}\n{ptx[first:]}"


def tamper(bundle, kernels, change):
    """The bundle, opened again, with these kernels' PTX changed."""
    manifest = json.loads((bundle.folder / MANIFEST).read_text())
    cubins = [each for each in bundle.compiled.cubins if each.kernel in kernels]
    assert cubins
    for cubin in cubins:
        image = assemble(change(_ptx_of(bundle.read(cubin.file))), cubin.sm)
        (bundle.folder / cubin.file).write_bytes(image)
        manifest["files"][cubin.file] = digest(image)
    (bundle.folder / MANIFEST).write_text(json.dumps(manifest))
    return open_bundle(bundle.folder)


def _ptx_of(image):
    cached = Path(knobs.cache.dir).glob("*/*.cubin")
    same = (each for each in cached if each.stat().st_size == len(image))
    return next(each for each in same if each.read_bytes() == image).with_suffix(".ptx").read_text()
