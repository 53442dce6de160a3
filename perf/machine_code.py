"""Say which of today's kernels have run on a card, by the hash of their machine code.

`machine_code.json` holds the hashes that each card has run in a passing job of `perf/gpu_check.sh`.
This command needs no GPU: it compiles the main jobs for those cards, and looks each kernel up.
Another version of Triton makes other machine code.
"""

import argparse
import hashlib
import json
import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RECORD = Path(__file__).with_name("machine_code.json")


def code_hash(binary: bytes) -> str:
    """The hash of the instructions in a cubin or hsaco. Its other sections hold line numbers."""
    (table,) = struct.unpack_from("<Q", binary, 0x28)  # both are 64-bit ELF files
    entry_size, count = struct.unpack_from("<HH", binary, 0x3A)
    digest, is_executable = hashlib.sha256(), 0x4
    for entry in range(table, table + count * entry_size, entry_size):
        flags, _, start, size = struct.unpack_from("<QQQQ", binary, entry + 8)
        if flags & is_executable:
            digest.update(binary[start : start + size])
    return digest.hexdigest()[:16]


def entry_for(name: str, binary: bytes) -> str:
    return f"{name.lstrip('_')} {code_hash(binary)}"


def note_loaded_kernels(path: Path) -> None:
    """From now on, append to this file each of our kernels that Triton loads for a launch."""
    import triton

    def note(module: Any, function: Any, name: str, files: dict[str, str], key: str) -> None:
        (binary,) = (x for file, x in files.items() if file.endswith((".cubin", ".hsaco")))
        if not name.startswith("triton_"):  # torch.compile's kernels have such names
            with path.open("a") as file:
                print(entry_for(name, Path(binary).read_bytes()), file=file)

    triton.knobs.runtime.kernel_load_end_hook.add(note)


def add(report: dict[str, Any], record: Path = RECORD) -> None:
    """Add the kernels of the passing jobs of a gpu_check.json to the record."""
    kernels = {entry for job in report["jobs"] if job["status"] == "ok" for entry in job["kernels"]}
    if report["rehearsal"] or not kernels:
        return
    machine, cards = report["machine"], json.loads(record.read_text())
    empty = {"target": machine["target"], "runs": [], "kernels": []}
    card = cards.setdefault(machine["device"], empty)
    run = f"commit {machine['commit']}, Triton {machine['versions']['triton']}"
    card["runs"] = sorted({*card["runs"], run})
    card["kernels"] = sorted({*card["kernels"], *kernels})
    record.write_text(json.dumps(cards, indent=1) + "\n")


def todays_kernels(target: str) -> dict[str, set[str]]:
    """The entries for training, validating and sampling in each of the main jobs."""
    from tests.kernels_triton import compile_jobs

    return {
        job: {entry_for(x.kernel.name, x.kernel.kernel) for x in compile_jobs.main_job(target, job)}
        for job in compile_jobs.MAIN_JOBS
    }


def _by_name(entries: Iterable[str]) -> str:
    counts: dict[str, int] = defaultdict(int)
    for entry in sorted(entries):
        counts[entry.split()[0]] += 1
    return ", ".join(name if n == 1 else f"{name} ({n})" for name, n in counts.items()) or "none"


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.machine_code", description=__doc__)
    parser.add_argument("--add", type=Path, help="first add a gpu_check.json from another machine")
    if (report := parser.parse_args().add) is not None:
        add(json.loads(report.read_text()))

    from kernels_triton._tuning.stand_in import TARGETS

    for name, card in json.loads(RECORD.read_text()).items():
        print(f"{name} ({card['target']}), at {'; '.join(card['runs'])}")
        if card["target"] not in TARGETS:
            print("  Add its target to kernels_triton/_tuning/stand_in.py, to compile for it.")
            continue
        for job, entries in todays_kernels(card["target"]).items():
            have_run = entries.intersection(card["kernels"])
            print(f"  {job}: {len(have_run)} of {len(entries)} compiled kernels have run")
            print(f"    not yet: {_by_name(entries - have_run)}")


if __name__ == "__main__":
    main()
