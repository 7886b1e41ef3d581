"""Our INT8 beside stock ModelOpt and ONNX Runtime, on the same weights and images.

python -m tokenrt.benchmarks.quantisers MODEL CALIB DATA [IMAGES]
"""

import sys
from pathlib import Path

import numpy as np

from tokenrt.benchmarks.peers import (
    WORK,
    default_network,
    normalised,
    plain_session,
    stock_int8,
    usual_mask,
)
from tokenrt.calib.images import sample_images
from tokenrt.data import metrics
from tokenrt.engine.opening import open_backend
from tokenrt.errors import TokenrtError
from tokenrt.model import Model
from tokenrt.options import BuildOptions
from tokenrt.pipeline.build import make_bundle
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages.export import plain_export
from tokenrt.report.examples import open_examples
from tokenrt.utils.console import progress, say
from tokenrt.utils.files import write_whole
from tokenrt.utils.tables import Table


def compare(name: str, calib: Path, data: Path, most: int | None = None) -> Table:
    network, plain = default_network(name), WORK / f"{name}.onnx"
    task, size = network.spec.task, network.size
    write_whole(plain, plain_export(network).SerializeToString())
    sample = sample_images(calib, network.spec.fit, size)
    request = resolve(BuildOptions(name, "int8", plugins="off"), WORK / f"{name}-compared")
    stored = request.source.stored_ranges()
    if not stored or stored.images != sample.fingerprints:
        request = resolve(BuildOptions(name, "int8", plugins="off", calib=calib), request.folder)
    bundle = make_bundle(request)
    ours = Model(bundle.manifest, open_backend(bundle, "cpu", exact_fp16=True))
    sessions = {"FP32": plain_session(plain)}
    for tool, title in (("modelopt", "stock ModelOpt"), ("onnxruntime", "quantize_static")):
        try:
            quantised = stock_int8(tool, plain, sample.images)
            sessions[title] = plain_session(quantised, exact_products=True)
        except TokenrtError as error:
            say(str(error))
    examples = open_examples(data, bundle.manifest)
    items = list(examples.items)[:: max(1, (examples.count or 0) // most) if most else 1]
    counts: dict[str, list[np.ndarray]] = {title: [] for title in (*sessions, "tokenrt")}
    differing = dict.fromkeys(counts, 0.0)
    for _, read in progress(items, name):
        image, truth = read()
        pixels = ours.prepare(image)[None]
        feed = {"normalised": normalised(pixels[..., ::-1])}
        outputs = {
            title: each.run(None, feed)[0][0].astype(np.float32) for title, each in sessions.items()
        }
        if task == "segmentation":
            outputs = {title: usual_mask(each, size, size) for title, each in outputs.items()}
        outputs["tokenrt"] = ours.infer(pixels)[0]
        answers = {
            title: each if each.ndim == 2 else each.argmax() for title, each in outputs.items()
        }
        for title, answer in answers.items():
            differing[title] += 100 * float(np.mean(answer != answers["FP32"])) / len(items)
            if truth is not None:
                counts[title].append(metrics.count(np.asarray(answer), truth, len(ours.labels)))
    rows = [
        {
            "": title,
            "score": f"{metrics.score(np.stack(each)):.2f}" if each else "",
            "differs from FP32": f"{differing[title]:.2f}%",
        }
        for title, each in counts.items()
    ]
    return Table(name, f"{len(items):,} images; {len(sample.images)} others for calibration.", rows)


if __name__ == "__main__":
    table = compare(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
    print(table.markdown())
