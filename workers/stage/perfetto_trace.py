"""A script that rewrites JAX's JSON trace as JAX would for Perfetto, which is without its metadata.

Parsing a large trace holds the GIL for seconds, so a stage can't do this in its own process.
"""

import gzip
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    (original,) = Path(sys.argv[1]).rglob("*.trace.json.gz")
    trace = json.loads(gzip.decompress(original.read_bytes()))
    trace.pop("metadata", None)
    original.with_name("perfetto_trace.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode(), 4))
    original.unlink()
