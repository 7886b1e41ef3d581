"""Each op at small sizes that fit no tile."""

import pytest

from tokenrt.plugins.attention.reference import case as attention
from tokenrt.plugins.class_attention.reference import case as class_attention
from tokenrt.plugins.class_head.reference import case as class_head
from tokenrt.plugins.class_tokens.reference import case as class_tokens
from tokenrt.plugins.image_to_tokens.reference import case as image_to_tokens
from tokenrt.plugins.leff.reference import case as leff
from tokenrt.plugins.mlp.reference import case as mlp
from tokenrt.plugins.patch_tokens.reference import case as patch_tokens
from tokenrt.plugins.projector.reference import case as projector
from tokenrt.plugins.testing import standard_cases as standard
from tokenrt.plugins.token_head.reference import case as token_head
from tokenrt.plugins.token_transformer.reference import case as token_transformer
from tokenrt.plugins.tokenizer.reference import case as tokenizer

QUICK = [
    leff(32, (3, 19), (False, False)),
    leff(64, (9, 3), (True, True)),
    leff(160, (2, 5), (True, False), last_gelu=True),
    attention(64, 37, (False, False), head=32),
    attention(64, 130, (True, True)),
    class_attention(64, 21, 20, (True,) * 4, smoothed="value"),
    class_attention(128, 12, 0, (False, True, True, False)),
    class_tokens(96, 3),
    class_head(96, 45, (True,) * 3),
    image_to_tokens(64, (32, 48), (True, True)),
    image_to_tokens(32, (48, 32), (True, False), channels=32),
    image_to_tokens(64, (32, 48), (False, False), outlier=1e6),
    tokenizer((48, 37, 29), 5, False),
    tokenizer((128, 13, 23), 16, True, 100.0),
    tokenizer((2048, 7, 7), 8, False),
    projector((48, 17, 9), 5, 0.5, bias=True),
    projector((128, 7, 9), 16, 100.0),
]
STANDARD = [
    token_transformer(96, 21, (False, True, True, False)),
    standard.stem((18, 26), True),
    standard.stem((28, 68), True, pooled=True),
    standard.convolution((64, 9, 35), 64, 3, 1, (True,) * 3),
    standard.convolution((64, 7, 19), 192, 3, 1, (False,) * 3),
    standard.max_pool((64, 6, 10), True),
    standard.convolution((32, 5, 7), 32, 3, 1, (True,) * 3),
    standard.convolution((64, 5, 7), 11, 1, 1, (True, False)),
    standard.convolution((64, 5, 7), 64, 1, 2, (False, False)),
    standard.tokenizers([(64, 12, 20), (128, 6, 10), (256, 3, 5)], 64, (True, True, False)),
    standard.level((64, 6, 10), 64, (True, True)),
    standard.level((256, 3, 5), 128, (False, False), is_top=True),
    standard.projection((16, 64), 64, True, True),
    standard.projection((64,), 45, True, False),
    standard.class_map((11, 5, 7), 4),
    standard.class_map((19, 3, 2), 3, "int32"),
    *standard.small_passes(),
]
VIT = [
    patch_tokens(64, (48, 80), 14, 2, True),
    token_head("distilled", 96, 45, True),
    token_head("norm-mean", 96, 45, True),
    attention(64, 21, (True, True), head=32, read=2),
    mlp(64, 21, (True, False)),
]


def by_title(cases, *marks):
    return [pytest.param(case, id=case.title, marks=marks) for case in cases]
