"""The files in deploy/."""

import json
import re
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"


def dashboard_series():
    """The samples that the dashboard queries, named as on /metrics: with `_total`, `_bucket` and so on."""
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    return set(re.findall(r"\w+:\w+", queries))
