"""Where a bundle's calibration comes from: the last build, a file, the weights, or images."""

from dataclasses import replace
from pathlib import Path

from tokenrt.bundle import PRECISION, Bundle, open_bundle
from tokenrt.calib.images import sample_images
from tokenrt.calib.record import Calibration, read_calibration
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.stages.runner import Stage

EDITED = "The choices were edited; `make report` measures them."


def previous_calibration(folder: Path) -> Calibration | None:
    """That of the bundle about to be replaced, marked as custom if the user has edited it."""
    if not (folder / PRECISION).is_file():
        return None
    previous = read_calibration(folder / PRECISION)
    try:
        is_edited = open_bundle(folder).has_unbuilt_edit
    except TokenrtError:
        return replace(previous, custom=True)
    return replace(previous, custom=True, verdict=EDITED) if is_edited else previous


def ready_calibration(
    request: Request, measuring: Stage[Calibration], previous: Calibration | None
) -> Calibration | None:
    """The calibration to use, if it takes no measuring."""
    source, options = request.source, request.options
    if request.precision == "fp32":
        return Calibration()
    if options.calib or request.data or (source.weights.origin == "random" and not options.policy):
        return previous if previous and previous.inputs == measuring.key else None
    if options.policy and request.precision == "int8":
        policy = read_calibration(options.policy)
        if policy.weights != source.weights.digest:
            raise TokenrtError(
                f"The ranges in {options.policy} are of other weights. Add CALIB to measure new "
                "ones and keep its choices."
            )
        return replace(policy, custom=True)
    if previous and previous.custom and previous.weights == source.weights.digest:
        return previous
    if stored := source.stored_ranges():
        stored = replace(stored, weights=source.weights.digest)
        return stored if request.precision == "int8" else Calibration(keep_fp32=stored.keep_fp32)
    if request.precision == "int8":
        raise TokenrtError(
            f"{source.weights.name} carries no activation ranges, and INT8 needs them. "
            "Add CALIB=<a folder of images, or a video>, or use PRECISION=fp16."
        )
    return Calibration()


def new_calibration(
    request: Request, measuring: Stage[Calibration], previous: Calibration | None
) -> Calibration:
    """Edited choices are kept if only tokenrt has changed, as in an upgrade."""
    new = replace(measuring.result, weights=request.source.weights.digest, inputs=measuring.key)
    if previous and previous.verdict == EDITED and previous.inputs.startswith(measuring.inputs_key):
        choices, keep_fp32 = new.choices | previous.choices, {*new.keep_fp32, *previous.keep_fp32}
        return replace(
            new, choices=choices, keep_fp32=sorted(keep_fp32), custom=True, verdict=EDITED
        )
    return new


def has_other_calibration(bundle: Bundle, calib: Path | None, policy: Path | None) -> bool:
    """Whether the bundle was made from other images or choices than these."""
    manifest = bundle.manifest
    if calib:
        sample = sample_images(calib, manifest.fit, manifest.size)
        if sample.fingerprints != manifest.calibration_images:
            return True
    if not policy:
        return False
    asked, built = read_calibration(policy), read_calibration(bundle.folder / PRECISION)
    if calib:  # then a build keeps edits that were made on top of the policy
        return asked.choices != built.choices and built.verdict != EDITED
    return (asked.choices, asked.ranges) != (built.choices, built.ranges)
