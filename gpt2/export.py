"""Write a model for Hugging Face transformers, for llama.cpp and Ollama, or for llm.c.

hf writes a folder and gguf a file, tokenizer included, with a Modelfile for
Ollama beside it. llmc writes a model file (version 3 in float32, version 5 in
bfloat16), and gpt2_tokenizer.bin beside it.
LoRA adapters are merged into the weights, but peft writes a folder of them alone.

examples:
  python -m gpt2.export --model runs/book --out book-hf
  python -m gpt2.export --model runs/book --dtype q8_0 --out book.gguf
  python -m gpt2.export --model gpt2 --format llmc --dtype bfloat16 --out gpt2_124M_bf16.bin
"""

import sys
from collections.abc import Sequence
from typing import get_args

from gpt2._cli.parser import TOKENIZERS, TRAINED_MODELS, Parser
from gpt2._cli.running import command
from gpt2._settings import DType
from gpt2.exporting import export


@command
def main(argv: Sequence[str]) -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("--model", required=True, help=f"the model to write: {TRAINED_MODELS}")
    parser.add_argument(
        "--out", required=True, help="where to write: a new folder for hf and peft, or a new file"
    )
    parser.add_argument(
        "--format",
        choices=("hf", "llmc", "gguf", "peft"),
        help="which program the model is for (default: gguf if --out ends in .gguf, llmc if it "
        "ends in .bin, or else hf)",
    )
    parser.add_argument(
        "--dtype",
        choices=(*get_args(DType), "q8_0", "q4_0"),
        default="float32",
        help="the number type to store the weights in; q8_0 is 8 bits and q4_0 is 4, for gguf "
        "(default: float32)",
    )
    parser.add_argument(
        "--tokenizer",
        help=f"the tokenizer to write: none, {TOKENIZERS} (default: the model's)",
    )
    parser.add_training_flags("base_model")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    for path in export(**vars(parser.parse_args(argv))):
        print(f"Wrote {path}")


if __name__ == "__main__":
    sys.exit(main())
