"""The library as a wheel within a registered model: on PyPI, anyone could take the name icj."""

import hashlib
from base64 import urlsafe_b64encode
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from conformal.errors import InputError


def read_sources(packages: Iterable[str]) -> dict[str, bytes]:
    """The Python files of top-level packages or modules, by their path in a wheel."""
    sources = {}
    for package in packages:
        spec = None if package == "__main__" else find_spec(package)
        if spec is None or not (spec.origin or spec.submodule_search_locations):
            raise InputError(
                f"The model uses code from {package}, which a server cannot import. Move that code "
                "to a module, and fit again."
            )
        for root in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            for path in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
                sources[path.relative_to(root.parent).as_posix()] = path.read_bytes()
    return sources


def write_wheel(sources: dict[str, bytes], directory: Path) -> Path:
    """It declares no dependencies: the model's requirements pin those that it needs."""
    digest = hashlib.sha256(b"".join(sources.values())).hexdigest()
    # MLflow reuses an environment whose requirements are equal, so the name covers the code.
    version = f"{metadata.version('icj')}+sha{digest[:12]}"
    info = f"icj-{version}.dist-info"
    files = sources | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: icj\nVersion: {version}\n".encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = directory / f"icj-{version}-py3-none-any.whl"
    with ZipFile(path, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(ZipInfo(name), data, ZIP_DEFLATED)
    return path


def _hash(data: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
