"""`tokenrt doctor`, and the device's own install."""

import subprocess
import sys

from tokenrt.cuda import gpu
from tokenrt.deploy import doctor


def test_the_device_install_runs_a_bundle(environment, cli, tiny, clip):
    python, folders = (
        environment("device") / "bin" / "python",
        [tiny("vt", each).folder for each in ("fp32", "int8")],
    )
    look = "import sys, numpy, importlib.util as u; "
    look += "print(sys.version[:4], numpy.__version__[0], u.find_spec('torch'))"
    assert subprocess.check_output([python, "-c", look], text=True).split() == ["3.10", "1", "None"]
    assert "25 frames" in cli("video", folders[1], "--source", clip, "--out=out.mp4", python=python)
    assert "agreement" in cli("report", *folders, "--data", clip, python=python)
    assert "p99" in cli("bench", folders[1], python=python)
    assert "GStreamer" in cli("doctor", python=python)
    assert "`host` extra" in cli(
        "video", "--model=ceit_t", "--source", clip, "--out=o.mp4", python=python, fails=True
    )
    assert "`host` extra" in cli("engine", "--model=ceit_t", python=python, fails=True)


def test_doctor_on_an_old_jetson_gives_each_fix(tmp_path, monkeypatch):
    (tmp_path / "release").write_text("# R35 (release), REVISION: 4.1, GCID: 1, BOARD: t186ref")
    for module in ("tokenrt.deploy.doctor", "tokenrt.cuda.gpu"):
        monkeypatch.setattr(f"{module}.JETSON_RELEASE", tmp_path / "release")
    monkeypatch.setattr(doctor, "_output", lambda *_: "NV Power Mode: 15W\n0\n")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    (tmp_path / "tensorrt.py").write_text(
        "__version__ = '10.3.0'\nclass ILogger: pass\ndef Builder(logger): raise TypeError"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = {each.subject: each for each in doctor.examine()}
    assert found["JetPack"].is_fatal and "6.1" in found["JetPack"].fix
    assert found["TensorRT"].is_fatal and "nvidia-jetpack" in found["TensorRT"].fix
    assert "could not start its builder" in found["TensorRT"].found
    assert found["CPU runtime"].is_fatal and "status -6" in found["CPU runtime"].found
    assert found["Power"].found == "15W" and "nvpmodel" in found["Power"].fix
    assert "pip uninstall" in found["GStreamer"].fix


def test_doctor_names_missing_packages_and_a_containers_hidden_board(tmp_path, monkeypatch):
    release, model = tmp_path / "release", tmp_path / "model"
    release.write_text("# R36 (release), REVISION: 4.3")
    installed = "g++ installed\npython3-venv config-files\npython3-libnvinfer installed\n"
    monkeypatch.setattr(doctor, "JETSON_RELEASE", release)
    monkeypatch.setattr(doctor, "CONTAINER_MARKS", ())
    monkeypatch.setattr(doctor, "in_child", lambda *_: "1")
    monkeypatch.setattr(doctor, "_output", lambda *_: installed)
    monkeypatch.setattr(gpu, "MOUNTED_MODEL", model)
    found = {each.subject: each for each in doctor.examine()}
    assert "apt install python3-venv python3-dev nvidia-l4t-dla-compiler`" in found["Packages"].fix
    assert "-v /proc/device-tree/model:" in found["Identity"].fix
    model.write_text("NVIDIA Jetson Orin Nano\0")
    found = {each.subject: each for each in doctor.examine()}
    assert "Identity" not in found and found["Board"].found.startswith("NVIDIA Jetson Orin Nano,")
