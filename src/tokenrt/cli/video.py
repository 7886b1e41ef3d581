"""The `video` command."""

import os
import re
import signal
from collections.abc import Mapping
from contextlib import ExitStack, closing
from math import inf
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenrt.cli.bundles import resolve_bundles
from tokenrt.cli.options import BackendOption, with_build_options
from tokenrt.errors import TokenrtError
from tokenrt.options import BuildOptions, parse_resolution

SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
BYTES = {
    f"{prefix}{unit}": base**power
    for power, prefix in enumerate("mgt", 2)
    for unit, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
LAST_WORDS_SECONDS = 10
Text = str | None


@with_build_options
def video(
    options: BuildOptions,
    bundle: Annotated[Path | None, Argument(help="A bundle; or else give --model.")] = None,
    source: Annotated[
        list[str] | None,
        Option(help="A file, folder, glob, camera, csi://0, URL or pipeline. It may repeat."),
    ] = None,
    out: Annotated[Text, Option(help="A video, an image, a folder, or rtsp://...")] = None,
    results: Annotated[Path | None, Option(help="JSON Lines; - is standard output.")] = None,
    masks: Annotated[Path | None, Option(help="A folder of PNGs; - or a pipe gets PGMs.")] = None,
    serve: Annotated[Text, Option(help="PORT, or HOST:PORT, for a live page.")] = None,
    window: Annotated[bool, Option("--window", help="Default with no other output.")] = False,
    frames: Annotated[int | None, Option(min=1, help="Stop after this many of each.")] = None,
    resolution: Annotated[Text, Option(help="Scale frames: 1280x720.")] = None,
    min_confidence: Annotated[float, Option(help="Leave less sure pixels unlabelled.")] = 0,
    show: Annotated[str, Option(help="The classes to draw, with commas between them.")] = "",
    opacity: Annotated[float, Option(help="Of the mask, 0 to 1.")] = 0.5,
    colours: Annotated[Path | None, Option(help="Lines of `name R G B`, or a data set.")] = None,
    retry: Annotated[Text, Option(help="For a lost camera: 60s, or `forever`.")] = None,
    segment: Annotated[Text, Option(help="Start new files this often: 10m.")] = None,
    keep: Annotated[Text, Option(help="Delete the oldest segments past this: 20GB.")] = None,
    backend: BackendOption = "auto",
) -> None:
    """Run cameras, streams or files through a model. The default source is the first camera."""
    import tokenrt
    from tokenrt.bundle import open_bundle
    from tokenrt.cli.reloading import Reloader
    from tokenrt.utils.console import say
    from tokenrt.video import LiveModel, Outputs, Style, open_sources, run

    reloader = Reloader()
    cap = _amount(keep, BYTES, "KEEP", "500MB or 20GB")
    outputs = Outputs(
        *(out, results, masks, serve),
        window or not (out or results or masks or serve),
        _amount(segment, SECONDS, "SEGMENT", "30s, 10m or 1h"),
        None if cap is None else int(cap),
        Style(show, opacity, colours),
    )
    patience = inf if retry == "forever" else _amount(retry, SECONDS, "RETRY", "60s or forever")
    scaled = None if resolution is None else parse_resolution(resolution)
    with ExitStack() as stack:
        sources = open_sources(source or [None], scaled, patience)
        for each in sources:
            stack.enter_context(each)
        read = [*options.files, *filter(None, [colours])]
        outputs.check(sources, frames, read)
        (folder,) = resolve_bundles([bundle] if bundle else None, options)
        outputs.check(sources, frames, open_bundle(folder).paths)
        model = tokenrt.load(folder, backend)
        live = stack.enter_context(closing(LiveModel(model)))
        stack.enter_context(reloader.serving(live, folder, backend))
        say(f"Running {model!r}. Its bundle is {model.manifest.id}.")
        if model.manifest.batch < len(sources):
            say(f"A bundle made with BATCH={len(sources)} would take all sources at once.")
        if outputs.uses_standard_output:
            stack.callback(_exit_even_if_unread)
        summaries = run(live, sources, outputs, limit=frames, min_confidence=min_confidence)
    for summary in summaries:
        title = f"{summary.source}: " if len(sources) > 1 else ""
        (say if outputs.uses_standard_output else print)(title + summary.describe())
    if failures := [f"{each.source} failed: {each.failure}" for each in summaries if each.failure]:
        raise TokenrtError("\n".join(failures))


def _exit_even_if_unread() -> None:
    """Set an alarm: if standard error is a stalled pipe, printing the summary would hang."""
    if os.path.sameopenfile(1, 2) and not os.isatty(2):
        signal.alarm(LAST_WORDS_SECONDS)


def _amount(text: Text, units: Mapping[str, int], name: str, examples: str) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        raise TokenrtError(f"{name} is {text!r}; write {examples}.")
    return float(found[1]) * units[found[2]]
