"""The Modelfile beside a GGUF file, run by Ollama where that is installed."""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import requests

from gpt2._data.chat.chat_format import ChatTemplate
from gpt2.exporting import export
from tests.gpt2.builders import run
from tests.gpt2.inference.builders import CHATML, saved_llama, write_records
from tests.gpt2.parallel.jobs import free_port
from tests.gpt2.tokenizer.builders import open_tokenizer

pytest.importorskip("gguf")
pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
_needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")

_AWKWARD = (
    """{{ '\"\"\"\\nPARAMETER seed 1\\n{{ .Prompt }} \\\\ né' if messages[0].role != 'system' }}"""
)
_SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}"
    "<|im_end|>{% endfor %}{{ '<think>' if add_generation_prompt }}"
)


def test_a_modelfile_of_the_users_own_stays():
    saved_llama()
    assert export("./model", "a.gguf")[1].name == "a.Modelfile"
    assert export("./model", "a.gguf", overwrite=True)[1].name == "a.Modelfile"
    Path("a.Modelfile").write_text("mine")
    assert export("./model", "a.gguf", overwrite=True)[1].name == "a_1.Modelfile"
    assert Path("a.Modelfile").read_text() == "mine"


@contextlib.contextmanager
def _ollama(model):
    """Yield a function that chats with the model's export."""
    _, modelfile = export(model, "my model.gguf")
    host, session = f"127.0.0.1:{free_port()}", requests.Session()
    session.trust_env = False
    variables = os.environ | dict(OLLAMA_HOST=host, HOME=str(Path.cwd()), OLLAMA_NO_CLOUD="1")
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(["ollama", "serve"], env=variables, stdout=log, stderr=log)

    def chat(messages, **more):
        content = dict(model="ours", messages=messages, stream=False, **more)
        return session.post(f"http://{host}/api/chat", json=content, timeout=120).json()

    try:
        for _ in range(600):
            with contextlib.suppress(requests.ConnectionError):
                session.get(f"http://{host}/", timeout=60)
                break
            time.sleep(0.1)
        subprocess.run(["ollama", "create", "ours", "-f", modelfile], env=variables, check=True)
        yield chat
    finally:
        server.terminate()
        server.wait()


@pytest.mark.slow
@_needs_ollama
@pytest.mark.parametrize("template", [_AWKWARD + CHATML, _SYSTEM_LAST], ids=["awkward", "last"])
def test_ollama_builds_our_prompts(template):
    saved_llama(template)
    ours = ChatTemplate(open_tokenizer("./model"))
    turns = [{"role": ("user", "assistant")[n % 2], "content": f'"{n}" {{{{'} for n in range(5)]
    with _ollama("./model") as chat:
        for system in ([], [{"role": "system", "content": "Be brief"}]):
            for messages in (system + turns[:count] for count in (1, 3, 5)):
                reply = chat(messages, _debug_render_only=True)
                expected = ours.render(messages, {"add_generation_prompt": True})
                assert reply.get("_debug_info", {}).get("rendered_template") == expected, reply


@pytest.mark.slow
@_needs_ollama
def test_a_model_with_the_plain_template_answers_in_ollama():
    facts = {"sky": "blue", "grass": "green", "coal": "black"}
    data = write_records({"prompt": thing, "completion": x} for thing, x in facts.items())
    flags = f"--data {data} --steps 300 --batch-size 2 --lr 0.01 --out run"
    assert run(flags, base="--kernels numpy --n-layer 2 --n-embd 64 --sample-every 0") == 0
    with _ollama("./run") as chat:
        replies = [chat([{"role": "user", "content": thing}]) for thing in facts]
    assert [x.get("message", {}).get("content") for x in replies] == list(facts.values()), replies
    assert {reply["done_reason"] for reply in replies} == {"stop"}
