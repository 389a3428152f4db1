"""Bad input exits 2 with its cause, without a traceback, and leaves no release."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from typer.main import get_command

from jobs import InputError, dry_run, load_recipe
from jobs.cli import app
from tests.support.models import edit_json, edit_weights, make_model
from tests.support.runs import cli, cli_json, process, published
from tests.support.servers import free_ports


@pytest.fixture
def refusal(tmp_path):
    def run(model, *arguments):
        result = cli(
            "submit", "quantize", "--model", model, "--store", tmp_path / "store", "--json", *arguments
        )
        assert result.exit_code == 2, result.stderr
        assert json.loads(result.stdout)["error"] in result.stderr
        assert "Traceback" not in result.stderr
        assert published(tmp_path / "store") == []
        return result.stderr

    return run


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def config(**changes):
    return lambda model: edit_json(model / "config.json", **changes)


def weights(change):
    return lambda model: edit_weights(model, change)


def index(file):
    def write(model):
        (model / "model.safetensors").unlink()
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))

    return write


DAMAGE = {
    "damaged or incomplete": lambda model: truncate(model / "model.safetensors"),
    "calls for model.layers.1.mlp.up_proj.weight": weights(
        lambda w: w.pop("model.layers.1.mlp.up_proj.weight")
    ),
    "is I8": weights(lambda w: w.update({"lm_head.weight": w["lm_head.weight"].to(torch.int8)})),
    "has shape [256, 512], but its config calls for [256, 768]": config(intermediate_size=768),
    "'novel', is not supported": config(model_type="novel"),
    "already quantized": config(quantization_config={"quant_method": "awq"}),
    "transformers cannot run a model with its settings": config(rope_parameters={"rope_type": "novel"}),
    "num_hidden_layers as 1,000,000,000, over the limit of 1,024": config(num_hidden_layers=10**9),
    "config.json of tiny is not valid JSON": lambda model: truncate(model / "config.json"),
    "has no config.json": lambda model: (model / "config.json").unlink(),
    "Give a tokenizer.json": lambda model: (model / "tokenizer.json").unlink(),
    "tokenizer's files are damaged": lambda model: edit_json(model / "tokenizer.json", model={"merges": []}),
    "Pickled weights": lambda model: (model / "model.safetensors").rename(model / "pytorch_model.bin"),
    "lists model-2.safetensors, which is missing": index("model-2.safetensors"),
    "not a safe file name": index("../elsewhere.safetensors"),
    "chat template fails": lambda model: (model / "chat_template.jinja").write_text("{% if %}"),
}
FINE_IN_SAFETENSORS = {
    "'novel', is not supported",
    "transformers cannot run a model with its settings",
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model(model, refusal, tmp_path, cause):
    DAMAGE[cause](model)
    assert cause in refusal(model)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("cause", sorted(DAMAGE.keys() - FINE_IN_SAFETENSORS))
def test_a_damaged_model_is_not_taken_for_one_that_we_cannot_run(model, tmp_path, cause):
    DAMAGE[cause](model)
    with pytest.raises(InputError, match=re.escape(cause)):
        dry_run(load_recipe(model=str(model), variants="W4A16"), store=tmp_path / "store")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--variant", "Q4_K_X"], "unknown variant 'Q4_K_X'. Did you mean Q4_K_"),
        (["--variant", "Q8_0", "--variant", "q8_0"], "two variants are called Q8_0"),
        (["--method", "magic"], "method: Input should be"),
        (["--name", "../up"], "cannot be a name"),
        (["--calibration", "absent.txt"], "absent.txt does not exist"),
        (["--calibration", "chats.zip"], "must be unpacked"),
        (["--calibration-tokens", "0"], "calibration_tokens"),
        (["--tensor-type", "ffn_dwn=Q8_0"], "matches no tensor. Did you mean ffn_down"),
        (["--tensor-type", "attn_norm=F16"], "needs in F32"),
        (["--tensor-type", "(=Q8_0"], "not a regular expression"),
        (["--tensor-type", "ffn_down=Q9"], "unknown type"),
        (["--tensor-type", "ffn_down=FP8"], "GGUF has no type FP8"),
        (["--variant", "W4A16", "--tensor-type", "down_proj=Q8_0"], "W4A16 cannot hold Q8_0"),
        (["--variant", "W4A16", "--tensor-type", "q_proj=BF16"], "so both must have one scheme"),
        (["--variant", "W4A16", "--tensor-type", "embed_tokens=INT4"], "only what W4A16 cannot quantize"),
        (["--variant", "W4A16", "--group-size", "48"], "groups of 32, 64, 128"),
        (["--drop-tensors", "^layers"], "matches no tensor. Did you mean model.layers"),
        (["--attach", "absent.whl"], "absent.whl does not exist"),
        (["--imatrix", "a.dat", "--imatrix=b.dat"], "--imatrix is given more than once"),
        ([f"--eval-text={n}.txt" for n in range(17)], "17 files are more than the limit of 16"),
        (["--eval-tokens", "64", "--eval-window-tokens", "128"], "less than one window of 128"),
        (["--target-size", "lots"], "is not a size"),
        (["--target-size", "1GB", "--method", "rtn"], "measures each tensor on calibration text"),
    ],
)
def test_wrong_flags(tiny_llama, refusal, arguments, cause):
    assert cause in refusal(tiny_llama, *arguments)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"A few words.", "Too little calibration text"),
        (b"ok\n\xff\xfe", "line 2, is not valid"),
        (b"ab\0cd", "zero"),
    ],
)
def test_unusable_text(tiny_llama, refusal, tmp_path, data, cause):
    (tmp_path / "text.txt").write_bytes(data)
    assert cause in refusal(tiny_llama, "--calibration", tmp_path / "text.txt")


def commands(command, *path):
    inner = getattr(command, "commands", {})
    return [found for name in inner for found in commands(inner[name], *path, name)] or [(path, command)]


def test_no_flag_that_takes_one_value_can_be_given_twice():
    tried = []
    for path, command in commands(get_command(app)):
        needed = ["x" for each in command.params if each.param_type_name == "argument" and each.required]
        for option in (each for each in command.params if each.param_type_name == "option"):
            if not (option.multiple or option.is_flag):
                error = cli_json(*path, *needed, *[option.opts[0], "64"] * 2, exit_code=2)["error"]
                assert error.startswith(f"{option.opts[0]} is given more than once")
                tried.append((*path, option.opts[0]))
    assert {("releases", "pull", "--variant"), ("doctor", "--store")} < set(tried)


def test_a_missing_folder(refusal):
    assert "./absent does not exist" in refusal("./absent")


def test_tied_embeddings_cannot_be_nvfp4(refusal, tmp_path):
    folder = make_model(tmp_path / "tied", tie_word_embeddings=True)
    assert "llama.cpp aborts" in refusal(folder, "--tensor-type", "token_embd=nvfp4")


def test_infinite_weights_are_named_and_nothing_is_cached(model, refusal, tmp_path):
    edit_weights(model, lambda weights: weights["model.embed_tokens.weight"][7].fill_(torch.inf))
    assert "model.embed_tokens.weight in model.safetensors holds infinite" in refusal(model)
    assert not (tmp_path / "store/results/ingest").exists()


def test_an_unreachable_store(tiny_llama, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    (tmp_path / "file").touch()
    for store, cause in [
        ("s3://bucket/x", "Cannot reach s3://bucket/x"),
        (tmp_path / "file", "Not a directory"),
    ]:
        result = cli("submit", "quantize", "--model", tiny_llama, "--store", store)
        assert result.exit_code == 2
        assert cause in result.stderr


class FakeHub(BaseHTTPRequestHandler):
    """Like the real one, it lists a gated model's files and refuses their contents."""

    def do_GET(self):
        is_listing = self.path == "/api/models/owner/gated"
        body = {"id": "owner/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
        data = json.dumps(body if is_listing else {}).encode()
        self.send_response(200 if is_listing else 401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("name", "cause"), [("owner/gated", "is gated"), ("owner/absent", "was not found")])
def test_a_missing_or_gated_hub_model(tmp_path, name, cause):
    with HTTPServer(("127.0.0.1", 0), FakeHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        result = process("submit", "quantize", "--model", name, env=env, cwd=tmp_path)
        hub.shutdown()
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: {name} {cause}")
    assert not (tmp_path / "quantfleet-store").exists()


def test_a_secret_that_an_error_quotes_is_hidden(refusal, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_pasted_by_mistake")
    assert "./<HF_TOKEN> does not exist" in refusal("./hf_pasted_by_mistake")
