# From the root of the checkout:  docker build -f deploy/Dockerfile -t podline .
# For hosts that run only stages:  docker build -f deploy/Dockerfile -t podline-stage --target stage .

# This image has the C++ compiler that the native CPU kernels need.
FROM python:3.12-bookworm AS light
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /src
COPY README.md pyproject.toml requirements.txt setup.py ./
COPY cluster cluster
COPY kernels kernels
COPY runner runner
COPY workers workers
# Into the system's Python: KubeRay starts Ray in a login shell, which resets PATH.
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_CONSTRAINT=requirements.txt
RUN uv pip install --group stage --group tpu && uv pip install --no-deps .

FROM light AS full
RUN uv pip install '.[tpu]'

FROM python:3.12-slim-bookworm AS base
# KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
# Models, compiled programs and the default database all go under /cache.
ENV XDG_CACHE_HOME=/cache XDG_STATE_HOME=/cache/state RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
VOLUME /cache

FROM base AS stage
COPY --from=light /usr/local /usr/local

FROM base
COPY --from=full /usr/local /usr/local
EXPOSE 8000
ENTRYPOINT ["podline"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0", "--require-api-key"]
