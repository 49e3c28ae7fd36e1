"""What a run ran on: the code's version and the hardware."""

import json
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from tasks.engine.code_digest import ROOT


@cache
def provenance() -> dict[str, str]:
    libraries = ("torch", "scikit-learn", "numpy", "prefect", "mlflow")
    return {
        "version": metadata.version("icj"),
        "commit": _commit(),
        "hardware": _hardware(),
        "python": platform.python_version(),
        "libraries": ", ".join(f"{name} {metadata.version(name)}" for name in libraries),
    }


@cache
def gpu_names() -> list[str]:
    return _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()


def get_user_commit(directory: Path) -> str:
    """Empty if `directory` is in no git repository."""
    return _output(
        "git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*", cwd=directory
    )


@cache
def get_package_versions() -> dict[str, str]:
    """Of every installed distribution. Directory names are far quicker to read than metadata."""
    names = (path.stem for entry in sys.path for path in Path(entry).glob("*.dist-info"))
    return dict(sorted(name.partition("-")[::2] for name in names))


def _output(*command: str, cwd: Path = ROOT) -> str:
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    return "" if done.returncode else done.stdout.strip()


def _commit() -> str:
    if (ROOT / ".git").exists():
        return get_user_commit(ROOT)
    origin = json.loads(metadata.distribution("icj").read_text("direct_url.json") or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", ""))[:12]


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    return ", ".join([f"{psutil.cpu_count()} cores of {processor}", memory, *gpu_names()])
