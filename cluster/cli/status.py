"""`podline status`: a running server's /cluster, for people."""

import json
import os
import urllib.error
import urllib.request

from podline.runner.errors import SetupError


def show_status(url: str, api_key: str | None) -> int:
    """The exit code is 0 if the server is healthy."""
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    key = api_key or os.environ.get("VLLM_API_KEY")
    request = urllib.request.Request(
        f"{url}/cluster", headers={"Authorization": f"Bearer {key}"} if key else {}
    )
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            cluster = json.load(response)
    except urllib.error.HTTPError as error:
        hint = " Give --api-key." if error.code == 401 else ""
        raise SetupError(f"{url}/cluster answered {error.code} {error.reason}.{hint}") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"No Podline server answers at {url}: {getattr(error, 'reason', error)}") from None

    print(f"{cluster['model']} at {url} is {'healthy' if cluster['healthy'] else 'not healthy'}")
    for replica in cluster["replicas"]:
        load = (
            f"{replica['running']} running, {replica['waiting']} waiting, KV {replica['kv_usage']:.0%} full"
        )
        detail = load if replica["state"] in ("ready", "draining") else replica["detail"]
        print(f"  {replica['id']} ({replica['role']}) {replica['state']}: {detail}")
        if replica["weights_version"]:
            print(f"    weights: version {replica['weights_version']}")
        if replica["adapters"]:
            print(f"    adapters: {', '.join(replica['adapters'])}")
        for name, cause in replica["adapter_errors"].items():
            print(f"    lacks the adapter {name}: {cause}")
        for stage in replica["stages"]:
            first, end = stage["layers"]
            hosts = (f"pid {h['pid']} on {h['node']} ({' '.join(h['devices'])})" for h in stage["hosts"])
            print(f"    layers {first}-{end - 1}  {', '.join(hosts)}")
    return 0 if cluster["healthy"] else 1
