"""Measurements. Each module is a command: python -m benchmarks.NAME --help"""

import os

# They measure the CPU. Left alone, JAX would start libtpu, which asks the cloud's metadata service.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
