"""What `make engine` says at the end."""

import os
import shlex

from tokenrt.bundle import Bundle
from tokenrt.bundle.kernels import whole_plan_obstacle
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.utils.console import counted

MOST_NOTES = 8


def summarise(bundle: Bundle, engine: str) -> str:
    manifest = bundle.manifest
    folder = shlex.quote(min(os.path.relpath(bundle.folder), str(bundle.folder), key=len))
    sms = sorted({cubin.sm for cubin in bundle.compiled.cubins})
    shape = f"{manifest.size[0]}x{manifest.size[1]}, batch up to {manifest.batch}"
    if manifest.precision == "int8":
        shape += f", {manifest.int8_share:.0%} of multiply-adds in INT8"
    rows = [
        ("Built", f"{manifest.describe()}; {shape}"),
        ("Frames", f"RESIZE={manifest.fit.resize}: {manifest.fit.describe()}"),
        ("Bundle", folder),
        ("Launches", _launches(bundle)),
        ("Kernels", ", ".join(f"SM {sm} ({ARCHITECTURES[sm].gpus[0]})" for sm in sms) or "none"),
        ("Checked", "on the CPU: the export against its source, the rewrite against the export"),
        ("Engine", engine),
        *(("Note", note) for note in manifest.notes[:MOST_NOTES]),
    ]
    if len(manifest.notes) > MOST_NOTES:
        rows.append(("Note", f"{len(manifest.notes) - MOST_NOTES} more are in manifest.json."))
    if manifest.weights.notice:
        rows.append(("Notice", manifest.weights.notice))
    if manifest.weights.origin == "demo":
        own = f"make train MODEL={manifest.model} DATA=dir OUT=weights.safetensors"
        if manifest.model.startswith("ceit"):
            own = "download from github.com/coeusguo/ceit, and add WEIGHTS=file CALIB=images"
        rows.append(("Weights", f"These are for trying tokenrt. For real ones: {own}"))
    rows.append(("Next", f"make video BUNDLE={folder} SOURCE=<a video, or 0 for a camera>"))
    return "\n".join(f"{title:<8} {text}" for title, text in rows)


def _launches(bundle: Bundle) -> str:
    compiled = bundle.compiled
    joins = [compiled.whole] if compiled.whole else compiled.plugins
    counts = [compiled.plan(join).launch_counts for join in joins]
    fewest, most = (sum(each[at] for each in counts) for at in (0, 1))
    launches = f"{fewest}" if fewest == most else f"{fewest} to {most}, as the GPU chooses,"
    if compiled.whole:
        return f"{launches} from pixels to logits, in one launch plan: every layer has a kernel"
    ours = f"{launches} in {counted(len(joins), 'plugin node')}" if joins else "none"
    return f"{ours} of ours, and the rest TensorRT's: {whole_plan_obstacle(bundle)}"
