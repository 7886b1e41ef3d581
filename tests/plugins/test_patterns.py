"""Other people's exports: what matches, what stays native, and that nothing changes meaning."""

import re

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tokenrt
from tests.support.networks import SIZE, Ceit, Vt, export, seeded
from tests.support.rewordings import Everything, Projectors, Tokenizers, reworded_ceit
from tokenrt import TokenrtError
from tokenrt.backends.cpu import open_session
from tokenrt.bundle import GRAPH
from tokenrt.bundle.fused import inline
from tokenrt.bundle.probe import probe_images
from tokenrt.pipeline.models.network import normalise
from tokenrt.pipeline.request import IMAGENET
from tokenrt.pipeline.stages.check import run_logits
from tokenrt.pipeline.stages.import_onnx import import_onnx
from tokenrt.pipeline.stages.rewrite import rewrite

IMAGES = probe_images(SIZE)[3:6]


def rewritten(network, folder, **how):
    """The findings, once the result has matched PyTorch."""
    path = export(network, folder / "network.onnx", **how)
    content, findings = rewrite(import_onnx(path, IMAGENET).model.SerializeToString())
    logits = torch.tensor(run_logits(content, IMAGES))
    expected = network(normalise(IMAGES)).detach()
    if logits.ndim == 4:
        logits = nn.functional.interpolate(logits, expected.shape[2:], mode="bilinear")
    np.testing.assert_allclose(logits, expected, atol=2e-4 * float(expected.abs().max()))
    return findings


EXPORTERS = [
    {"opset": 13, "fold": False},
    {"opset": 17},
    {"opset": 20, "dynamic": False},
    {"opset": 18, "dynamo": True},
    {"opset": 21, "dynamo": True, "dynamic": False},
]


@pytest.mark.parametrize("how", EXPORTERS, ids=str)
@pytest.mark.parametrize("style", ["", "linear last einsum", "spelled sdpa"])
def test_ceit_variants_match(style, how, tmp_path):
    how = how | {"opset": max(how["opset"], 14)} if "sdpa" in style else how
    findings = rewritten(seeded(Ceit(style, depth=1)), tmp_path, **how)
    assert (findings.matched, findings.misses) == ({"LeFF": 1, "Attention": 1}, {})


@pytest.mark.parametrize("how", EXPORTERS, ids=str)
@pytest.mark.parametrize("style", ["", "einsum"])
def test_vt_variants_match(style, how, tmp_path):
    findings = rewritten(seeded(Vt(style)), tmp_path, **how)
    assert findings.matched == {"Tokenizer": 2, "Projector": 2}
    assert [each.kind for each in findings.misses.values()] == ["TokenTransformer"]  # no norms


BOTH = [EXPORTERS[1], EXPORTERS[3]]
TOKENIZERS = ["channels_first", "einsum", "repeated", "weights_first", "grouped_values"]


@pytest.mark.parametrize("how", BOTH, ids=str)
@pytest.mark.parametrize(
    ("network", "matched"),
    [
        *(
            (Tokenizers(each), {"Tokenizer": 1})
            for each in (*TOKENIZERS, "values_by_head", "learned_queries")
        ),
        (
            Everything(),
            {
                "Attention": 2,
                "LeFF": 2,
                "ClassTokens": 1,
                "ClassAttention": 1,
                "Tokenizer": 1,
                "Projector": 1,
            },
        ),
        (Tokenizers("non_local"), {}),
        (Projectors("fewer_keys"), {"Tokenizer": 1}),
        (Tokenizers("recurrent"), {"Tokenizer": 2}),
        *(
            (Projectors(each), {"Tokenizer": 1, "Projector": 1})
            for each in ("projected", "gated", "one_head")
        ),
        *(
            (reworded_ceit(each), {"Attention": 2, "LeFF": 2})
            for each in ("apart", "shared padded", "interleaved")
        ),
    ],
    ids=lambda each: getattr(each, "style", ""),
)
def test_the_same_mathematics_matches_however_it_is_written(network, matched, how, tmp_path):
    findings = rewritten(seeded(network), tmp_path, **how)
    assert (findings.matched, findings.misses) == (matched, {})


@pytest.mark.parametrize(
    ("network", "kind", "cause", "remedy"),
    [
        (Tokenizers("over_tokens"), "Tokenizer", "softmax is over the tokens", "the positions"),
        (Tokenizers("own_shares"), "Tokenizer", "4 heads", "one head"),
        (Tokenizers("activated"), "Tokenizer", "is not the map", "pool that map"),
        (Projectors("two_heads"), "Projector", "2 heads", "one head"),
        (Projectors("elsewhere"), "Projector", "another map", "make the queries"),
        (Projectors("no_norms"), "TokenTransformer", "not LayerNorm", "use LayerNorm"),
    ],
)
def test_other_mathematics_gets_one_note(network, kind, cause, remedy, tmp_path):
    (note,) = rewritten(seeded(network), tmp_path).notes[1:]
    assert re.fullmatch(
        f"{kind} stays native in 1 place, .*{cause}.*To fuse it, .*{remedy}.*", note
    )


def test_attention_with_patches_folded_into_a_fixed_batch(tmp_path):
    network = Ceit(depth=1)
    block = network.blocks[0]
    block.forward = lambda x: ((y := x.reshape(-1, 4, 32)) + block.attend(block.n1(y))).reshape(
        x.shape
    )
    assert rewritten(seeded(network), tmp_path, dynamic=False).notes == ["Matched: 1 Attention."]


def test_one_number_for_each_image_is_not_taken_for_a_layer(tmp_path, build):
    path = export(seeded(Projectors("with_a_scalar")), tmp_path / "n.onnx")
    bundle = build(None, "fp16", onnx=path, plugins="auto", target="orin")
    assert bundle.compiled.kinds == ["Projector", "Tokenizer"]


@pytest.mark.parametrize("where", ["pattern.match", "pattern.define_tokens"])
def test_a_pattern_that_fails_leaves_its_subgraph_native(where, tmp_path, monkeypatch):
    from tokenrt.plugins.leff import pattern

    real = pattern.match
    fail = {"pattern.match": lambda node: real(node) and 1 / 0}.get(where, lambda *_: 1 / 0)
    monkeypatch.setattr(f"tokenrt.plugins.leff.{where}", fail)
    findings = rewritten(seeded(Ceit()), tmp_path)
    assert findings.matched == {"Attention": 2}
    assert re.search("LeFF stays native in 2 places.*ZeroDivisionError", findings.notes[1])


@pytest.mark.parametrize(
    ("network", "kind", "reason"),
    [
        (Ceit("5x5"), "LeFF", "not 3x3"),
        (Ceit("relu"), "LeFF", "is Relu, not Gelu"),
        (Ceit("tapped"), "LeFF", "also reads"),
        (Ceit("columns"), "LeFF", "computes something else"),
        (Vt("many"), "Tokenizer", "24 tokens"),
    ],
)
def test_a_near_miss_stays_native_and_says_why(network, kind, reason, tmp_path):
    findings = rewritten(seeded(network), tmp_path)
    assert not findings.matched[kind]
    (note,) = [each for each in findings.notes if each.startswith(kind)]
    assert "2 places" in note and reason in note and "To fuse it" in note


@settings(max_examples=15)
@given(
    st.sets(
        st.sampled_from(
            ["linear", "last", "einsum", "spelled", "sdpa", "tapped", "columns", "relu"]
        )
    ),
    st.integers(14, 20),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_rewrite_never_changes_what_a_graph_computes(
    tmp_path_factory, style, opset, fold, seed
):
    network = seeded(Ceit(" ".join(style), depth=1), seed)
    findings = rewritten(network, tmp_path_factory.mktemp("graph"), opset=opset, fold=fold)
    assert findings.matched["LeFF"] + len(findings.misses) == 1


def test_any_classifier_goes_through_with_its_own_statistics(tmp_path, cli):
    layers = [
        nn.AvgPool2d(2),
        nn.Conv2d(3, 8, 3),
        nn.Hardswish(),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.SiLU(),
    ]
    network = seeded(
        nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3), nn.Softmax(1)
        )
    )
    export(network, tmp_path / "plain.onnx")
    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbfcat\r\n\r\ndog\r\nfox\r\n")
    said = cli(
        "engine", "--onnx=plain.onnx", "--labels=names.txt", "--mean=0.1,0.5,0.9", "--std=0.5"
    )
    assert "no fused op" in said
    model = tokenrt.load(tmp_path / "engines" / "plain-fp16")
    pixels = torch.tensor(model.prepare(IMAGES[0])[..., ::-1] / 255).float()
    expected = network(((pixels - torch.tensor([0.1, 0.5, 0.9])) / 0.5).permute(2, 0, 1)[None])
    np.testing.assert_allclose(
        model.predict(IMAGES[0]).probabilities, expected[0].detach(), atol=1e-3
    )
    assert model.labels == ["cat", "dog", "fox"]


def test_a_one_channel_segmenter_has_two_classes(tmp_path, build):
    network = seeded(nn.Sequential(nn.Conv2d(3, 1, 3, padding=1), nn.Sigmoid()))
    model = tokenrt.load(build(None, "fp32", onnx=export(network, tmp_path / "one.onnx")).folder)
    expected = (network(normalise(IMAGES[:1]))[0, 0] > 0.5).numpy()
    assert 0.02 < expected.mean() < 0.98
    assert (model.predict(IMAGES[0]).mask == expected).mean() > 0.999


def test_unusable_files_are_refused_with_the_cause(tmp_path, build):
    (tmp_path / "text.onnx").write_text("not a graph")
    with pytest.raises(TokenrtError, match="Cannot read"):
        build(onnx=tmp_path / "text.onnx")
    fixed = export(seeded(Ceit(depth=1)), tmp_path / "fixed.onnx", dynamic=False)
    for options, cause in (
        ({"batch": 4}, "dynamic axis"),
        ({"size": "64"}, "takes only 48x80"),
        ({"task": "segmentation"}, "TASK"),
        ({"mean": "123,116,103"}, "divide by 255"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            build(onnx=fixed, **options)


@pytest.mark.parametrize("name", ["ceit", "vt"])
def test_onnx_runtime_runs_the_stored_graph_as_it_is(tiny, name):
    bundle = tiny(name, "int8")
    model = onnx.load_from_string(bundle.read(GRAPH))
    onnx.checker.check_model(model, full_check=True)
    logits = open_session(model).run(["logits"], {"images": IMAGES})[0]
    assert np.std(logits - run_logits(bundle.read(GRAPH), IMAGES)) < 0.03 * logits.std()


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", ["ceit_t", "vt_r18", "vt_fpn_r18"])
def test_the_shipped_graphs_do_no_idle_work(build, name, precision):
    model = onnx.load_from_string(build(name, precision).read(GRAPH))
    made_by = {output: node for node in model.graph.node for output in node.output}
    for node in model.graph.node:
        if node.op_type in ("Tokenizer", "Projector"):
            assert made_by[node.input[0]].op_type not in ("Transpose", "Reshape")
    inline(model)
    values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    types = {each.name: each.type for each in values}
    made_by = {output: node for node in model.graph.node for output in node.output}
    for node in model.graph.node:
        before = made_by.get(node.input[0])
        if node.op_type in ("Reshape", "Slice", "Cast", "Identity") and node.output[0] in types:
            assert types.get(node.input[0]) != types[node.output[0]], node.name
        if before and node.op_type in ("Transpose", "Reshape"):
            assert before.op_type != node.op_type, node.name
        if before and node.op_type == "QuantizeLinear":
            assert before.op_type != "DequantizeLinear", node.name
        if (
            before and node.op_type == "Cast" and before.op_type == "Cast"
        ):  # only a fused op's border
            assert "@" in node.name + before.name or before.name == "pixels.float", node.name


def test_ceit_has_eleven_leffs_and_a_last_block_for_one_query(build):
    bundle = build("ceit_t", "int8")
    kinds = [node.op_type for node in onnx.load_from_string(bundle.read(GRAPH)).graph.node]
    assert (kinds.count("LeFF"), kinds.count("Attention"), kinds.count("BatchNormalization")) == (
        11,
        11,
        0,
    )
    last = sorted(
        each.multiply_adds for each in bundle.manifest.layers if each.name.startswith("blocks.11")
    )
    assert last == [192 * 192] * 2 + [197 * 192 * 192] * 2


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.conv, self.end = nn.Conv2d(3, 5, 3, padding=1), end

    def forward(self, x):
        return self.end(self.conv(x))


def test_unusual_endings(tmp_path, build):
    def answer(end):
        path = export(seeded(Ending(end)), tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx")
        return tokenrt.load(build(onnx=path).folder).infer(IMAGES[:1])[0]

    scores = seeded(Ending(lambda x: x))(normalise(IMAGES[:1]))[0].detach()
    assert (
        answer(lambda x: x.permute(0, 2, 3, 1).softmax(3)) == scores.argmax(0).numpy()
    ).mean() > 0.99
    pooled = answer(lambda x: x.mean((2, 3), keepdim=True).softmax(1).flatten(1))
    np.testing.assert_allclose(pooled, scores.mean((1, 2)), atol=0.01)
    gated = answer(lambda x: torch.where(x > 0, x, 0.1 * x).mean((2, 3)))
    np.testing.assert_allclose(gated, nn.functional.leaky_relu(scores, 0.1).mean((1, 2)), atol=0.01)
    with pytest.raises(TokenrtError, match="batch"):
        answer(lambda x: nn.functional.adaptive_avg_pool2d(x, 1).squeeze())
