"""With `--require-setup`, a test fails where it would skip for want of something that CI sets up."""

import os
import platform
import re
import shutil

import pytest

# What a skip's reason says is missing, and whether `.ci/run` can have set that up on this machine.
# `../shared` is not among them, since a clone does not bring it.
SET_UP = {
    "could not import": True,
    "setup-vllm|vLLM is not set up": (platform.system(), platform.machine()) == ("Linux", "x86_64"),
    "setup-llama": bool(shutil.which("micromamba")),
    "setup-browser": bool(shutil.which("apt-get")) and os.geteuid() == 0,
}


def pytest_addoption(parser):
    parser.addoption("--require-setup", action="store_true", help=__doc__)


def fail_if_missing(report, config):
    if config.getoption("--require-setup") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if any(possible and re.search(words, reason) for words, possible in SET_UP.items()):
            report.outcome, report.longrepr = "failed", f"This should have been set up here. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_missing((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_missing((yield), collector.config)
