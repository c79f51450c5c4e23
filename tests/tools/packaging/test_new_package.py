"""A new package needs a folder and one line. These tests add one to a copy of the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tools.packaging.link_tree import ROOT

pytestmark = pytest.mark.extended

LINE = '    "widgets": Package(floor=3, extras=("gadgets", "widgets")),\n'
PYPROJECT = """
[build-system]
requires = ["hatchling>=1.27"]
build-backend = "hatchling.build"

[project]
name = "halfstep-widgets"
dynamic = ["version"]
dependencies = ["halfstep-amp @ {root:parent:uri}/amp"]

[tool.hatch.metadata]
allow-direct-references = true
hooks.custom.path = "../../tools/packaging/metadata_hook.py"

[tool.hatch.build.targets.wheel]
packages = ["src/halfstep"]
"""
SELF_TEST = """
from halfstep.core.doctor.self_testing import both_passes, fp16_values

def run(device):
    return both_passes(lambda x: x + x, lambda x: 2 * x, [fp16_values(device, 8)])
"""


def python(*arguments, cwd, path=""):
    variables = {"PYTHONPATH": str(path), "HALFSTEP_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *arguments]
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("csrc", "packages", "tools"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)

    source = copy / "packages/widgets/src/halfstep/widgets"
    source.mkdir(parents=True)
    (source / "__init__.py").touch()
    (source / "self_test.py").write_text(SELF_TEST)
    (copy / "packages/widgets/pyproject.toml").write_text(PYPROJECT)
    listing = copy / "packages/core/src/halfstep/_packages.py"
    listing.write_text(listing.read_text().replace("PACKAGES = {\n", "PACKAGES = {\n" + LINE))
    return copy


@pytest.fixture(scope="module")
def dist(checkout):
    python("tools/packaging/build_dist.py", cwd=checkout)
    return checkout / "dist"


def unpack(wheels, site):
    """Install these wheels, and return the root project's metadata if they hold it."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return next(iter(metadata.distributions(name="halfstep", path=[str(site)])), None)


def build_root(checkout, function, folder):
    """Call the build backend as an installer does."""
    script = f"import build_backend, sys; build_backend.{function}(sys.argv[1])"
    python("-c", script, folder, cwd=checkout, path=checkout / "tools/packaging")
    return unpack(folder.glob("*.whl"), folder / "site")


def extras_that_bring_it(root):
    needs = [r for r in map(Requirement, root.requires) if r.name == "halfstep-widgets"]
    extras = root.metadata.get_all("Provides-Extra")
    return {extra for extra in extras for r in needs if r.marker.evaluate({"extra": extra})}


def test_it_has_its_extras_in_the_checkout_and_in_the_wheels(checkout, dist, tmp_path):
    from_checkout = build_root(checkout, "build_wheel", tmp_path)
    from_dist = unpack(dist.glob("halfstep-*.whl"), tmp_path / "dist")
    for root in (from_checkout, from_dist):
        assert extras_that_bring_it(root) == {"gadgets", "widgets", "all", "examples", "dev"}
    assert (checkout / "packages/widgets").as_uri() in str(from_checkout.requires)


def test_an_editable_install_links_it_and_installs_no_copy(checkout, tmp_path):
    root = build_root(checkout, "build_editable", tmp_path)
    assert {"gadgets", "widgets", "all", "dev"} < set(root.metadata.get_all("Provides-Extra"))
    assert [line for line in root.requires if line.startswith(("halfstep", "apex"))] == []
    assert (checkout / "build/editable/halfstep/widgets/__init__.py").exists()


def test_the_install_matrix_has_a_row_for_each_of_its_extras(checkout):
    script = (
        "from tools.install_matrix.rows import ROWS\n"
        "for row in ('gadgets', 'widgets'): print(*sorted(ROWS[row].keywords['packages']))"
    )
    assert python("-c", script, cwd=checkout).splitlines() == ["amp widgets"] * 2


def install(dist, site, *names):
    """The root project too, or the doctor would find the record of the editable install."""
    for name in ("halfstep", "halfstep_core", *names):
        unpack(dist.glob(f"{name}-*.whl"), site)


def doctor(site):
    report = json.loads(python("-m", "halfstep", "doctor", "--json", cwd=site, path=site))
    return {finding["topic"]: finding for finding in report["findings"]}


def test_when_it_is_missing_the_import_and_the_doctor_name_its_extra(dist, tmp_path):
    install(dist, tmp_path)
    script = "try: import halfstep.widgets\nexcept ImportError as error: print(error)"
    assert 'pip install ".[gadgets]"' in python("-c", script, cwd=tmp_path)
    finding = doctor(tmp_path)["halfstep.widgets"]
    assert (finding["status"], finding["detail"]) == ("note", "not installed")
    assert "[gadgets]" in finding["cure"]


def test_the_doctor_runs_its_self_test_or_notes_that_it_has_none(dist, tmp_path):
    install(dist, tmp_path, "halfstep_widgets")
    assert doctor(tmp_path)["widgets on cpu"]["facts"] == {"backend": "torch", "passed": True}
    (tmp_path / "halfstep/widgets/self_test.py").unlink()
    finding = doctor(tmp_path)["widgets on cpu"]
    assert (finding["status"], finding["detail"]) == ("note", "imports, but has no self-test")
