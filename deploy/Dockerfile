# JetPack 6.1 or 6.2. Build it on a board, in the folder that holds the wheel.
# BASE is NVIDIA's l4t-jetpack image, with the board's own release as its tag: r36.4.0.
# Run it with the board's release and model mounted, as docs/service.md shows.
ARG BASE
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY tokenrt-*.whl /tmp/
RUN PATH="/usr/local/cuda/bin:$PATH" pip3 install --no-cache-dir "$(ls /tmp/tokenrt-*.whl)[jetson]"
ENV XDG_CACHE_HOME=/data/cache
WORKDIR /data
ENTRYPOINT ["tokenrt"]
