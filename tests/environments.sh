#!/bin/sh
# Makes the environments that some tests run in, below .venv/envs. Those tests skip without them.
set -eu
envs=.venv/envs
pip=".venv/bin/python -m pip"
mkdir -p $envs

if [ ! -e $envs/.ready ]; then
    # TensorRT's lean runtime imports with no GPU. JetPack 6's bindings run over later libraries.
    lean="$pip install --quiet --no-deps --upgrade --target"
    $lean $envs/lean10 tensorrt-lean-cu12-libs==10.16.1.11 tensorrt-lean-cu12-bindings==10.3.0
    $lean $envs/lean11 tensorrt-lean-cu12-libs==11.4.0.106 tensorrt-lean-cu12-bindings==11.4.0.106

    # The system's OpenCV, which has GStreamer, as a Jetson's has.
    /usr/bin/python3 -m venv --without-pip --system-site-packages $envs/system
    $pip --python $envs/system/bin/python install --quiet --editable . 'numpy<2'

    # JetPack 6's Python and NumPy.
    python=$(ls "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.10*/bin/python 2>/dev/null | head -n 1)
    if [ -z "$python" ]; then
        micromamba create --quiet --yes --prefix "$PWD/$envs/python3.10" -c conda-forge python=3.10
        python=$envs/python3.10/bin/python
    fi
    "$python" -m venv --without-pip $envs/device
    $pip --python $envs/device/bin/python install --quiet --editable '.[cpu]' 'numpy<2'
    touch $envs/.ready
fi

# Triton Inference Server, from NVIDIA's wheel. Its Python backend needs the stub for our Python.
if [ ! -e $envs/triton ]; then
    $pip install --quiet --no-deps --upgrade --target $envs/triton.new nvidia-pytriton==0.7.0
    server=$envs/triton.new/pytriton/tritonserver
    minor=$(.venv/bin/python -c 'import sys; print(sys.version_info.minor)')
    cp $server/python_backend_stubs/3.$minor/* $server/backends/python/
    mv $envs/triton.new $envs/triton
fi

# An RTSP server to publish to.
[ -e $envs/mediamtx ] || micromamba create --quiet --yes --prefix "$PWD/$envs/mediamtx" -c conda-forge mediamtx
