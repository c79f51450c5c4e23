"""What `make dist` builds. tools/install_matrix installs it."""

import email
import re
import tarfile
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.version import Version

from halfstep._packages import PACKAGES
from halfstep.core.doctor._examine import OLDEST_TORCH
from tools.install_matrix import rows
from tools.packaging.build_dist import build_dist, standalone
from tools.packaging.metadata_hook import ROOT, requirement_url

OPS = [name for name, package in PACKAGES.items() if package.floor == 2]
NAMES = {"halfstep", "halfstep-core", "apex", *(f"halfstep-{name}" for name in PACKAGES)}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build_dist(folder)
    return folder


@pytest.fixture(scope="module")
def wheels(dist):
    return {file.name.split("-")[0].replace("_", "-"): read(file) for file in dist.glob("*.whl")}


def read(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def metadata_of(files):
    (text,) = (text for name, text in files.items() if name.endswith(".dist-info/METADATA"))
    return email.message_from_bytes(text)


def requirements_of(files):
    return [Requirement(line) for line in metadata_of(files).get_all("Requires-Dist")]


def test_every_distribution_has_a_wheel_with_its_licence(wheels):
    assert set(wheels) == NAMES
    for files in wheels.values():
        assert any(name.endswith("licenses/LICENSE") for name in files)


def test_each_source_file_is_in_exactly_one_wheel(wheels):
    shipped = [name for files in wheels.values() for name in files if ".dist-info/" not in name]
    trees = [("halfstep/csrc/", ROOT / "csrc"), *(("", src) for src in ROOT.glob("packages/*/src"))]
    expected = [
        prefix + file.relative_to(tree).as_posix()
        for prefix, tree in trees
        for file in tree.rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    ]
    assert sorted(shipped) == sorted(expected)


@pytest.mark.parametrize("name", OPS)
def test_an_op_package_has_its_own_kernels_and_needs_only_core(wheels, name):
    files = wheels[f"halfstep-{name}"]
    own = (f"halfstep/{name}/", f"halfstep/csrc/{name}/", f"halfstep_{name}-")
    assert all(path.startswith(own) for path in files)
    assert any(path.endswith(".cu") for path in files)
    assert [requirement.name for requirement in requirements_of(files)] == ["halfstep-core"]


def test_no_public_index_can_meet_a_pin_on_a_sibling(wheels):
    pins = [pin for files in wheels.values() for pin in requirements_of(files) if pin.name in NAMES]
    assert {pin.name for pin in pins} == NAMES - {"halfstep"}
    for pin in pins:
        version = Version(metadata_of(wheels[pin.name])["Version"])
        assert version.local
        assert (str(pin.specifier), pin.url) == (f"=={version}", None)


def test_in_the_checkout_every_sibling_is_a_path():
    for project in [ROOT, *(file.parent for file in ROOT.glob("packages/*/pyproject.toml"))]:
        core = WheelBuilder(str(project)).metadata.core
        lines = [line for group in core.optional_dependencies.values() for line in group]
        for requirement in map(Requirement, [*core.dependencies, *lines]):
            if requirement.name in NAMES:
                assert requirement.url.startswith((ROOT / "packages").as_uri())


def installed_by(wheels, extra):
    requirements = requirements_of(wheels["halfstep"])
    return {r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": extra})}


def test_all_is_every_package_but_apex(wheels):
    assert installed_by(wheels, "all") == NAMES - {"halfstep", "apex"}


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ("norm", "normalization"),
        ("normalization", "normalization"),
        ("adam", "optimizers"),
        ("optimizers", "optimizers"),
        ("amp", "amp"),
        ("xentropy", "xentropy"),
    ],
)
def test_a_released_extra_keeps_its_meaning(wheels, extra, name):
    assert installed_by(wheels, extra) == {"halfstep-core", f"halfstep-{name}"}


def test_the_oldest_torch_declared_is_the_one_checked_and_run(wheels):
    assert list(map(str, requirements_of(wheels["halfstep-core"]))) == [f"torch>={OLDEST_TORCH}"]
    assert Version(rows.OLDEST_TORCH) == Version(OLDEST_TORCH)


def test_each_sdist_builds_the_same_wheel_by_itself(dist, tmp_path):
    for sdist in dist.glob("*.tar.gz"):
        with tarfile.open(sdist) as archive:
            for member in archive:
                (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
        builder = WheelBuilder(str(tmp_path / sdist.name.removesuffix(".tar.gz")))
        assert builder.metadata.build.build_backend == "hatchling.build"
        list(builder.build(directory=str(tmp_path), versions=["standard"]))
    built = {file.name: read(file) for file in tmp_path.glob("*.whl")}
    assert built == {file.name: read(file) for file in dist.glob("*.whl")}


def test_a_path_that_cannot_be_rewritten_is_refused():
    with pytest.raises(ValueError, match=re.escape('checkout: readme = "../../README.md"')):
        standalone('name = "halfstep-amp"\nreadme = "../../README.md"\n')


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ("https://me:token@example.com/h.git", "git+https://example.com/h.git"),
        ("https://token@example.com:8443/h.git", "git+https://example.com:8443/h.git"),
        ("git@example.com:team/h.git", "git+ssh://git@example.com/team/h.git"),
        ("ssh://git:secret@example.com/h.git", "git+ssh://git@example.com/h.git"),
        ("file:///a clone", "git+file://localhost/a%20clone"),
    ],
)
def test_git_urls_lose_their_credentials(origin, url):
    assert requirement_url(origin) == url
