"""Locating the external programs that tests check Lobule against."""

import os
import shutil

import pytest


def find_program(name):
    """Return the program's path. If it is missing, skip the test, or fail under LOBULE_REQUIRE_PROGRAMS."""
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return path
    return report_missing_program(name)


def report_missing_program(name):
    (pytest.fail if os.environ.get("LOBULE_REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not installed")
