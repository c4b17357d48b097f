"""`podline selftest`, on the CPU's devices."""

from functools import partial

import pytest

from podline.cluster.cli.main import main
from podline.cluster.selftest.checks import Check, check_attention, run_checks
from podline.kernels.attention import plain


def test_selftest_checks_and_times_the_kernels(capsys):
    assert main(["selftest"]) == 0
    report = capsys.readouterr().out
    assert "ok     pallas attention, interpreted" in report
    assert "arrived bit for bit" in report
    assert report.count(" bound\n") == 4


def forgets_to_store(queries, keys, values, pages, rows, scale):
    return plain.attend(queries, keys, values, pages, rows, scale=scale)[0], pages


def gives_nan(queries, keys, values, pages, rows, scale):
    return queries * float("nan"), pages


@pytest.mark.parametrize("kernel", [forgets_to_store, gives_nan])
def test_a_faulty_kernel_fails(kernel, capsys):
    assert run_checks([Check("attention", partial(check_attention, kernel, 64, "bfloat16"))]) == 1
    assert "FAILED attention: off by" in capsys.readouterr().out
