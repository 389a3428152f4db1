import random
import shlex
import subprocess

import pytest
from huggingface_hub import ModelCard

from jobs import InputError, Manifest, load_recipe
from jobs.releases.cards import render_cards
from jobs.releases.cards.plot import Point, plot_kl_against_size
from jobs.releases.layout import PAGES, PLOT
from jobs.releases.manifest import Check, Coverage, Dropped, Reply, RuntimeRecord, Serving
from jobs.releases.markdown import code, one_line, table, text
from tests.support.releases import (
    FAILED,
    GOLDEN,
    HOSTILE,
    changed,
    file,
    manifest,
    quality,
    recipe_in,
    rendered,
    safetensors_variant,
    variant,
    visible_text,
)

SERVING = Serving(startup_seconds=12.5, tokens_per_second=81.25, memory=2**30)


def pages(made):
    return {name: data.decode() for name, data in render_cards(made, b"").items() if name in PAGES}


def commands(made):
    (block,) = [token.content for token in rendered(pages(made)["README.md"]) if token.type == "fence"]
    return block


def test_front_matter_names_a_base_model_only_on_the_hub():
    source = changed(GOLDEN.source, kind="hub", id="owner/model", revision="a" * 40, license="Apache-2.0")
    data = ModelCard(pages(manifest(source=source))["README.md"]).data
    assert (data.license, data.base_model, data.base_model_relation, data.library_name) == (
        "apache-2.0",
        "owner/model",
        "quantized",
        "gguf",
    )
    assert {"gguf", "q4_k_m", "gptq", "llama"} <= set(data.tags)
    local = ModelCard(pages(manifest(safetensors_variant()))["README.md"]).data.to_dict()
    assert (local.keys(), local["license"], local["library_name"]) == (
        {"license", "library_name", "tags"},
        "unknown",
        "vllm",
    )


def test_the_stored_manifest_gives_the_same_cards_whatever_the_plot_settings():
    import matplotlib

    made = manifest(variant(quality=quality(0.05)), variant("F32", b"exact weights", quality=quality(0.0)))
    cards = render_cards(made, data := made.to_bytes())
    with matplotlib.rc_context({"font.size": 30}):
        assert render_cards(Manifest.from_bytes(data, "stored"), data) == cards
    assert cards[PLOT].startswith(b"\x89PNG")
    assert "0.05000 ± 0.00250" in visible_text(cards["README.md"].decode())
    assert made.variants[0].quality.method in visible_text(cards["BENCHMARKS.md"].decode())


def test_a_plot_takes_several_series_with_any_names():
    series = {
        "_ours $\\bad{$": [Point("$\\frac$ 模型", 2**31, 0.1)],
        "theirs": [Point("b", 2**32, 0.01, 0.001)],
    }
    assert plot_kl_against_size(series, HOSTILE, lines=True).startswith(b"\x89PNG")


def test_what_did_not_run_is_said_and_a_loader_check_is_not_serving():
    runtime = RuntimeRecord(name="vLLM", version="1.0", kind="loader check", serving=SERVING)
    made = manifest(safetensors_variant(runtime=runtime), variant())
    card, benchmarks = (visible_text(pages(made)[name]) for name in ("README.md", "BENCHMARKS.md"))
    assert "served" not in card + benchmarks and "81.2" not in benchmarks
    unverified = card.partition("What was not verified")[2]
    for statement in ("W4A16: only a loader check", "Q4_K_M: no runtime", "All variants: quality was not"):
        assert statement in unverified
    assert PLOT not in render_cards(made, b"")


def test_a_served_variant_shows_its_replies_and_figures():
    reply = Reply(prompt="2+2?", text="Four.", stopped=True, source_text="It is 4.", source_agreement=0.5)
    runtime = RuntimeRecord(name="llama.cpp", version="9", kind="served", replies=[reply], serving=SERVING)
    made = pages(manifest(variant(runtime=runtime)))
    assert "served by llama.cpp 9" in visible_text(made["README.md"])
    assert "12.5 s 81.2 1.0 GiB" in visible_text(made["BENCHMARKS.md"])
    assert "2+2? Four. yes It is 4. 50%" in visible_text(made["BENCHMARKS.md"])


def test_a_refusal_opens_the_card():
    assert FAILED.detail in visible_text(pages(manifest(variant(checks=[FAILED])))["README.md"])[:200]


def test_serve_commands():
    seeing = variant(side_files=[file("Q4_K_M/mmproj-F16.gguf")])
    assert commands(manifest(seeing)) == (
        "llama-server --model Q4_K_M/model.gguf --mmproj Q4_K_M/mmproj-F16.gguf\n"
    )
    recipe = GOLDEN.recipe | {"vllm": {"plugins": ["a", "b"], "serve_flags": ["--limit", '{"image": 1}']}}
    plugged = safetensors_variant(side_files=["plugin-1-py3-none-any.whl"])
    assert commands(manifest(plugged, recipe=recipe)).splitlines() == [
        "pip install --no-deps ./W4A16/plugin-1-py3-none-any.whl",
        """VLLM_PLUGINS=a,b vllm serve ./W4A16 --host 127.0.0.1 --limit '{"image": 1}'""",
    ]
    ran = RuntimeRecord(name="vLLM", version="1", kind="served", plugins=["c"], serve_flags=["--host=::1"])
    assert commands(manifest(safetensors_variant(runtime=ran), recipe=recipe)) == (
        "VLLM_PLUGINS=c vllm serve ./W4A16 --host=::1\n"
    )


def test_shell_characters_reach_the_program_as_they_are(tmp_path):
    words = ["$(touch ran)", "`touch ran`", "a'; touch ran; '", "x\n```\ntouch ran"]
    runtime = RuntimeRecord(name="vLLM", version="1", kind="served", plugins=words[:1], serve_flags=words)
    made = manifest(safetensors_variant(words[2], runtime=runtime))
    script = 'vllm() { printf "%s\\0" "$VLLM_PLUGINS" "$@"; }\n' + commands(made)
    heard = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert heard.split("\0")[:-1] == [words[0], "serve", f"./{words[2]}", "--host", "127.0.0.1", *words]
    assert not list(tmp_path.iterdir())


def test_thirty_thousand_tensors_make_a_short_card():
    tensor = GOLDEN.variants[0].tensors[2]
    tensors = [
        changed(tensor, name=f"blk.{n // 500}.experts.{n % 500}.up.weight", fallbacks=(f"damped {n % 99}",))
        for n in range(30_000)
    ]
    tensors += [changed(tensor, name=f"blk.{n}.ffn_down.weight", type="F16", rule="pinned") for n in (13, 2)]
    calibration = changed(GOLDEN.evaluation, coverage=Coverage(experts=500, reached=499, fewest_tokens=0))
    card = visible_text(pages(manifest(variant(tensors=tensors, calibration=calibration)))["README.md"])
    assert len(card) < 6000
    for fact in (
        "30,000 1.0 GiB blk.*.experts.*.up.weight",
        "pinned F16 2 72.0 KiB blk.{2,13}.ffn_down.weight",
        "79 more",
        "499 of 500",
    ):
        assert fact in card


def with_text(words, name):
    """A manifest with `words` wherever text can go, and `name` wherever a file's name can."""
    data = changed(GOLDEN.evaluation, origin="files", files=[file(words)])
    reply = Reply(prompt=words, text=words, stopped=False, source_text=words)
    record = variant(
        name,
        type=words,
        method=words,
        calibration=data,
        quality=changed(quality(0.1), method=words),
        side_files=[file(f"{name}/{name}.whl"), file(f"{name}/LICENSE")],
        runtime=RuntimeRecord(name=words, version=words, kind="served", replies=[reply], serve_flags=[words]),
        checks=[Check(name=words, status=status, detail=words) for status in ("passed", "failed", "not run")],
        tensors=[
            changed(GOLDEN.variants[0].tensors[0], name=words, type=words, rule=words, fallbacks=(words,))
        ],
    )
    dropped = [Dropped(name=words, reason=words)]
    about = dict.fromkeys(("id", "revision", "architecture", "license"), words)
    source = changed(
        GOLDEN.source, kind="hub", weights=data.files, dropped_files=dropped, dropped_tensors=dropped, **about
    )
    fields = {"job": words, "device": words, "tools": {words: words}, "warnings": [words], "evaluation": data}
    description = words.replace("\n\n", "\n")
    return manifest(
        record, name=name, source=source, description=description, recipe={words: words}, **fields
    )


def test_hostile_text_changes_no_structure(no_plot):
    def structure(markdown):
        return [token.type for token in rendered(markdown) if token.type not in ("text", "code_inline")]

    plain, hostile = pages(with_text("a b", "x")), pages(with_text(HOSTILE, "<b>*x* [a](b) `c` | $(id) #"))
    for name in PAGES:
        assert structure(hostile[name]) == structure(plain[name]), name
        assert one_line(HOSTILE) in visible_text(hostile[name]) and "\x1b" not in hostile[name]
    assert ModelCard(hostile["README.md"]).data.to_dict().keys() == {"license", "library_name", "tags"}


def test_random_punctuation_reads_back_as_it_was():
    rng = random.Random(0)
    for _ in range(1500):
        words = one_line("".join(rng.choices("\\`*_[]()<>&|~#!-+=.:;1aé   ", k=rng.randint(1, 7)))) or "a"
        for markdown in (text(words), f"# {text(words)}", f"- {text(words)}", code(words)):
            assert visible_text(markdown) == words, markdown
        assert visible_text(table(["a", "b"], [[words, code(words)]])) == f"a b {words} {words}"


@pytest.mark.parametrize(
    "path",
    [
        *("../x", "/x", "a//b", "a\\b", "a\nb", "a\rb", "-", "-c", "*x", " x", "x ", ".git/hooks/x", "c:x"),
        *("x" * 256, "readme.md", "SHA256SUMS/x", "q4_k_m", "Q4_K_M/model.gguf", "Q4_K_M/model.gguf/x"),
    ],
)
def test_unsafe_and_clashing_paths_are_refused(path):
    with pytest.raises(InputError, match=r"not a safe file name|clashes"):
        render_cards(manifest(files=[file(path)]), b"")


def test_the_recipe_in_provenance_loads_as_it_is(tmp_path):
    odd = {"name": "1.10", "tensor_types": ["(```|yes)\\.\\d+=Q8_0"], "eval_text": "no: #é ```.txt"}
    recipe = load_recipe(model="owner/model@main", variants=["Q4_K_M", "Q8_0"], **odd)
    provenance = pages(manifest(recipe=recipe.model_dump(mode="json", exclude_none=True)))["PROVENANCE.md"]
    block, command = (token.content for token in rendered(provenance) if token.type == "fence")
    assert recipe_in(provenance) == block
    (tmp_path / shlex.split(command)[4]).write_text(block)
    assert load_recipe(tmp_path / "recipe.yaml") == changed(
        recipe, eval_text=str(tmp_path / odd["eval_text"])
    )
    for digest in (GOLDEN.source.weights[0].sha256, GOLDEN.evaluation.tokens_sha256, GOLDEN.tools["torch"]):
        assert digest in provenance
