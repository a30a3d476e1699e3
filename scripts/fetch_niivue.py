"""Vendor NiiVue's built bundle from npm: `python scripts/fetch_niivue.py 0.69.0`."""

import gzip
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = "@niivue/niivue"
OUTPUT_DIRECTORY = Path(__file__).parents[1] / "src/lobule/report/assets/niivue"


def read_license_notice(modules: Path, name: str) -> str:
    """Return the license of the package `name`, which is built into the bundle."""
    license_id = json.loads((modules / name / "package.json").read_bytes())["license"]
    texts = [path.read_text("utf-8") for path in (modules / name).iterdir() if "licen" in path.name.lower()]
    return "\n\n".join([f"{name} ({license_id})", *texts]).strip()


def main(version: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory]
        subprocess.run([*install, f"{PACKAGE}@{version}"], check=True)
        modules = Path(directory, "node_modules")
        bundle = (modules / PACKAGE / "dist/niivue.umd.js").read_bytes()
        inputs = json.loads((modules / PACKAGE / "dist/metafile-esm.json").read_bytes())["inputs"]
        paths = [path.rpartition("node_modules/")[2].split("/") for path in inputs if "node_modules/" in path]
        names = {"/".join(parts[: 2 if parts[0].startswith("@") else 1]) for parts in paths}
        notices = [read_license_notice(modules, name) for name in sorted(names)]
    (OUTPUT_DIRECTORY / "niivue.umd.js.gz").write_bytes(gzip.compress(bundle, mtime=0))
    # LICENSE is maintained separately, because the npm package does not contain it.
    header = (
        f"{PACKAGE} {version}, dist/niivue.umd.js, unchanged but for gzip\n"
        f"SHA-256 {hashlib.sha256(bundle).hexdigest()}\n"
        "It has the Roboto font (Apache-2.0) and the packages below built in."
    )
    (OUTPUT_DIRECTORY / "NOTICE").write_text("\n\n\n".join([header, *notices]) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
