"""Runs this checkout with another system's Python, on x86-64 Debian 12: aarch64's under QEMU, or Windows's under Wine.

    python tools/run_elsewhere.py arm FOLDER -m castref.generate --prompt "The Moon is"
    python tools/run_elsewhere.py windows FOLDER -m pytest -q tests/engine

The first use puts that Python and the extra `test` into the folder. Windows needs Debian's wine64 and binutils, and
micromamba. QEMU_CPU is neoverse-n1 by default, and max has i8mm. Neither shows speed, or ARM's weak memory order.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = [CHECKOUT, CHECKOUT / "engine", CHECKOUT / "gpu"]
VERSION = "3.11"
WINE = Path("/usr/lib/wine/wine64")
# These describe the host, and would mislead the guest.
HOST_VARIABLES = ("LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")


def run(*words: object, **options: object) -> None:
    subprocess.run(list(map(str, words)), check=True, stdout=sys.stderr, **options)


def once(folder: Path, name: str, step: Callable[[], None]) -> None:
    if not (mark := folder / f"{name}.done").exists():
        step()
        mark.touch()


def requirements(extra: str | None) -> Iterator[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    for each in project["optional-dependencies"][extra] if extra else project["dependencies"]:
        if each.startswith("castref["):
            yield from (inner for name in each[len("castref[") : -1].split(",") for inner in requirements(name))
        else:
            yield each


def install_wheels(folder: Path, platforms: list[str], *more: str) -> None:
    options = ["--quiet", "--upgrade", "--only-binary=:all:", f"--python-version={VERSION}", f"--target={folder}"]
    options += [f"--platform={name}" for name in platforms]
    run(sys.executable, "-m", "pip", "install", *options, *requirements(None), *requirements("test"), *more)


def unpack_debian(architecture: str, packages: list[str], root: Path) -> None:
    """Unpack packages and what they need, with a database of apt's that knows of nothing installed."""
    with tempfile.TemporaryDirectory() as state:
        for name in ("lists/partial", "archives/partial"):
            Path(state, name).mkdir(parents=True)
        settings = {"Dir::State": state, "Dir::Cache": state, "Dir::State::status": os.devnull}
        settings |= {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": "root",
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *packages)
        for archive in Path(state).glob("archives/*.deb"):
            run("dpkg-deb", "--extract", archive, root)


def on_arm(folder: Path, environment: dict[str, str]) -> list[str]:
    root, tools, python = folder / "root", folder / "host", folder / "python"

    def unpack() -> None:
        unpack_debian("amd64", ["qemu-user-static"], tools)
        unpack_debian("arm64", [f"python{VERSION}", "libstdc++6", "libgomp1"], root)
        run(sys.executable, "-m", "compileall", "-q", root / f"usr/lib/python{VERSION}")

    once(folder, "debian", unpack)
    platforms = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(24, 37))]
    once(folder, "wheels", lambda: install_wheels(folder / "site", platforms))
    # QEMU would show the host's /proc/cpuinfo. This one names no processor, so LLVM knows only ARM's baseline.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("processor\t: 0\nFeatures\t: fp asimd\n")
    # The guest takes this script for its own executable, and so can start itself again.
    emulator = [tools / "usr/bin/qemu-aarch64-static", "-L", root, "-0", python, "-E", f"PYTHONHOME={root}/usr"]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [*emulator, root / f"usr/bin/python{VERSION}"]))} "$@"\n')
    python.chmod(0o755)
    environment.setdefault("QEMU_CPU", "neoverse-n1")
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*PACKAGES, folder / "site"]))
    environment["NUMBA_CACHE_DIR"] = str(folder / "kernels")
    return [str(python)]


def on_windows(folder: Path, environment: dict[str, str]) -> list[str]:
    if missing := [str(program) for program in (WINE, "micromamba", "ld") if not shutil.which(program)]:
        sys.exit(f"error: there is no {missing[0]}; install wine64, micromamba and binutils")
    python = folder / "python"
    environment |= {"WINEPREFIX": str(folder / "prefix"), "WINEDEBUG": "-all"}
    environment["WINESERVER"] = str(WINE.with_name("wineserver64"))
    # Wine 8's C library lacks functions that NumPy calls, so Python's own is taken. The rest would open windows.
    environment["WINEDLLOVERRIDES"] = "ucrtbase=n,b;mscoree=;mshtml=;winemenubuilder.exe=;winedbg.exe="

    def install() -> None:
        place = ["--root-prefix", folder / "packages", "--prefix", python, "--platform", "win-64"]
        run("micromamba", "create", "--quiet", "--yes", *place, "--channel", "conda-forge", f"python={VERSION}")
        # Rust's standard library wants this DLL for random bytes, and Wine 8 has the same function in another.
        (exports := folder / "exports.def").write_text("EXPORTS ProcessPrng = advapi32.SystemFunction036\n")
        run("ld", "-m", "i386pep", "--shared", "--entry=0", exports, "-o", python / "bcryptprimitives.dll")
        run(WINE, "winecfg", "-v", "win10", env=environment)

    once(folder, "python", install)
    once(folder, "wheels", lambda: install_wheels(folder / "site", ["win_amd64"], "colorama"))  # pip's markers are ours

    def listed(*paths: Path) -> str:
        return ";".join(f"Z:{path}" for path in paths)

    environment |= {"WINEPATH": listed(python, python / "Library/bin"), "NUMBA_CACHE_DIR": listed(folder / "kernels")}
    environment["PYTHONPATH"] = listed(*PACKAGES, folder / "site")
    # Under Wine 8, Python does not start if a standard stream is a plain file.
    piped = 'set -o pipefail; { "$@" 2> >(cat >&2) < <(cat) | cat; }'
    return ["bash", "-c", piped, "bash", str(WINE), str(python / "python.exe")]


SYSTEMS = {"arm": on_arm, "windows": on_windows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for that Python")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in HOST_VARIABLES}
    command = SYSTEMS[given.system](given.folder.resolve(), environment) + given.arguments
    os.execvpe(command[0], command, environment | {"PYTHONNOUSERSITE": "1"})


if __name__ == "__main__":
    main()
