import random

import pytest

from jobs import InputError, load_recipe

RECIPE = """\
model: owner/name
name: 1.10
calibration: data/prose.txt
calibration_tokens: 2048
tensor_types: [ffn_down=q6_k]
variants:
  - Q4_K_M
  - {type: NVFP4, name: plain, method: rtn, tensor_types: [attn_v=Q8_0]}
"""


def load(tmp_path, text, encoding="utf-8", **flags):
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "recipe.yaml", **flags)


def test_variants_inherit_and_paths_are_relative_to_the_file(tmp_path):
    recipe = load(tmp_path, RECIPE)
    calibrated, plain = map(recipe.settled, recipe.variants)
    assert (recipe.name, recipe.calibration_tokens) == ("1.10", 2048)
    assert calibrated.calibration == (str(tmp_path / "data/prose.txt"),)
    assert (plain.label, plain.calibration, plain.tensor_types) == (
        "plain",
        (),
        ("attn_v=Q8_0", "ffn_down=Q6_K"),
    )


def test_flags_override_the_recipe(tmp_path):
    recipe = load(tmp_path, RECIPE, variants=["q8_0"], imatrix="their.dat", name=None)
    (variant,) = map(recipe.settled, recipe.variants)
    assert (recipe.name, variant.type, variant.method, variant.calibration) == ("1.10", "Q8_0", "imatrix", ())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it_is_the_same_recipe(tmp_path, encoding):
    messy = (
        RECIPE.replace("calibration_tokens", "Calibration-Tokens")
        .replace("Q4_K_M", "q4_k_m")
        .replace("rtn", "RTN")
    )
    assert load(tmp_path, "\r\n" + messy.replace("\n", "  \r\n\r\n"), encoding) == load(tmp_path, RECIPE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RECIPE + "eval_txt: a", "unknown key 'eval_txt'. Did you mean eval_text"),
        (RECIPE + "  - {type: Q8_0, metod: rtn}", "variants.2: unknown key 'metod'"),
        (RECIPE + "name: again", "line 9, is not valid YAML: name is given twice"),
        (RECIPE + "imatrix: a.dat", "not both"),
        (RECIPE + "format_version: 2", "Upgrade"),
        (RECIPE + "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("- a list", "must hold `key: value` lines"),
        ("name: a", "No model was given"),
        ("model: " + "[" * 5000, "nested deeper"),
        ("model: &a [*a]", "nested deeper"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 20}]\n" for n in range(9)),
            "limit of 100,000",
        ),
        ("#" * 2**21, "over the limit"),
    ],
    ids=range(12),
)
def test_wrong_recipes_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError) as caught:
        load(tmp_path, text)
    assert cause in str(caught.value)


def test_a_mangled_recipe_never_crashes(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        text = list(RECIPE)
        for _ in range(rng.randrange(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(
                [*"[]{}:,-&*!?|>%\"'\t\n\x07~", "<<: ", "!!set ", "!!bool "]
            )
        try:
            load(tmp_path, "".join(text))
        except InputError:
            refused += 1
    assert refused > 200
