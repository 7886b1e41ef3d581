"""Accuracy-drop reports: what each precision loses against the most precise one."""

from collections.abc import Sequence
from pathlib import Path

from tokenrt.bundle import PRECISION, Bundle, open_bundle
from tokenrt.errors import TokenrtError, check_max_drop
from tokenrt.report.compare import compare
from tokenrt.report.findings import Report
from tokenrt.report.render import print_summary, write_files
from tokenrt.utils.console import say
from tokenrt.utils.files import check_not_inputs, claiming

MOST_PRECISE_FIRST = ("fp32", "fp16", "int8")


def make_report(
    folders: Sequence[Path],
    data: Path,
    out: Path | None = None,
    backend: str = "auto",
    max_drop: float | None = None,
) -> Report:
    """Writes the report, and then raises unless it shows every drop to be within `max_drop`."""
    check_max_drop(max_drop)
    bundles = [open_bundle(each) for each in dict.fromkeys(Path(x).resolve() for x in folders)]
    bundles.sort(key=lambda each: (MOST_PRECISE_FIRST.index(each.manifest.precision), each.folder))
    _check_comparable(bundles, max_drop)
    first = bundles[0]
    out = out or Path("reports", first.folder.name.removesuffix(f"-{first.manifest.precision}"))
    check_not_inputs([out / "report.html", out / "report.json"], [data])
    if data.is_dir() and out.resolve() == data.resolve():
        raise TokenrtError(f"{out} is DATA, where report.json would be taken for labels.")
    out.mkdir(parents=True, exist_ok=True)  # before the long part, in case it cannot be made
    with claiming(out / "report.json"):
        comparison = compare(bundles, data, backend, max_drop)
        write_files(comparison, bundles, out)
    print_summary(comparison)
    say(f"Wrote {out / 'report.html'} and {out / 'report.json'}.")
    if max_drop is not None and comparison.report.verdict != "pass":
        raise TokenrtError(f"MAX_DROP={max_drop:g} is not met. {comparison.report.summary}")
    return comparison.report


def _check_comparable(bundles: Sequence[Bundle], max_drop: float | None) -> None:
    for bundle in bundles:
        if bundle.has_unbuilt_edit:
            raise TokenrtError(
                f"{bundle.folder / PRECISION} has been edited since its bundle was built, so a "
                "report would not measure it. First run `make engine` again."
            )
    first, reference = bundles[0], bundles[0].manifest
    for other in bundles[1:]:
        both, manifest = f"{first.folder} and {other.folder}", other.manifest
        if (manifest.task, manifest.labels) != (reference.task, reference.labels):
            raise TokenrtError(f"{both} have different classes.")
        if (manifest.mean, manifest.std) != (reference.mean, reference.std):
            raise TokenrtError(f"{both} have different MEAN or STD. Make both with the same.")
    if max_drop is not None and len(bundles) < 2:
        raise TokenrtError("MAX_DROP needs a second bundle, at fp32, to measure the drop from.")
    if max_drop is not None and bundles[1].manifest.precision == reference.precision:
        raise TokenrtError(
            f"MAX_DROP needs one most precise bundle to measure the drop from, and {first.folder} "
            f"and {bundles[1].folder} are both {reference.precision}."
        )
