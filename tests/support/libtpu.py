"""A pytest plugin: skips the tests that need libtpu's compiler where it is missing, and counts them."""

import pytest

from podline.workers.host.libtpu import has_libtpu

REASON = "needs libtpu's compiler, and libtpu is not installed"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("libtpu") and not has_libtpu():
            item.add_marker(pytest.mark.skip(REASON))


def pytest_terminal_summary(terminalreporter):
    if count := sum(REASON in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(
            f"{count} tests were skipped because libtpu is not installed. Nothing was compiled for a TPU: "
            "the same stages and kernels were only lowered."
        )
