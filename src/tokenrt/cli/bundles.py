"""The bundles that a command was given: by their paths, or by their options."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenrt.errors import TokenrtError
from tokenrt.options import BuildOptions
from tokenrt.types import Precision
from tokenrt.utils.extras import require_host


def resolve_bundles(paths: Sequence[Path] | None, options: BuildOptions) -> list[Path]:
    """The given bundles; or else the one that the options describe, built if it is missing."""
    if paths and options.given:
        raise TokenrtError(f"Give a bundle or {options.given[0].upper()}, not both.")
    if paths:
        return list(paths)
    if not options.given:
        raise TokenrtError("Give a bundle's path, or MODEL.")
    require_host(options.given[0].upper())
    from tokenrt.pipeline.build import existing_or_new
    from tokenrt.pipeline.request import resolve

    return [existing_or_new(resolve(options)).folder]


def bundles_to_report(options: BuildOptions, backend: str) -> list[Path]:
    """The FP32 bundle, and either the precision asked for or all that the weights allow."""
    require_host(options.given[0].upper())
    from tokenrt.engine.opening import uses_cpu
    from tokenrt.pipeline.build import cpu_only_bundle, existing_or_new
    from tokenrt.pipeline.request import Request, resolve
    from tokenrt.utils.console import say

    def at(precision: Precision) -> Request:
        plugins = None if precision == "fp32" else options.plugins  # FP32 has none
        return resolve(replace(options, precision=precision, plugins=plugins))

    def folders(*precisions: Precision) -> list[Path]:
        return [existing_or_new(at(each)).folder for each in precisions]

    if options.precision:
        return folders("fp32", options.precision)
    if resolve(options).precision != "int8" and not at("int8").folder.exists():
        say("INT8 is left out: these weights carry no ranges. Add CALIB to include it.")
        return folders("fp32", "fp16")
    if uses_cpu(backend) and not at("fp16").folder.exists():
        # FP16 is then only for comparison, and the CPU would not run its kernels.
        return [*folders("fp32"), cpu_only_bundle(at("fp16")).folder, *folders("int8")]
    return folders("fp32", "fp16", "int8")
