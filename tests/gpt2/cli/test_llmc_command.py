"""`python -m gpt2.llmc`, and llm.c's recipe."""

import dataclasses
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from gpt2 import llmc, train
from gpt2._cli.llmc_flags import CUDA_FLAGS, PYTHON_FLAGS, translate
from gpt2._cli.parser import parse_training
from gpt2._settings import as_flags, given_in
from gpt2.errors import UserError
from tests.gpt2.builders import BYTES, SMALL, read_metrics, write_llmc, write_shard

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

CUDA = "-i train.bin -j val.bin -e model.bin -b 2 -t 8"


@pytest.fixture(autouse=True)
def _files(in_an_empty_folder):
    write_llmc(Path("model.bin"), model=BYTES)
    for name, count in (("train.bin", 200), ("val.bin", 100)):
        write_shard(Path(name), np.random.default_rng(count).integers(0, 257, count))


def _config(flags):
    return parse_training(as_flags(translate(flags.split())[0]))[0]


def test_it_runs_the_command_that_it_prints_and_writes_main_log(capsys):
    assert llmc.main(f"{CUDA} -d 32 -v 4 -u 2 -n 2 -o log -ge 1".split()) == 0
    printed = capsys.readouterr()
    assert "-ge has no effect" in printed.err
    command = shlex.split(printed.out.splitlines()[0])
    assert command[:3] == ["python", "-m", "gpt2.train"]
    assert train.main([*command[3:], "--out", "native"]) == 0
    loss, norm, val = (read_metrics(Path("native"), k) for k in ("loss", "grad_norm", "val_loss"))
    assert read_metrics(Path("log"), "loss") == loss
    assert len(loss) == 200 // 32

    lines = Path("log/main.log").read_text().splitlines()
    assert lines[:2] == [
        f"s:0 tel:{val[0]:.4f}",
        f"s:0 trl:{loss[1]:.4f} lr:0.000150 norm:{norm[1]:.2f}",
    ]
    assert [line[:7] for line in lines[4:]] == [
        "s:3 trl",
        "s:4 tel",
        "s:4 trl",
        "s:5 trl",
        "s:6 tel",
    ]
    shutil.rmtree("log/checkpoints/step_00000006")
    assert llmc.main(f"{CUDA} -d 32 -v 4 -u 2 -n 2 -o log -y 1".split()) == 0
    assert Path("log/main.log").read_text().splitlines() == lines


def test_the_python_scripts_flags_get_its_defaults_and_its_log():
    flags = "--input_bin=train.bin --model model.bin --sequence_length 32 --num_iterations 2"
    assert llmc.main([*flags.split(), "--device", "cpu", "--output_dir", "log"]) == 0
    losses = read_metrics(Path("log"), "loss")
    assert Path("log/main.log").read_text() == f"s:0 trl:{losses[1]:f}\ns:1 trl:{losses[2]:f}\n"
    config = _config(flags)
    assert (config.lr, config.final_lr_frac, config.total_batch_size) == (1e-4, 1, 256)
    assert config.overfit_single_batch
    assert config.val_every == 0


def test_llmcs_124m_command_is_the_packaged_recipe():
    ours = parse_training(["--config", "llmc-124m"])[0]
    theirs = _config(
        "-i a -j b -o log124M -v 250 -s 20000 -g 144 -h 1 -b 64 -t 1024 -d 524288 -r 0 -z 1 -c 0.1 "
        "-l 0.0006 -q 0.0 -u 700 -n 5000 -y 1 -x 18865 -e d12"
    )
    local = {"data", "batch_size", "val_tokens"}  # follow from the files and the GPUs
    assert len(given_in(ours)) > 15
    assert {n: x for n, x in given_in(ours).items() if getattr(theirs, n) != x}.keys() == local


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-e gpt2:d24", dict(model="d24", dtype=None)),
        ("-e d60", dict(n_layer=60, n_embd=1920, n_head=30, context=None)),
        ("-e gpt3:c1536", dict(n_layer=24, n_embd=1536, n_head=16, context=2048)),
        ("-f 1", dict(dtype="float32", tf32=True, recompute="cheap", lr=3e-4, steps=12)),
        ("-a 1", dict(overfit_single_batch=True, data=("val.bin",))),
        ("-m -1 -g 10", dict(val_tokens=100, sample_tokens=9)),
        (
            "-sl 5 -sg 7 -nk 2 -nm 9",
            dict(skip_loss_z=5, skip_grad_z=7, keep_checkpoints=2, keep_every=9),
        ),
    ],
)
def test_flags_keep_their_meaning(flags, expected):
    config = _config(f"{CUDA} {flags}")
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize("name", [*CUDA_FLAGS, *PYTHON_FLAGS])
def test_no_flag_is_dropped_silently(name, caplog):
    base = CUDA.split() if name in CUDA_FLAGS else ["--input_val_bin", "val.bin"]
    default = (CUDA_FLAGS | PYTHON_FLAGS)[name].default
    value = "other" if isinstance(default, str) else 0 if default == 1 else 7
    try:
        after = translate([*base, name, str(value)])
    except UserError as error:
        assert name in str(error) or "other" in str(error)
    else:
        assert name in "".join(caplog.messages) or after != translate(base)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-zz 1", "-zz is not a flag"),
        ("-i a.bin b.bin", "Quote a pattern"),
        ("-b", "-b needs a value"),
        ("-b four", "-b takes a whole number"),
        ("-b 4 --model d12", "-b is train_gpt2.cu's"),
        ("-e d13", "-e d13 is not"),
        ("-e missing.bin", "cannot read missing.bin"),
        (f"{CUDA} -k steep", "invalid choice"),
        ("", "no such file: dev/data/tinyshakespeare"),
    ],
)
def test_bad_flags_exit_2(capsys, flags, message):
    assert llmc.main(flags.split()) == 2
    assert message in capsys.readouterr().err


def test_llmcs_scripts_find_their_done_file_and_their_own_flags(capsys):
    write_shard(Path("a.bin"), np.arange(999))
    write_llmc(Path("model.bin"), model=dataclasses.replace(SMALL, vocab_size=1000))
    flags = "-e model.bin -i a.bin -j a.bin -t 8 -x 3 -s 0 -o log".split()
    assert llmc.main(flags) == 0
    assert Path("log/DONE_00000003").exists()
    assert llmc.main(flags) == 2
    assert "pass -y 1 to continue" in capsys.readouterr().err
    assert llmc.main([*flags, "-y", "1"]) == 0
