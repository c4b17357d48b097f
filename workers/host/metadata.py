"""Google Cloud's metadata service, which tells a VM about itself."""

import os
import urllib.request
from functools import cache

HOST_VARIABLE = "GCE_METADATA_HOST"  # as Google's own libraries have it
_SECONDS = 5


@cache
def _direct() -> urllib.request.OpenerDirector:
    """Made once, since that loads every TLS certificate."""
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


def metadata_url(path: str) -> str:
    return f"http://{os.environ.get(HOST_VARIABLE) or 'metadata.google.internal'}/computeMetadata/v1/{path}"


def read_metadata(path: str) -> str:
    request = urllib.request.Request(metadata_url(path), headers={"Metadata-Flavor": "Google"})
    with _direct().open(request, timeout=_SECONDS) as response:
        return str(response.read().decode(errors="replace").strip())
