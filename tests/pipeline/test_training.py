"""`make train`."""

import cv2
import numpy as np
import pytest
import torch

import tokenrt
from tests.support.data_sets import WRITERS
from tests.support.networks import write_images
from tokenrt import TokenrtError
from tokenrt.data import metrics
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.checkpoints import read_state
from tokenrt.pipeline.models.network import new_network
from tokenrt.pipeline.models.weights import load_network
from tokenrt.pipeline.training import device_views, loop, train
from tokenrt.pipeline.training.device_views import augmented
from tokenrt.pipeline.training.splits import open_splits
from tokenrt.pipeline.training.warm_start import start_from_file, start_from_imagenet
from tokenrt.pipeline.weights_card import read_card
from tokenrt.report import make_report

COLOURS = np.uint8([[0, 0, 0], [0, 0, 255], [0, 255, 0]])


def shapes(seed):
    """Discs (class 1) and squares (class 2) on noise (class 0), at mixed sizes."""
    random = np.random.default_rng(seed)
    size = random.integers(70, 130, 2)
    mask = np.zeros(size, np.uint8)
    cv2.circle(mask, random.integers(20, size[::-1] - 20).tolist(), 20, 1, -1)
    corner = random.integers(0, size[::-1] - 30)
    cv2.rectangle(mask, corner.tolist(), (corner + 30).tolist(), 2, -1)
    paints = np.array([[110, 110, 110], [200, 90, 60], [60, 150, 210]]) + random.normal(
        0, 15, (3, 3)
    )
    return (paints[mask] + random.normal(0, 12, (*size, 3))).clip(0, 255).astype(np.uint8), mask


@pytest.fixture
def data(tmp_path):
    for part in ("images", "masks"):
        (tmp_path / "data" / part).mkdir(parents=True)
    for at in range(24):
        image, mask = shapes(at)
        cv2.imwrite(str(tmp_path / "data" / "images" / f"frame{at}.jpg"), image)
        cv2.imwrite(str(tmp_path / "data" / "masks" / f"frame{at}.png"), COLOURS[mask])
    (tmp_path / "data" / "classes.txt").write_text("floor 0 0 0\ndisc 255 0 0\nsquare 0 255 0\n")
    return tmp_path / "data"


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_small_set_goes_from_train_to_right_masks(cli, data, tmp_path, quick):
    shortcuts = (
        (["--weights=demo", "--size=96", "--epochs=25"], ["--plugins=off"]) if quick else ([], [])
    )
    cli("train", "--model=vt_fpn_r18", "--data=data", "--out=mine.safetensors", *shortcuts[0])
    assert "your weights" in cli("engine", "--weights=mine.safetensors", *shortcuts[1])
    model = tokenrt.load(tmp_path / "engines" / "vt_fpn_r18-mine-int8")
    assert model.labels == ["floor", "disc", "square"]
    counts = [
        metrics.overlap_counts(model.predict(image).mask, mask, 3)
        for image, mask in map(shapes, range(100, 110))
    ]
    assert metrics.score(np.stack(counts)) > (80 if quick else 90)
    assert not (tmp_path / "mine.resume").exists()
    assert "exists" in cli(
        "train", "--model=vt_fpn_r18", "--data=data", "--out=mine.safetensors", fails=True
    )


def test_a_stopped_run_resumes_to_the_same_weights_but_not_with_other_data(tmp_path, monkeypatch):
    for name, size in (("a", (40, 40)), ("b", (50, 60))):
        write_images(tmp_path / "data" / name, 4, size)
    spec = MODELS["vt_r18"]

    def run(name):
        train.train(
            spec, tmp_path / "data", tmp_path / name, spec.demo_weights, (64, 64), train.Settings(2)
        )
        return read_state(tmp_path / name)

    whole, validate, calls = run("whole.safetensors"), loop._validate, []

    def stopped_in_epoch_2(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(validate(*arguments))
        return calls[0]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_validate", stopped_in_epoch_2)
        run("parts.safetensors")
    moved = (tmp_path / "data" / "a" / "0.png").rename(tmp_path / "data" / "b" / "9.png")
    with pytest.raises(TokenrtError, match="other data"):
        run("parts.safetensors")
    moved.rename(tmp_path / "data" / "a" / "0.png")
    torch.testing.assert_close(run("parts.safetensors"), whole)


def test_held_out_files_are_runs_of_neighbours(tmp_path):
    for name in "ab":
        write_images(tmp_path / name, 60, (32, 32))
    training, validation = open_splits(tmp_path, "classification")
    assert [int(each.path.stem) for each in validation.examples] == [27, 28, 29, 57, 58, 59] * 2
    assert len(training) == 108


def test_fine_tuning_keeps_the_heads_rows_for_known_classes():
    spec = MODELS["vt_fpn_r18"]
    demo, network = (
        load_network(spec, spec.demo_weights),
        new_network(spec, ["drone", "Road"], (64, 64)),
    )
    start_from_file(network, spec.demo_weights)
    assert network.module.head.weight[1].equal(demo.module.head.weight[demo.labels.index("Road")])
    assert network.module.conv1.weight.equal(demo.module.conv1.weight)


def test_the_warm_start_makes_each_leff_deits_mlp():
    from tokenrt.pipeline import hub

    try:
        deit = read_state(hub.deit_weights(192))
        network = new_network(MODELS["ceit_t"], list("ab"), (64, 64))
        start_from_imagenet(network, torch.randn(4, 3, 64, 64))
    except TokenrtError as error:
        pytest.skip(str(error))
    block, x, at = network.module.blocks[5], torch.randn(1, 17, 192), "blocks.5."
    y = torch.layer_norm(x, [192], deit[f"{at}norm2.weight"], deit[f"{at}norm2.bias"], 1e-6)
    y = torch.nn.functional.gelu(y @ deit[f"{at}mlp.fc1.weight"].T + deit[f"{at}mlp.fc1.bias"])
    expected = y @ deit[f"{at}mlp.fc2.weight"].T + deit[f"{at}mlp.fc2.bias"]
    assert (block.leff(block.norm2(x)) - expected)[:, 1:].std() < 0.15 * expected.std()


@pytest.mark.parametrize("mirror", [True, False])
def test_device_views_keep_masks_on_their_images_and_mirror_only_if_asked(mirror):
    masks = (torch.arange(64) // 32).expand(40, 48, 64).to(torch.uint8)
    images = (20 + 200 * masks)[..., None].expand(-1, -1, -1, 3)
    views, truth = augmented(images, masks, torch.Generator().manual_seed(0), mirror)
    assert set(truth.unique().tolist()) == {0, 1, 255}
    assert ((views.mean(1) > -0.2) == (truth == 1))[truth < 2].float().mean() > 0.97
    turned = ((truth[..., :-1] == 1) & (truth[..., 1:] == 0)).flatten(1).any(1)
    assert 8 < turned.sum() < 32 if mirror else not turned.any()


def test_the_gpus_recipe_trains_every_layer_and_the_demos_notice_is_inherited(
    tmp_path, monkeypatch, build
):
    """On the CPU. A set that is read again for each epoch gives the same weights."""
    WRITERS["yolo"](tmp_path / "set", [])
    monkeypatch.setitem(loop.RECIPES, "vt_fpn", loop.GPU_RECIPES["vt_fpn"])
    spec, settings = MODELS["vt_fpn_r18"], train.Settings(1, 2, 1e-3, False)
    assert loop.choose_recipe("vt_fpn", torch.device("cuda"), settings).pretrained_rate == 2.5e-4
    for name, most in (("a", 2**31), ("b", 0)):
        monkeypatch.setattr(device_views, "MOST_RESIDENT_BYTES", most)
        out = tmp_path / f"{name}.safetensors"
        train.train(spec, tmp_path / "set", out, spec.demo_weights, (32, 64), settings)
    assert out.read_bytes() == (tmp_path / "a.safetensors").read_bytes()
    stems = (load_network(spec, each).module.conv1.weight for each in (out, spec.demo_weights))
    assert not torch.equal(*stems)
    bundle = build(None, "fp32", weights=str(out))
    make_report([bundle.folder], tmp_path / "set", tmp_path / "report", "cpu", None)
    assert "non-commercial" in read_card(out)["notice"] == bundle.manifest.weights.notice
    assert "non-commercial" in (tmp_path / "report" / "report.html").read_text()
