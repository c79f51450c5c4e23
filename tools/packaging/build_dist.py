"""Builds every wheel and sdist, with the kernel sources inside and no link to the checkout.

python tools/packaging/build_dist.py [--output FOLDER]
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tools.packaging.metadata_hook import ROOT, package_extras, version_of


def local_version(name: str) -> str:
    """A version that no public index accepts, so that a pin can only match these files."""
    version = version_of(name)
    return version if "+" in version else f"{version}+local"


def standalone(pyproject: str) -> str:
    """Rewrite a pyproject.toml to need nothing outside its own folder."""
    name = re.findall(r'^name = "(.+?)"', pyproject, re.MULTILINE)[0]
    # The copy has no metadata hook, so write out the extras and the version that it would give.
    extras = [f"{extra} = {json.dumps(needs)}" for extra, needs in package_extras().items()]
    table = "\n".join(["[project.optional-dependencies]", *extras])
    text = pyproject.replace("[tool.hatch.metadata.hooks.custom.extras]", table)
    text = re.sub(r"^dynamic = .*", f'version = "{local_version(name)}"', text, flags=re.MULTILINE)
    text = re.sub(
        r'"([\w-]+) @ \{root[^"]+"', lambda pin: f'"{pin[1]}=={local_version(pin[1])}"', text
    )
    text = re.sub(
        r"build-backend = .*\nbackend-path = .*", 'build-backend = "hatchling.build"', text
    )
    text = re.sub(r"^\[tool\.(hatch\.metadata|uv)\].*\n(.+\n)*\n?", "", text, flags=re.MULTILINE)
    text = text.replace('"../../csrc/', '"csrc/')
    if leftover := re.search(r'.*(@ \{root|"\.\./).*', text):
        raise ValueError(f"{name} would still depend on the checkout: {leftover[0]}")
    return text


def stage(project: Path, copy: Path) -> None:
    """Gather what one distribution is made of."""
    pyproject = (project / "pyproject.toml").read_text(encoding="utf-8")
    folders = {share: ROOT / share for share in re.findall(r'"\.\./\.\./(csrc/\w+)"', pyproject)}
    copy.mkdir()
    if project == ROOT:
        shutil.copy(ROOT / "README.md", copy)
    else:
        folders["src"] = project / "src"
    for name, source in folders.items():
        shutil.copytree(source, copy / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    shutil.copy(ROOT / "LICENSE", copy)
    (copy / "pyproject.toml").write_text(standalone(pyproject), encoding="utf-8")


def build_dist(output: Path) -> list[Path]:
    """Build aside first, so that a failure leaves ``output`` as it was."""
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "built")
        for pyproject in [ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")]:
            copy = Path(tempfile.mkdtemp(dir=scratch), "project")
            stage(pyproject.parent, copy)
            list(SdistBuilder(str(copy)).build(directory=str(built)))
            list(WheelBuilder(str(copy)).build(directory=str(built), versions=["standard"]))
        return [Path(shutil.copy(file, output)) for file in sorted(built.iterdir())]


def main() -> None:
    parser = argparse.ArgumentParser(description="Build every wheel and sdist.")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist")
    try:
        print(*build_dist(parser.parse_args().output), sep="\n")
    except OSError as error:
        sys.exit(f"build_dist.py: {error}")


if __name__ == "__main__":
    main()
