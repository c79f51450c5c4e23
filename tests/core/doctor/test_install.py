"""Packages that do not belong together, other people's apex, and the commands that cure them."""

import importlib
import json
import shlex
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

import halfstep
from halfstep.core.doctor import _commands
from halfstep.core.doctor._apex import check_apex
from halfstep.core.doctor._install import check_install
from halfstep.core.doctor._report import guarded

VERSION = halfstep.__version__
NVIDIA_APEX = {"apex/__init__.py": "raise SystemExit", "apex/multi_tensor_apply/__init__.py": ""}
PYPI_APEX = {
    "apex/__init__.py": "from pyramid.session import UnencryptedCookieSessionFactoryConfig"
}
OUR_APEX = {"apex/__init__.py": '"""The names of NVIDIA Apex, on top of halfstep."""'}


def install(site, name, version, files=(), source=None):
    record = f"{name.replace('-', '_')}-{version}.dist-info"
    files = {**dict(files), f"{record}/METADATA": f"Name: {name}\nVersion: {version}\n"}
    if source:
        files[f"{record}/direct_url.json"] = json.dumps(source)
    write(site, files)


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def only_core(monkeypatch, site, tmp_path):
    """Hides everything installed but the standard library. The working folder comes first."""
    install(site, "halfstep-core", VERSION, {"halfstep/__init__.py": "", "pip/__init__.py": ""})
    library = [entry for entry in sys.path if entry.startswith(sys.base_prefix)]
    library = [entry for entry in library if "-packages" not in entry]
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(site), *library])
    monkeypatch.setattr(halfstep, "__file__", str(site / "halfstep/__init__.py"))
    for name in ("apex", "pip"):
        monkeypatch.delitem(sys.modules, name, raising=False)


def findings():
    return {finding.topic: finding for finding in check_install()}


def test_a_missing_package_is_a_note_that_names_its_extra(site):
    install(site, "halfstep-amp", f"{VERSION}+local", {"halfstep/amp/__init__.py": ""})
    found = findings()
    assert found["halfstep.amp"].status == "ok"
    assert found["halfstep.optimizers"].status == "note"
    assert "install '.[adam]'" in found["halfstep.optimizers"].fix


def test_a_sibling_of_another_version(site):
    install(site, "halfstep-amp", "0.0.1", {"halfstep/amp/__init__.py": ""})
    finding = findings()["halfstep.amp"]
    assert (finding.status, finding.detail) == (
        "problem",
        f"version 0.0.1 does not match core's {VERSION}",
    )
    assert "uninstall --yes halfstep halfstep-core halfstep-amp && " in finding.fix
    assert "install '.[amp]'" in finding.fix


def test_a_sibling_in_another_folder(tmp_path):
    install(tmp_path, "halfstep-amp", VERSION, {"halfstep/amp/__init__.py": ""})
    finding = findings()["halfstep.amp"]
    assert finding.status == "problem"
    assert "not with core's" in finding.detail


def test_an_install_that_was_cut_short(site):
    (site / f"halfstep_amp-{VERSION}.dist-info").mkdir()
    write(site, {f"halfstep-{VERSION}.dist-info/direct_url.json": "{"})
    assert findings()["halfstep.amp"].status == "problem"


def test_a_plain_install_over_an_editable_one(site, tmp_path):
    source = {"url": tmp_path.as_uri(), "dir_info": {"editable": True}}
    install(site, "halfstep", VERSION, source=source)
    finding = findings()["halfstep"]
    assert finding.status == "problem"
    assert shlex.split(finding.fix)[-2:] == ["--editable", str(tmp_path)]


def test_a_check_that_raises_becomes_a_finding():
    (finding,) = guarded("topic", lambda: [1 / 0])
    assert (finding.status, finding.topic) == ("problem", "topic")
    assert "ZeroDivisionError" in finding.detail


def test_cures_go_back_to_where_halfstep_came_from(site, tmp_path):
    folder = tmp_path / "it's $(here)"
    write(folder, {"halfstep.whl": ""})
    wheel = folder / "halfstep.whl"
    for source, arguments in [
        ({"url": folder.as_uri(), "dir_info": {}}, [f"{folder}[amp]"]),
        (
            {"url": wheel.as_uri(), "archive_info": {}},
            ["--find-links", str(folder), f"{wheel}[amp]"],
        ),
        (
            {"url": "ssh://git@host/h", "vcs_info": {"commit_id": "abc"}},
            ["halfstep[amp] @ git+ssh://git@host/h@abc"],
        ),
        ({"url": (folder / "gone").as_uri(), "dir_info": {}}, [".[amp]"]),
    ]:
        install(site, "halfstep", VERSION, source=source)
        words = shlex.split(_commands.install_extras(["amp"]), comments=True)
        assert words == [sys.executable, "-m", "pip", "install", *arguments]


def test_cures_use_uv_where_there_is_no_pip(site):
    (site / "pip").rename(site / "gone")
    words = shlex.split(_commands.pip("uninstall", "apex"))
    assert words == ["uv", "pip", "uninstall", "--python", sys.executable, "apex"]


@pytest.mark.parametrize(
    ("files", "version", "provider", "status"),
    [
        (OUR_APEX, f"0.1+halfstep.{VERSION}", "halfstep", "ok"),
        (NVIDIA_APEX, "0.1", "nvidia", "note"),
        (PYPI_APEX, "0.9.10.dev0", "unrelated", "problem"),
    ],
)
def test_whose_apex(site, files, version, provider, status):
    install(site, "apex", version, files)
    (finding,) = check_apex()
    assert (finding.facts["provider"], finding.status) == (provider, status)
    assert status == "ok" or "uninstall --yes apex" in finding.fix


def test_a_clone_of_apex_in_the_working_folder_is_not_an_install(tmp_path):
    write(tmp_path / "apex", NVIDIA_APEX)
    (finding,) = check_apex()
    assert (finding.facts["provider"], finding.status) == (None, "ok")


def test_a_real_apex_installed_ahead_of_ours(site, tmp_path):
    install(site, "apex", f"0.1+halfstep.{VERSION}", OUR_APEX)
    install(tmp_path, "apex", "0.1", NVIDIA_APEX)
    (finding,) = check_apex()
    assert finding.status == "problem"
    assert f"hides halfstep's in {site}" in finding.detail


@pytest.mark.parametrize(
    "files", [NVIDIA_APEX, {"apex.py": ""}, {f"amp_C{EXTENSION_SUFFIXES[0]}": ""}]
)
def test_the_cure_for_stray_files_that_hide_ours_works(site, tmp_path, files):
    install(site, "apex", f"0.1+halfstep.{VERSION}", OUR_APEX)
    write(tmp_path, files)
    (finding,) = check_apex()
    assert finding.status == "problem"
    subprocess.run(finding.fix, shell=True, check=True)
    importlib.invalidate_caches()
    assert [finding.status for finding in check_apex()] == ["ok"]
