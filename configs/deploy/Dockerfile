# Not yet built. From the repository's root:
#   docker build -f configs/deploy/Dockerfile -t pagemill .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v pagemill:/cache pagemill Qwen/Qwen3.5-4B
FROM python:3.12-slim

# Triton compiles its launcher, and pagemill its CPU kernels, at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# PyPI's torch needs NVIDIA's driver 580. For an older driver or a CPU, name one of PyTorch's own indexes.
ARG TORCH_INDEX=
# Not every index has that release.
RUN pip install --no-cache-dir torch==2.13.0 ${TORCH_INDEX:+--index-url $TORCH_INDEX} || \
    pip install --no-cache-dir 'torch>=2.11,<2.14' ${TORCH_INDEX:+--index-url $TORCH_INDEX}

COPY pyproject.toml README.md /src/
COPY server /src/server
COPY engine /src/engine
COPY scheduler /src/scheduler
COPY kernels /src/kernels
COPY benchmarks /src/benchmarks
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --uid 1000 --create-home pagemill && install -d -o pagemill /cache
USER 1000
# GKE mounts the driver here, and does not tell the linker. NVIDIA's own runtime mounts what the last variable names.
ENV PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The volume keeps weights and compiled kernels, so that a restart downloads and compiles nothing.
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton PAGEMILL_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["pagemill", "serve"]
