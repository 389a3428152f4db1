# From the repository's root: docker build --file infra/Dockerfile --tag quantfleet:0.1.0 .
# Head and workers share one image, because Ray wants the same Python down to the patch version.
FROM python:3.11-slim-bookworm AS wheel
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt hatchling \
    && hatchling build --target wheel

# The release that the tests use. It runs on the CPU, which is enough to see a file load and answer.
# conda-forge's build has no AVX. This one has a library for each kind of x86 CPU, and picks one as it starts.
FROM python:3.11-slim-bookworm AS llama-cpp
RUN apt-get update && apt-get install --yes --no-install-recommends cmake g++ make
ARG LLAMA_CPP=9222
ADD --checksum=sha256:b49a83f3783d9386e01c182f31371ad12bf7320e62370885e14bdf863733683c \
    https://github.com/ggml-org/llama.cpp/archive/b${LLAMA_CPP}.tar.gz /llama.cpp.tar.gz
WORKDIR /source
RUN tar --extract --strip-components=1 --file /llama.cpp.tar.gz \
    && cmake -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON \
        -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON \
        -DLLAMA_BUILD_NUMBER=${LLAMA_CPP} -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
        -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF \
    && cmake --build build --parallel "$(nproc)"

FROM python:3.11-slim-bookworm
# At run time Triton compiles C, and vLLM's torch.compile may compile C++. llama.cpp needs libgomp.
# KubeRay's health probes may call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ libc6-dev libgomp1 wget \
    && rm -rf /var/lib/apt/lists/*

COPY --from=llama-cpp /source/build/bin /opt/llama.cpp
RUN /opt/llama.cpp/llama-server --version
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
# CUDA 13 needs NVIDIA's driver 580 or newer. GKE mounts the driver here, and leaves finding it to the image.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin
# Numba would otherwise try to keep compiled kernels beside the installed code, which root owns.
ENV NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    HF_HOME=/cache/huggingface \
    QUANTFLEET_CACHE=/cache/quantfleet \
    QUANTFLEET_LLAMA_CPP=/opt/llama.cpp \
    QUANTFLEET_VLLM=/opt/vllm/bin/python \
    VLLM_CACHE_ROOT=/cache/vllm \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1
# Ray would end a spare worker after a second idle, and the next would pay for starting torch and CUDA.
ENV RAY_idle_worker_killing_time_threshold_ms=120000
# A number, so that Kubernetes can check runAsNonRoot.
USER 1000:1000
WORKDIR /home/quantfleet
CMD ["quantfleet", "--help"]
