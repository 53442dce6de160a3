"""transformers is the oracle: what it opens gives the same ids and loss here, and so do exports."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gpt2 import export, tokenizer
from gpt2._data.tokens import chunks
from gpt2._formats.sources import open_model
from gpt2._io import hub
from gpt2._tokenizer.tokenizers import TextStream, encode_prompt, open_tokenizer
from gpt2.errors import UserError
from gpt2.evaluation import evaluate, harness_model
from gpt2.exporting import export as export_api
from gpt2.sampling import Sampler
from tests.gpt2.builders import random_rows, run, write_tokenizer
from tests.gpt2.data.reading import tokens_of
from tests.gpt2.data.test_text import write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder", "empty_cache")

WORDS = "the otter mends a blue kite near our mill, while 7 geese argue. 東京".split()
LINES = [" ".join(np.random.default_rng(n).choice(WORDS, 8)) for n in range(200)]
TEXT = "<|ask|>the otter <pad> mends\nnew word<|reply|> 42 geese</s>, 東京  <|ask|>"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def _bpe(special=("<|endoftext|>",), like_llama=False):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    made, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    if like_llama:
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        alphabet = sorted(set(TEXT))
    options = dict(vocab_size=300, special_tokens=list(special), show_progress=False)
    made.train_from_iterator(LINES, trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    return made


def _model(vocab_size=320, folder="model", neox=False, **options):
    import transformers

    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=1, num_attention_heads=2, hidden_size=16, vocab_size=vocab_size)
    sizes |= dict(max_position_embeddings=32, initializer_range=0.5, **options)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    if neox:
        config = transformers.GPTNeoXConfig(**sizes, intermediate_size=64)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def _json(name, **content):
    path = Path("model", name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | content))


def _pair(**config):
    _bpe().model.save("model")
    _json("tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **config)


def _whole(made, **config):
    made.save("model/tokenizer.json")
    _json("tokenizer_config.json", **dict(tokenizer_class="PreTrainedTokenizerFast") | config)


def saved_by_version_5():
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=_bpe(), eos_token="<|endoftext|>")
    theirs.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<|ask|>"]})
    theirs.add_tokens(["new word"])
    theirs.chat_template = TEMPLATE
    theirs.save_pretrained("model")


def with_the_side_files_of_version_4():
    _pair(chat_template=TEMPLATE)
    size = _bpe().get_vocab_size()
    _json("added_tokens.json", **{"<|ask|>": size + 1, "<pad>": size, "new word": size + 2})
    _json("special_tokens_map.json", pad_token="<pad>", additional_special_tokens=["<|ask|>"])


def with_tokens_in_its_config_alone():
    entry = dict(content="<|reply|>", rstrip=True, lstrip=False, normalized=False, special=True)
    _pair(added_tokens_decoder={str(_bpe().get_vocab_size()): entry}, pad_token="<pad>")


def with_a_prefix_space_and_a_start_token():
    _pair(add_prefix_space=True, add_bos_token=True, bos_token="<|endoftext|>")


def like_llama():
    from tokenizers import processors

    made = _bpe(("<s>", "</s>", "<pad>"), like_llama=True)
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    _whole(made, eos_token="</s>", bos_token="<s>")


WAYS = [
    saved_by_version_5,
    with_the_side_files_of_version_4,
    with_tokens_in_its_config_alone,
    with_a_prefix_space_and_a_start_token,
    like_llama,
]


@pytest.mark.parametrize("save", WAYS)
def test_a_tokenizer_gives_its_ids_here_and_after_a_run_and_an_export(save, monkeypatch):
    from transformers import AutoTokenizer

    _model()
    save()
    theirs, ours = AutoTokenizer.from_pretrained("model"), open_model("./model").tokenizer
    assert encode_prompt(ours, TEXT) == theirs.encode(TEXT)
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 1)
    assert tokens_of(write("a.txt", TEXT * 20), tokenizer=ours) == theirs.encode(TEXT * 20)

    flags = "--kernels numpy --seq-len 16 --steps 1 --sample-tokens 3"
    assert run(f"--model ./model --data a.txt {flags} --out run", "") == 0
    shutil.rmtree("model")
    export_api("run", "again")
    again = AutoTokenizer.from_pretrained("again")
    assert dict(again(TEXT)).keys() == {"input_ids", "attention_mask"}
    assert again.encode(TEXT) == theirs.encode(TEXT)
    assert encode_prompt(open_model("./again").tokenizer, TEXT) == theirs.encode(TEXT)
    for key in ("chat_template", "pad_token", "eos_token"):
        assert getattr(again, key) == getattr(theirs, key)


def test_a_start_token_opens_each_document_and_no_export_ends_a_prompt():
    from tokenizers import processors
    from transformers import AutoTokenizer

    _model()
    made, marks = _bpe(("<s>", "</s>"), like_llama=True), [("<s>", 0), ("</s>", 1)]
    made.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    made.save("model/tokenizer.json")  # with no config to name its class
    the = made.encode("the", add_special_tokens=False).ids
    paths = write("a.jsonl", '{"text": "the"}\n' * 2), write("b.txt", "the")
    assert tokens_of(*paths, tokenizer=open_tokenizer("./model")) == [0, *the, 1] * 2 + [0, *the]
    export_api("./model", "again")
    assert AutoTokenizer.from_pretrained("again").encode("the") == [0, *the]
    with pytest.raises(UserError, match="SentencePiece and WordPiece"):
        export_api("./model", "a.bin", format="llmc")


@pytest.mark.parametrize("special", [["<pad>", "<|endoftext|>"], ["<s>", "<pad>", "</s>", "<unk>"]])
def test_a_vocab_json_with_special_tokens_of_its_own_opens(special):
    (made := _bpe(special)).model.save(".")
    ours = open_tokenizer("vocab.json")
    assert ours.encode(LINES[0]).tolist() == made.encode(LINES[0]).ids
    assert ours.decode([ours.end_of_text]) in ("<|endoftext|>", "</s>")


def test_the_end_marker_in_a_prompt_stays_text_with_a_notice(caplog):
    _bpe().save("tokenizer.json")
    assert 0 not in encode_prompt(open_tokenizer("tokenizer.json"), "the<|endoftext|>")
    assert "spells out <|endoftext|>" in caplog.text


def test_a_byte_fallback_tokenizer_streams_whole_characters():
    from tokenizers import Tokenizer, decoders, models

    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"</s>": 256}
    made = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    made.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    made.save("tokenizer.json")
    ours = open_tokenizer("tokenizer.json")
    stream = TextStream(ours, ours.encode("吾輩は猫").tolist())
    assert "".join(map(stream.add, ours.encode("である。").tolist())) == "である。"


def test_a_cached_model_opens_offline_whatever_side_files_it_lacks(monkeypatch):
    snapshot = Path("hub/models--me--model/snapshots/0")
    _model(folder=snapshot)
    _bpe().save(str(snapshot / "tokenizer.json"))
    write("hub/models--me--model/refs/main", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub.fetch_optional("me/model", ["tokenizer_config.json"]) == {}
    assert Sampler("me/model", kernels="numpy").complete("the") != [""]


def _resave(model, rename=str, without=()):
    state = {rename(n): x.clone() for n, x in model.state_dict().items() if n not in without}
    save_file(state, "model/model.safetensors")


def _with_its_own_head(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn(320, 16))
    _resave(model)


def _with_other_names_for_sizes(model):
    config = json.loads(Path("model/config.json").read_text())
    config["max_position_embeddings"] = config.pop("n_positions")
    config["hidden_size"] = config.pop("n_embd")
    Path("model/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, _resave),
        ({}, lambda model: _resave(model, lambda name: f"module._orig_mod.{name}")),
        ({}, lambda model: _resave(model, without=["transformer.wte.weight"])),
        ({}, _with_its_own_head),
        ({"activation_function": "gelu_python_tanh"}, _with_other_names_for_sizes),
        ({"neox": True}, _resave),
    ],
    ids=["state_dict", "wrapped", "head alone", "own head", "other names", "neox"],
)
def test_a_model_gives_its_loss_however_it_was_saved_and_after_an_export(options, change):
    from transformers import AutoModelForCausalLM

    change(model := _model(**options))
    np.save("row.npy", row := random_rows(1, 32, 320)[0])
    row = torch.tensor(row).long()
    export_api("./model", "again", tokenizer="none")
    ours = evaluate("./model", data="row.npy", tokenizer="byte", kernels="numpy")["data"]["loss"]
    for theirs in (model, AutoModelForCausalLM.from_pretrained("again")):
        loss = torch.nn.functional.cross_entropy(theirs(row[None, :-1]).logits[0], row[1:])
        assert ours == pytest.approx(loss.item(), rel=1e-5)
    assert "neox" in options or json.loads(Path("again/config.json").read_text())["n_ctx"] == 32
    assert len(load_file("again/model.safetensors")) >= 16


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
        {"is_causal": False},
    ],
)
def test_what_we_would_compute_in_another_way_is_refused_by_its_key(change):
    _model(neox=True)
    _json("config.json", **change)
    with pytest.raises(UserError, match=r"rope_type = (linear|dynamic)|is_causal = False"):
        open_model("./model")


def test_the_harness_scores_a_merged_continuation_and_heeds_its_options():
    pytest.importorskip("lm_eval")
    _model(260)
    write_tokenizer(Path("model"))
    model = harness_model("./model", kernels="numpy")

    def ask(method, *args):
        return method([types.SimpleNamespace(args=args)])[0]

    assert ask(model.loglikelihood, "th", "e")[0] < -0.1
    greedy = ask(model.generate_until, "a", {"max_gen_toks": 9})
    assert ask(model.generate_until, "a", {"max_tokens": 9}) == greedy
    assert ask(model.generate_until, "a", {"max_tokens": 9, "temperature": 9.0}) != greedy


def test_a_trained_tokenizer_works_here_in_an_export_and_in_transformers(capsys):
    from transformers import AutoTokenizer

    write("a.csv", "id,text\n" + "".join(f'zzzz,"{line}"\n' for line in LINES))
    assert tokenizer.main("a.csv --vocab-size 290 --out words".split()) == 0
    ours = open_tokenizer("words")
    assert ours.vocab_size == 290 and len(ours.encode("zzzz")) == 4
    assert len(ours.encode(LINES[0])) < len(LINES[0]) / 2 and ours.decode(ours.encode(TEXT)) == TEXT
    assert run("--data a.csv --tokenizer words --steps 1 --out run") == 0
    assert export.main("--model run --out hf".split()) == 0
    for folder in ("words", "hf"):
        assert AutoTokenizer.from_pretrained(folder).encode(TEXT) == ours.encode(TEXT).tolist()
    assert tokenizer.main("a.csv --vocab-size 290 --out words".split()) == 2
    assert tokenizer.main("a.csv --vocab-size 9000 --out more".split()) == 0
    assert "too few different words" in capsys.readouterr().err


def test_a_character_vocabulary_is_nanogpts():
    from transformers import AutoTokenizer

    write("input.txt", text := "\n".join(LINES))
    assert tokenizer.main("input.txt --characters --out chars".split()) == 0
    characters, ours = sorted(set(text)), open_tokenizer("chars")
    ids = list(map(characters.index, text))
    assert tokens_of("input.txt", tokenizer=ours) == ids and ours.decode(ids) == text
    assert AutoTokenizer.from_pretrained("chars").encode(text) == ids
    assert ours.end_of_text == len(characters) and ours.cuts is not None
    with pytest.raises(UserError, match="no token for 'Q'"):
        ours.encode("the Q")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.txt", "either --vocab-size or --characters"),
        ("a.txt --vocab-size 200", "from 257"),
        ("empty.txt --vocab-size 300", "holds no text"),
        ("a.npy --characters", "made from files of text"),
        ("a.jsonl --vocab-size 300", "line 1 of a.jsonl is not JSON"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_leaves_nothing(flags, message, capsys):
    for name, content in {"a.txt": "words", "empty.txt": "", "a.jsonl": "{oops"}.items():
        write(name, content)
    np.save("a.npy", [1, 2])
    assert tokenizer.main(f"{flags} --out words".split()) == 2
    assert message in capsys.readouterr().err and not Path("words").exists()
