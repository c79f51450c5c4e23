"""The ``halfstep`` command."""

import argparse
import io
import sys

from halfstep._version import __version__
from halfstep.core.doctor import diagnose
from halfstep.core.doctor._report import as_json, as_text, is_healthy


def main() -> int:
    parser = argparse.ArgumentParser(
        "halfstep", description="Mixed-precision training for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"halfstep {__version__}")
    summary = "check the install, say what each op will run on, and suggest a fix for each problem"
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser(
        "doctor", help=summary, description=summary, epilog="The exit status is 1 for a problem."
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()

    try:
        findings = diagnose()
    except KeyboardInterrupt:
        return 130
    if isinstance(sys.stdout, io.TextIOWrapper):  # a path may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    print(as_json(findings) if arguments.json else as_text(findings))
    return 0 if is_healthy(findings) else 1


if __name__ == "__main__":
    sys.exit(main())
