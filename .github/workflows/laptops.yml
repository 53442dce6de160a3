# The README's commands on real Windows and macOS. Everything else is in .ci/run.
name: Laptops
on: [push, pull_request]
permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest, macos-15-intel]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install . pytest hypothesis
      - run: python -m gpt2.train --kernels triton --minutes 1
      - run: pip install ".[cpu,gguf]"
      - run: python -m gpt2.train --data README.md --minutes 0.5 --out runs/small
      - run: python -m gpt2.sample --model runs/small --prompt "Once upon a time"
      - run: python examples/tickets.py
      - run: python -m gpt2.train --model HuggingFaceTB/SmolLM2-135M-Instruct --data tickets.csv --minutes 3 --out runs/tickets
      - run: python -m gpt2.evaluate --model runs/tickets --data new-tickets.csv
      - run: python -m gpt2.export --model runs/tickets --out tickets.gguf
      - run: pytest tests/test_portability.py
