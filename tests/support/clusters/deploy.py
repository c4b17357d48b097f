"""The files in deploy/."""

import json
import re
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[3] / "deploy"


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def alert_queries():
    [group] = yaml.safe_load((DEPLOY / "grafana/alerts.yaml").read_text())["groups"]
    return [rule["expr"] for rule in group["rules"]]


def dashboard_series():
    """The samples that the dashboard and the alerts query, named as on /metrics: with `_total` and so on."""
    return set(re.findall(r"\w+:\w+", " ".join(dashboard_queries() + alert_queries())))
