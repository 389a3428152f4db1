# From the repository's root: docker build --file infra/Dockerfile --tag quantfleet:0.1.0 .
# Head and workers share one image, because Ray wants the same Python down to the patch version.
FROM python:3.11-slim-bookworm AS wheel
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt hatchling \
    && hatchling build --target wheel

# The build that the tests use. It runs on the CPU, which is enough to see a file load and answer.
FROM mambaorg/micromamba:2.3.2 AS llama-cpp
RUN micromamba install --yes --name base --override-channels --channel conda-forge 'llama.cpp=9222=cpu*' \
    && micromamba clean --all --force-pkgs-dirs --yes

FROM python:3.11-slim-bookworm
# Triton compiles a C launcher at run time. KubeRay's health probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY --from=llama-cpp /opt/conda /opt/conda
# vLLM pins another torch and an older transformers than ours, so it gets an environment of its own.
COPY vllm-requirements.txt /opt/vllm-requirements.txt
RUN python -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir --constraint /opt/vllm-requirements.txt 'vllm[audio]'

# On Linux, torch brings CUDA's libraries and Triton. A layer of their own spares each code change gigabytes.
COPY constraints.txt /opt/constraints.txt
RUN pip install --no-cache-dir --constraint /opt/constraints.txt torch
RUN --mount=from=wheel,source=/source/dist,target=/wheel \
    pip install --no-cache-dir --constraint /opt/constraints.txt /wheel/*.whl

RUN useradd --create-home --uid 1000 --user-group quantfleet \
    && install --directory --owner quantfleet --group quantfleet /cache
# Numba would otherwise try to keep compiled kernels beside the installed code, which root owns.
ENV NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HOME=/cache/huggingface \
    QUANTFLEET_CACHE=/cache/quantfleet \
    QUANTFLEET_LLAMA_CPP=/opt/conda/bin \
    QUANTFLEET_VLLM=/opt/vllm/bin/python \
    VLLM_CACHE_ROOT=/cache/vllm \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 1000:1000
WORKDIR /home/quantfleet
CMD ["quantfleet", "--help"]
