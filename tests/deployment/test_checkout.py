"""A checkout on Windows, where git writes CRLF unless it is told otherwise."""

import shutil
import subprocess

import pytest


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_setup_script_runs_from_a_checkout_with_autocrlf(pytestconfig, tmp_path):
    origin, checkout, stubs = (tmp_path / name for name in ("origin", "checkout", "stubs"))
    for folder in (origin, stubs):
        folder.mkdir()
    for path in (pytestconfig.rootpath / "docker/setup.sh", *pytestconfig.rootpath.glob(".gitattributes")):
        shutil.copy(path, origin)
    for words in (["init", "-q"], ["add", "."], ["checkout-index", "-a", f"--prefix={checkout}/"]):
        subprocess.run(["git", "-c", "core.autocrlf=true", *words], cwd=origin, check=True)
    for command in ("fedopt", "mkdir", "chown", "chmod"):
        (stubs / command).write_text(f'#!/bin/sh\necho {command} "$@"\n')
        (stubs / command).chmod(0o700)
    environment = {"PATH": str(stubs), "CLIENTS": "a,b", "RUN": "first"}
    said = subprocess.check_output(["/bin/sh", checkout / "setup.sh"], env=environment)
    assert b"--clients a,b --out /credentials\nmkdir -p /runs/first\n" in said
