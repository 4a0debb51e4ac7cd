"""Runs a profile of `.config/nextest.toml`, checks its filter, and lists the tests that skipped themselves.

Usage: nextest.py PROFILE CARGO_FLAGS... [-- NEXTEST_FLAGS...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def describe_build(cargo_flags: list[str], folder: Path) -> list[str]:
    """Builds the tests, and gives the flags with which nextest finds them without asking Cargo again."""
    binaries, packages = folder / "binaries.json", folder / "packages.json"
    binaries.write_text(cargo("nextest", "list", *cargo_flags, "--list-type=binaries-only", "-Tjson"))
    packages.write_text(cargo("metadata", "--format-version=1", "--no-deps"))
    return [f"--binaries-metadata={binaries}", f"--cargo-metadata={packages}"]


def empty_parts(profile: str, build: list[str]) -> list[str]:
    """The lines of the profile's filter that match no test."""
    config = tomllib.loads(Path(".config/nextest.toml").read_text())
    parts = [line.removeprefix("| ") for line in config["profile"][profile]["default-filter"].splitlines()]
    listing = ["nextest", "list", *build, "--run-ignored=all", "--filterset"]
    return [part for part in parts if not cargo(*listing, part).strip()]


def main() -> int:
    profile, *flags = sys.argv[1:]
    split = flags.index("--") if "--" in flags else len(flags)
    with tempfile.TemporaryDirectory() as folder:
        build = describe_build(flags[:split], Path(folder))
        if parts := empty_parts(profile, build):
            sys.exit(f"in the profile `{profile}`, no test matches: {'; '.join(parts)}")
        run = ["cargo", "nextest", "run", *build, f"--profile={profile}", *flags[split + 1 :]]
        status = subprocess.run(run, check=False).returncode
    for report in Path("target/nextest", profile).glob("junit.xml"):
        for line in sorted(set(re.findall(r"SKIPPED .*", report.read_text()))):
            print(line)
    return status


if __name__ == "__main__":
    sys.exit(main())
