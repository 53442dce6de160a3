"""What each released manual showed: its blocks of code, and the flags that its text names.

`tests/test_docs.py` runs them. At a release, `python -m tests.released.manuals CHECKOUT N` writes
manuals_shown/release_N.json. Change one only together with an upgrade step in CHANGELOG.md.
"""

import json
import re
import sys
from pathlib import Path

from tests import flags_page

_FOLDER = Path(__file__).with_name("manuals_shown")


def pages_in(checkout):
    return [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]


def blocks_of(text):
    """Each block's language and code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def released():
    """By name, the newest first."""
    paths = sorted(_FOLDER.glob("*.json"), reverse=True)
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths}


def _store(checkout, number):
    texts = {page.stem: page.read_text(encoding="utf-8") for page in pages_in(checkout)}
    blocks = {
        name: [block for block in blocks_of(text) if block[0] in ("python", "sh", "toml")]
        for name, text in texts.items()
    }
    named = set(re.findall(r"--[a-z][\w-]*", " ".join(texts.values())))
    manual = {"blocks": blocks, "flags": sorted(named & flags_page.all_flags())}
    (_FOLDER / f"release_{number}.json").write_text(json.dumps(manual, indent=1) + "\n")


if __name__ == "__main__":
    _store(Path(sys.argv[1]), int(sys.argv[2]))
