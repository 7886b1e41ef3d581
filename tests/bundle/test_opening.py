"""Bundles that are damaged, newer, or from an earlier release."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenrt
from tests.support import ROOT
from tokenrt import TokenrtError
from tokenrt.bundle import GRAPH, MANIFEST, open_bundle


@pytest.fixture(scope="module")
def copied(tiny, tmp_path_factory):
    bundle = tiny("ceit", "fp16", plugins="auto", target="orin", batch=2)
    folder = shutil.copytree(bundle.folder, tmp_path_factory.mktemp("copy") / "bundle")
    return folder, (folder / MANIFEST).read_text()


def test_a_damaged_or_newer_bundle_names_the_file(copied):
    folder, text = copied
    manifest = json.loads(text)
    outside = manifest["files"] | {"../secret": "0"}
    for content, cause in (
        (text[:200], "manifest.json"),
        (json.dumps({"format": 99}), "newer"),
        (json.dumps(manifest | {"files": outside}), "outside"),
        (json.dumps(manifest | {"batch": 10**9}), "BATCH"),
        (
            json.dumps(manifest | {"files": manifest["files"] | {GRAPH: "0"}}),
            "model.onnx is missing or damaged",
        ),
    ):
        (folder / MANIFEST).write_text(content)
        with pytest.raises(TokenrtError, match=cause):
            tokenrt.load(folder)
    (folder / MANIFEST).write_text(text)
    (folder / "link").symlink_to(folder.parent)
    with pytest.raises(TokenrtError, match="outside"):
        open_bundle(folder).read("link/secret")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=5)
    | st.sampled_from(["../x", "/etc/x"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), JSON)
def test_any_change_to_a_manifest_opens_safely_or_is_our_error(copied, steps, value):
    folder, text = copied
    manifest = inner = json.loads(text)
    for step in steps:
        if isinstance(inner, dict | list) and inner:
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            parent, key = inner, keys[step % len(keys)]
            inner = parent[key]
    parent[key] = value
    (folder / MANIFEST).write_text(json.dumps(manifest))
    try:
        opened = open_bundle(folder)
    except TokenrtError as error:
        assert MANIFEST in str(error)
    else:
        names = [*opened.manifest.files, *(each.file for each in opened.compiled.cubins)]
        assert all((folder / name).resolve().is_relative_to(folder) for name in names)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_bundle_still_opens(release):
    """Stored as that release wrote it. It is never made again."""
    folder = ROOT / "tests" / "stored" / release
    expected = json.loads((folder / "expected.json").read_text())
    model = tokenrt.load(folder / "bundle", "cpu")
    frame = np.arange(48 * 80 * 3).reshape(48, 80, 3).astype(np.uint8)
    np.testing.assert_allclose(model.predict(frame).logits, expected, atol=0.02)
    bundle = open_bundle(folder / "bundle")
    assert bundle.compiled.cubins and all(map(bundle.read, bundle.manifest.files))


def test_a_bundle_that_was_copied_into_the_old_one_is_not_passed_over(tiny, tmp_path):
    old = shutil.copytree(tiny("vt", "fp16").folder, tmp_path / "bundle")
    shutil.copytree(tiny("vt", "fp16").folder, old / "backup", copy_function=shutil.copy)
    tokenrt.load(old)
    shutil.copytree(tiny("vt", "fp32").folder, old / "streets")
    with pytest.raises(TokenrtError, match="holds a newer bundle, streets"):
        tokenrt.load(old)
