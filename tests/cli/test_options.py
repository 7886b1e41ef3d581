"""Options, as the command line and make take them."""

import os
import resource
import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model=ceit_t --size=100000", "32 to 2048"),
        ("--model=ceit_t --batch=100000", "1 to 256"),
        ("--model=ceit_t --batch=0", "1 to 256"),
        ("--model=vt_fpn_r18 --size=2048 --batch=200", "past the limit"),
        ("--model=vt_fpn_r18 --size=360x480", "multiples of 32"),
        ("--model=vt_r50", "make train MODEL=vt_r50"),
        ("--model=vit", "Choose from"),
        ("--model=ceit_t --target=t4", "no TARGET"),
        ("--model=ceit_t --weights=none.pth", "no weights file"),
    ],
)
def test_bad_options_are_refused_under_a_memory_cap(cli, tmp_path, arguments, cause):
    cap = lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))  # noqa: E731
    assert cause in cli("engine", *arguments.split(), fails=True, preexec_fn=cap)
    assert not list(tmp_path.iterdir())


def test_make_passes_its_options_as_text(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "tokenrt").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "bin" / "tokenrt").chmod(0o755)
    (tmp_path / ".ready").touch()
    text = f"rtsp://me:p$w@host/a b'\"`touch {tmp_path}/ran`$(shell touch {tmp_path}/ran);#&x=%"
    settings = {name: value for name, value in os.environ.items() if "MAKE" not in name} | {
        "SIZE": "9"
    }

    def make(*arguments):
        command = ["make", "-s", "video", f"VENV={tmp_path}", *arguments]
        return subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)

    said = make(
        f"SOURCE={text}", "BUNDLE=my bundle", "MAX_DROP=0.3", "VERBOSE=1"
    ).stdout.splitlines()
    assert sorted(said) == sorted(
        ["video", f"--source={text}", "--max-drop=0.3", "--verbose", "--", "my bundle"]
    )
    assert not (tmp_path / "ran").exists()
    assert "hunter2" not in make("SOURCE=", "rtsp://me:hunter2@host/x").stderr
    assert "no option MODLE" in make("MODLE=ceit_t").stderr


def test_the_help_says_which_targets_are_the_default(cli):
    assert "all but rtx50" in " ".join(cli("engine", "--help").split())
