"""Installing as users do: outside the checkout, into an empty environment. Run by `make test-install`."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.manual import BLOCKS
from tests.pythons import PythonUnavailable, find_python
from tests.support import ROOT, require, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST = [requirement.replace(">=", "==") for requirement in DEPENDENCIES]
KERNEL_SUFFIXES = (".ptx", ".spv", ".cu", ".cl")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        pytest.fail(f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}", False)
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that edits are tested before they are committed."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        unavailable("the install tests need git and a clone of the project")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *settings, "commit", "--message", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which is thereby tested too."""
    require("build.__main__")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


def install(folder, version, *requirements):
    """Make an environment that has only us, NumPy and attrs, and return its `bin` folder."""
    scripts = folder / "venv" / "bin"
    try:
        python = find_python(version)
    except PythonUnavailable as reason:
        unavailable(str(reason))
    run(python, "-m", "venv", scripts.parent, cwd=folder)
    run(scripts / "pip", "install", *requirements, cwd=folder)
    listed = json.loads(run(scripts / "pip", "list", "--format=json", cwd=folder))
    names = {package["name"].replace("_", "-") for package in listed}
    assert names - {"pip", "setuptools"} == {"dnnl-mem", "numpy", "attrs"}
    location = run(scripts / "python", "-c", "import dnnl_mem; print(dnnl_mem.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(scripts.parent)
    return scripts


def test_the_wheel_holds_the_whole_package_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    package = set(run("git", "ls-files", "dnnl_mem", cwd=repository).splitlines())
    package -= {name for name in package if name.endswith("/kernels.mk")}
    assert {name for name in names if ".dist-info/" not in name} == package
    # From the working tree, so that a kernel which git ignores is missed too.
    kernels = [path for suffix in KERNEL_SUFFIXES for path in ROOT.glob(f"dnnl_mem/**/*{suffix}")]
    assert {str(path.relative_to(ROOT)) for path in kernels} <= names
    assert "dnnl_mem/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


def test_a_git_url_installs_and_checks_itself(repository, tmp_path):
    scripts = install(tmp_path, "3.11", f"git+{repository.as_uri()}")
    assert "cpu" in run(scripts / "dnnl-mem", "check", "cpu", cwd=tmp_path)
    assert "sim" in run(scripts / "python", "-m", "dnnl_mem", "check", "sim", cwd=tmp_path)


@pytest.mark.parametrize(("version", "pins"), [("3.11", OLDEST), ("3.13", [])], ids=["oldest", "newest"])
def test_the_wheel_installs_checks_itself_and_conforms(repository, wheel, tmp_path, version, pins):
    scripts = install(tmp_path, version, wheel, *pins)
    assert run(scripts / "dnnl-mem", "check", cwd=tmp_path)
    run(scripts / "python", repository / "examples/demo.py", cwd=tmp_path)
    for block in BLOCKS:
        if not block.packages:
            (tmp_path / block.name).mkdir()
            (tmp_path / block.name / "block.py").write_text(block.code)
            run(scripts / "python", "block.py", cwd=tmp_path / block.name)

    run(scripts / "pip", "install", f"{wheel}[test]", *pins, cwd=tmp_path)
    # With no source beside them, the tests can only import what was installed.
    suite = tmp_path / "suite"
    shutil.copytree(repository, suite, ignore=shutil.ignore_patterns("dnnl_mem", "*.egg-info", ".git"))
    run(scripts / "python", "-m", "pytest", "-q", "tests/conformance", "-m", "not frameworks", cwd=suite)
