"""`tokenrt inspect`, and what says which bundle and release made a result."""

import json
from dataclasses import replace

import pytest

import tokenrt
from tests.support import ROOT
from tokenrt.bundle import open_bundle
from tokenrt.deploy.inspection import as_text, inspect_bundle


@pytest.mark.parametrize("name", ["whole", "segmenter"])
def test_every_layer_of_a_whole_plan_names_its_kernels(tiny, cli, name):
    bundle = tiny(name, "fp16", plugins="auto", target="orin", batch=2)
    facts, manifest = json.loads(cli("inspect", bundle.folder, "--json")), bundle.manifest
    assert (facts["id"], facts["tokenrt_version"]) == (manifest.id, tokenrt.__version__)
    assert facts["input"] == {"height": manifest.size[0], "width": manifest.size[1], "batch": 2}
    assert facts["targets"] == [87] and facts["classes"] == manifest.labels
    assert [each["name"] for each in facts["layers"]] == [each.name for each in manifest.layers]
    functions = {cubin.entry for cubin in bundle.compiled.cubins}
    assert all(each["kernels"] and set(each["kernels"]) <= functions for each in facts["layers"])
    stored = (bundle.folder / "constants.bin").stat().st_size / 1e6
    assert 0.9 * stored < facts["memory_mb"]["weights"] <= stored < facts["memory_mb"]["total"]
    text = cli("inspect", bundle.folder)
    assert "SM 87 (orin)" in text and all(each.name in text for each in manifest.layers)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_bundle_can_be_inspected(release):
    facts = inspect_bundle(open_bundle(ROOT / "tests" / "stored" / release / "bundle"))
    assert len(facts["id"]) == 12 and "made by tokenrt before 0.5.0" in as_text(facts)
    assert all("not recorded" in each["kernels"][0] for each in facts["layers"])


def test_a_bundles_id_follows_what_decides_its_answers(tiny, cli):
    bundle, other = tiny("vt", "fp16"), tiny("vt", "fp32").manifest
    manifest, stored = bundle.manifest, json.loads((bundle.folder / "manifest.json").read_text())
    assert (stored["id"], stored["tokenrt_version"]) == (manifest.id, tokenrt.__version__)
    renamed = replace(manifest, labels=manifest.labels[::-1])
    assert len({manifest.id, other.id, renamed.id}) == 3
    assert replace(manifest, notes=[]).id == manifest.id
    assert cli("--version") == f"tokenrt {tokenrt.__version__}\n"
