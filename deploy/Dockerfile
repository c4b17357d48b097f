# From the root of the checkout:  docker build -f deploy/Dockerfile -t podline .

# This image has the C++ compiler that the native CPU kernels need.
FROM python:3.12-bookworm AS build
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /src
COPY README.md pyproject.toml requirements.txt setup.py ./
COPY cluster cluster
COPY kernels kernels
COPY runner runner
COPY workers workers
# Into the system's Python: KubeRay starts Ray in a login shell, which resets PATH.
RUN uv pip install --system --no-cache --compile-bytecode --constraints requirements.txt '.[tpu]'

FROM python:3.12-slim-bookworm
# KubeRay's probes use wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local /usr/local
# Models and compiled programs both go under /cache.
ENV XDG_CACHE_HOME=/cache RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["podline"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
