# From the repository root: docker build -f deploy/Dockerfile -t quadtone:0.1.0 .
# torch's wheels carry the CUDA libraries, so one image serves GPU and CPU nodes.
# A base is an official Python image, or a Debian or Ubuntu whose own Python is 3.11 or later.
ARG BASE=python:3.11-slim

FROM ${BASE} AS tools
# Triton compiles a small C launcher against Python.h at run time, and torch.compile needs C++.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates g++ \
        $(test -x /usr/local/bin/python3 || echo python3-dev python3-venv) \
    && rm -rf /var/lib/apt/lists/*
# A distribution's Python refuses to let pip install into it.
RUN python3 -m venv /opt/quadtone
ENV PATH=/opt/quadtone/bin:$PATH

FROM tools AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM tools
# Add flashinfer for its back ends.
ARG EXTRAS="[signing,storage,tracing]"
COPY constraints.txt /tmp/constraints.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --constraint /tmp/constraints.txt "$(ls /wheel/*.whl)${EXTRAS}"

# Ubuntu already has a user 1000, with another home.
RUN useradd --create-home --non-unique --uid 1000 quadtone
USER 1000
ENV HOME=/home/quadtone
WORKDIR /home/quadtone
# Without this file, a Ray head asks the cloud metadata addresses who hosts it.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
CMD ["quadtone", "--help"]
