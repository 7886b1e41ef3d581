"""Where a bundle's calibration comes from: the last build, a file, the weights, or images."""

from pathlib import Path

from msgspec.structs import replace

from tokenrt.bundle import PRECISION, Bundle, open_bundle
from tokenrt.calib.images import sample_images
from tokenrt.calib.record import Calibration, read_calibration
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.runner import Stage
from tokenrt.pipeline.stages import flow
from tokenrt.pipeline.stages.graphs import ModelGraph

EDITED = "The choices were edited by hand. A report measures them."


def previous_calibration(folder: Path) -> Calibration | None:
    """The calibration of the bundle in `folder`, marked as custom if the user has edited it."""
    if not (folder / PRECISION).is_file():
        return None
    previous = read_calibration(folder / PRECISION)
    try:
        is_edited = open_bundle(folder).has_unbuilt_edit
    except TokenrtError:
        return replace(previous, custom=True)
    return _as_edited(previous) if is_edited else previous


def _as_edited(calibration: Calibration) -> Calibration:
    return replace(calibration, custom=True, edited=True, verdict=EDITED)


def ready_calibration(
    request: Request, measuring: Stage[Calibration], previous: Calibration | None
) -> Calibration | None:
    """The calibration to use, if it takes no measuring."""
    source, options = request.source, request.options
    if request.precision == "fp32":
        return Calibration()
    is_searched = request.data and not options.policy
    if options.calib or is_searched or (source.weights.origin == "random" and not options.policy):
        return previous if previous and previous.inputs == measuring.key else None
    if options.policy and request.precision == "int8":
        policy = read_calibration(options.policy)
        if policy.weights != source.weights.digest:
            raise TokenrtError(
                f"The ranges in {options.policy} are of other weights. Add CALIB to measure new "
                "ones and keep its choices."
            )
        # Its verdict is dropped, since the file may have been edited after it was measured.
        return replace(policy, custom=True, verdict="", policy=policy.choices_digest)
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
    """Measure again, as after an upgrade. The user's edits stay if the inputs are the same."""
    new = replace(measuring.result, weights=request.source.weights.digest, inputs=measuring.key)
    if not (previous and previous.edited):
        return new
    same_inputs = previous.weights == new.weights and previous.images == new.images
    if not (same_inputs and previous.policy == new.policy):
        return new
    return replace(
        _as_edited(new),
        choices=new.choices | previous.choices,
        keep_fp32=sorted({*new.keep_fp32, *previous.keep_fp32}),
        searched=list(dict.fromkeys([*previous.searched, *new.searched])),
    )


def within_budget(
    request: Request, graph: Stage[ModelGraph], calibration: Calibration
) -> Calibration:
    """Check the user's own choices against MAX_DROP. A search checks its choices itself."""
    if not (request.data and (calibration.edited or request.options.policy)):
        return calibration
    verdict = flow.confirmed(request, graph, replace(calibration, verdict="")).result.verdict
    return replace(calibration, verdict=verdict)


def has_other_calibration(bundle: Bundle, calib: Path | None, policy: Path | None) -> bool:
    """Whether the bundle was made from other images or choices than these."""
    if not (calib or policy):
        return False
    manifest, built = bundle.manifest, read_calibration(bundle.folder / PRECISION)
    if calib and sample_images(calib, manifest.fit, manifest.size).fingerprints != built.images:
        return True
    if not policy:
        return False
    asked = read_calibration(policy)
    if calib:  # then a build keeps edits that were made on top of the policy
        return asked.choices != built.choices and asked.choices_digest != built.policy
    return (asked.choices, asked.ranges) != (built.choices, built.ranges)
