"""A release's mmproj file: who gets one, where it lies, and what the picture gate refuses."""

import shutil
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader

import jobs
from tests.support.models import edit_json, edit_weights
from tests.support.runs import DATA_FREE, cli, cli_json, gguf_types, manifest_of
from tests.support.towers import make_seeing_model

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROJECTOR = "mmproj-seeing-F16.gguf"
CONNECTOR = "model.connector.modality_projection.proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return make_seeing_model(tmp_path_factory.mktemp("models") / "seeing", "idefics3")


@pytest.fixture
def seeing(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "seeing"))


def projectors_in(folder):
    return [str(path.relative_to(folder)) for path in Path(folder).rglob("mmproj*")]


def picture_check(release):
    return next(check for check in manifest_of(release).variants[0].checks if check.name == "picture")


def test_a_release_has_one_projector_that_its_ggufs_share(seeing, quantize, tmp_path):
    variants = "Q8_0", "Q4_0", {"type": "Q5_0", "text_only": True}, "W4A16"
    planned = jobs.dry_run(jobs.load_recipe(model=str(seeing), **DATA_FREE), store=tmp_path / "store")
    result = quantize(seeing, *variants, **DATA_FREE)
    file = Path(result.release, PROJECTOR)
    assert projectors_in(result.release) == [PROJECTOR]
    assert planned.shared_files == {PROJECTOR: file.stat().st_size}
    assert [each.shared_files for each in result.variants] == [[str(file)]] * 2 + [[]] * 2
    assert set(gguf_types(file).values()) == {"F16", "F32"}
    assert [each.gates.get("picture") for each in result.variants] == ["not run"] * 2 + [None] * 2
    card = Path(result.release, "README.md").read_text()
    assert card.count(f"--mmproj {PROJECTOR}\n") == 2
    assert quantize(seeing, *variants, **DATA_FREE).tasks.ran == 0

    store = ("--store", tmp_path / "store")
    for variant, expected in {"Q4_0": [PROJECTOR], "Q5_0": []}.items():
        cli_json("releases", "pull", "seeing", tmp_path / variant, "--variant", variant, *store)
        assert projectors_in(tmp_path / variant) == expected
    sound = file.read_bytes()
    file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert PROJECTOR in cli("releases", "verify", "seeing", *store).output
    cli_json("releases", "verify", "seeing", "--repair", *store)
    assert file.read_bytes() == sound


def test_a_given_projector_replaces_it_and_text_only_leaves_it_out(seeing, quantize):
    own = quantize(seeing, "Q8_0", mmproj_type="bf16", calibration=None, **DATA_FREE)
    assert not manifest_of(own.release).source.dropped_tensors and not own.warnings
    given = quantize(seeing, "Q8_0", mmproj=own.variants[0].shared_files[0], **DATA_FREE)
    assert projectors_in(given.release) == ["Q8_0/mmproj-seeing-BF16.gguf"]
    blind = quantize(seeing, "Q8_0", text_only=True, calibration=None, **DATA_FREE)
    assert projectors_in(blind.release) == [] and not blind.warnings
    assert CONNECTOR in {each.name for each in manifest_of(blind.release).source.dropped_tensors}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda folder: (folder / "preprocessor_config.json").unlink(),
            "preprocessor_config.json is missing",
        ),
        (lambda folder: edit_json(folder / "preprocessor_config.json", image_std=[0] * 3), "image_std"),
        (lambda folder: edit_json(folder / "config.json", scale_factor=2), r"where \[256, 256\] is needed"),
        (lambda folder: edit_weights(folder, lambda weights: weights.pop(CONNECTOR)), "lacks connector"),
    ],
)
def test_a_tower_that_cannot_be_written_is_dropped_aloud_or_refused(change, cause, seeing, tmp_path):
    def planned(**keys):
        return jobs.dry_run(jobs.load_recipe(model=str(seeing), **DATA_FREE, **keys), store=tmp_path / "s")

    change(seeing)
    plan = planned()
    assert not plan.shared_files and "takes text alone" in plan.warnings[-1]
    with pytest.raises(jobs.InputError, match=f"has no projector.*{cause}.*Pass --mmproj"):
        planned(gates={"require": ["picture"]})


@pytest.mark.parametrize(("value", "cause"), [(1e6, "Pass --mmproj-type BF16"), (torch.nan, "NaN")])
def test_a_tower_that_f16_cannot_hold_is_refused(value, cause, seeing, quantize):
    edit_weights(seeing, lambda weights: weights[CONNECTOR][0, 0].fill_(value))
    with pytest.raises(jobs.JobFailed, match=cause):
        quantize(seeing, "Q8_0", **DATA_FREE)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "idefics3", "qwen3_5", "qwen3_vl"])
def test_the_gate_shows_each_kind_of_tower_a_picture(model_type, with_llama_cpp, quantize, tmp_path):
    folder = make_seeing_model(tmp_path / "model", model_type)
    assert quantize(folder, "Q8_0", **DATA_FREE).variants[0].gates["picture"] == "passed"


def test_the_gate_refuses_a_blind_tower_and_another_models(with_llama_cpp, seeing, quantize, tmp_path):
    other = quantize(make_seeing_model(tmp_path / "other", "qwen3_vl"), "Q8_0", **DATA_FREE)
    with pytest.raises(jobs.JobFailed, match=r"(?s)picture failed.*mismatch"):
        quantize(seeing, "Q8_0", mmproj=other.variants[0].shared_files[0], **DATA_FREE)
    edit_weights(seeing, lambda weights: weights[CONNECTOR].zero_())
    with pytest.raises(jobs.JobFailed, match="exactly the same after pictures of two colours"):
        quantize(seeing, "Q8_0", **DATA_FREE)


def test_the_real_smolvlm_names_the_colour_and_a_damaged_projector_does_not(
    with_llama_cpp, quantize, tmp_path
):
    result = quantize(SMOLVLM, "Q8_0", **DATA_FREE)
    assert "Shown a green rectangle, it calls its colour 'Green" in picture_check(result.release).detail
    file = GGUFReader(damaged := shutil.copy(result.variants[0].shared_files[0], tmp_path), "r+")
    next(tensor for tensor in file.tensors if tensor.name == "mm.model.fc.weight").data[:] *= -1
    file.fields["clip.vision.preproc_image_size"].parts[-1][0] = 512  # Fewer tiles, to save time.
    with pytest.raises(jobs.JobFailed, match="though it answers rightly from words"):
        quantize(SMOLVLM, "Q8_0", mmproj=damaged, **DATA_FREE)
