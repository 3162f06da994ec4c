"""Adds the definitions of Ultralytics' wheels to the shipped hashes: python .ci/hashes.py WHEEL...

Fetch a release with `pip download --no-deps ultralytics==VERSION`.
"""

import sys
import zipfile
from pathlib import Path

from yolotune.inputs.definitions import definitions

HASHES = Path(__file__).parents[1] / "src" / "yolotune" / "inputs" / "upstream.txt"

sources = set()
for wheel in map(zipfile.ZipFile, sys.argv[1:]):
    sources |= {wheel.read(name) for name in wheel.namelist() if name.startswith("ultralytics/") and name[-3:] == ".py"}
hashes = {each.hash for source in sources for each in definitions(source)} | set(HASHES.read_text().split())
HASHES.write_text("".join(f"{each}\n" for each in sorted(hashes)))
