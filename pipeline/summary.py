"""What `make engine` says at the end."""

import os
import shlex
from collections import Counter

from tokenrt.bundle import Bundle
from tokenrt.kernels.targets import ARCHITECTURES

MOST_NOTES = 8


def summarise(bundle: Bundle, plan: str) -> str:
    manifest = bundle.manifest
    folder = shlex.quote(min(os.path.relpath(bundle.folder), str(bundle.folder), key=len))
    kinds = {each.key: each.kind for each in manifest.plans}
    counts = Counter(kinds[key] for key in manifest.fused.values())
    sms = sorted({cubin.sm for cubin in manifest.cubins})
    shape = f"{manifest.size[0]}x{manifest.size[1]}, batch up to {manifest.batch}"
    share = f", {manifest.int8_share:.0%} of multiply-adds in INT8" * (manifest.precision == "int8")
    rows = [
        ("Built", f"{manifest.describe()}; {shape}{share}"),
        ("Bundle", folder),
        ("Plugins", ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"),
        ("Kernels", ", ".join(f"SM {sm} ({ARCHITECTURES[sm].gpus[0]})" for sm in sms) or "none"),
        ("Checked", "on the CPU: the export against its source, the rewrite against the export"),
        ("Plan", plan),
        *(("Note", note) for note in manifest.notes[:MOST_NOTES]),
    ]
    if len(manifest.notes) > MOST_NOTES:
        rows.append(("Note", f"{len(manifest.notes) - MOST_NOTES} more are in manifest.json."))
    if manifest.weights.origin == "demo":
        own = f"make train MODEL={manifest.model} DATA=dir OUT=weights.safetensors"
        if manifest.model.startswith("ceit"):
            own = "download from github.com/coeusguo/ceit, and add WEIGHTS=file CALIB=images"
        rows.append(("Weights", f"These are for trying tokenrt. For real ones: {own}"))
    rows.append(("Next", f"make video BUNDLE={folder} SOURCE=<a video, or 0 for a camera>"))
    return "\n".join(f"{title:<8} {text}" for title, text in rows)
