"""Writes `finished.tar.xz` for 0e743ff or 8ebc158, by finishing their stored runs with that commit's code:

git worktree add ../release COMMIT
.venv/bin/python -m tests.releases.record_finished ../release COMMIT
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.releases.record import COMMANDS, recipe
from tests.releases.record_third import write_archive

if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    stored = Path(__file__).parent / "stored" / sys.argv[2]
    runs = json.loads((stored / "runs.json").read_text())
    work = Path(tempfile.mkdtemp())
    with tarfile.open(stored / "half_finished.tar.xz") as archive:
        archive.extractall(work, filter="data")
    for name in COMMANDS:
        shutil.copy(checkout / "recipes" / f"{name}.py", work)
        recipe(checkout, name, f"{runs[name]['flags']} --keep_checkpoints 1", work)
    write_archive(stored / "finished.tar.xz", work, [work / runs[name]["folder"] for name in COMMANDS])
