import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import InputError
from raytrain_neuro.config import built_in_spaces
from raytrain_neuro.config.keys import parse_assignments
from raytrain_neuro.config.load import load_space, with_overrides
from raytrain_neuro.config.space import Space
from raytrain_neuro.config.yaml_text import parse_yaml

CLEAN = """task: mtm
train:
  base_lr: {default: 1e-4, low: 1e-5, high: 1e-2, log: true}
  patience: {low: 2, high: 8}
masking.ratio: {choices: [0.2, 0.3]}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, overrides=None):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_space(tmp_path / "s.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize("name", built_in_spaces())
def test_built_in_spaces_load_and_survive_storage(name):
    space = load_space(name)
    assert space.searched
    assert Space.from_json(space.to_json()).to_json() == space.to_json() == with_overrides(space, {}).to_json()


def test_the_mtm_space_searches_rate_ratios_and_patience():
    assert {"train.base_lr", "masking.ratio", "masking.causal_ratio", "train.patience"} <= set(
        load_space("mtm").searched
    )


def test_defaults_come_from_the_space_the_task_or_the_middle(load):
    space = load(CLEAN)
    assert space.defaults() == {"train.base_lr": 1e-4, "train.patience": 5, "masking.ratio": 0.3}
    assert space.searched["train.patience"].integer


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        ("# µ\n\n---\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n  ", "\n\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("task", "Task").replace("base_lr", "BASE_LR").replace("true", "TRUE").replace("1e-4", "1E-04"),
    ],
)
def test_a_space_as_people_save_it_is_the_same_space(load, saved):
    assert load(saved) == load(CLEAN)


def test_set_pins_a_value_and_extends_layers_files(load):
    space = load("extends: mtm\ntrain: {epochs: 3}", parse_assignments(["train.base_lr=2e-3", "data.sessions=a*"]))
    assert "train.base_lr" not in space.searched and "masking.ratio" in space.searched
    assert (space.config().train.base_lr, space.config().train.epochs, space.values["data.sessions"]) == (
        2e-3,
        3,
        ["a*"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {base_lt: 1}", "Did you mean train.base_lr"),
        ("base_lr: 1", "Did you mean train.base_lr"),
        ("data: {bin_size: {choices: [0.01, 0.02]}}", "changes the validation data or its scoring"),
        ("exam: {ratio: {low: 0.1, high: 0.3}}", "changes the validation data or its scoring"),
        ("train: {base_lr: {low: 1, high: 0.1}}", "must be below"),
        ("train: {base_lr: {low: 0, high: 0.1, log: true}}", "log range"),
        ("train: {base_lr: {default: 9, low: 1, high: 2}}", "not among the searched"),
        ("train: {base_lr: [1, 2]}", "ambiguous"),
        ("train: {epochs: {low: 1.5, high: 3}}", "whole"),
        ("train: {epochs: true}", "must be a number"),
        ("train: {base_lr: .nan}", "train.base_lr"),
        ("train:\n  base_lr: 0,01", "with a point"),
        ("masking: {ratio: {choices: [0,1, 0,2]}}", "0,1 is ambiguous"),
        ("masking: {ratio: {low: 0.1, high: 1.5}}", "masking.ratio: must be less than 1"),
        ("model: {width: {choices: [64, 20]}, heads: {choices: [4, 8]}}", "multiple of heads"),
        ("search: {objective: bsp}", "Did you mean bps|Choose from"),
        ("train: {epochs: 1}\ntrain: {seed: 1}", "line 3: train is given twice"),
        ("train: {epochs: 1", "not valid YAML"),
        ("x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("extends: s.yaml", "circle"),
        ("train: {callbacks: nowhere.py:Thing}", "no such file"),
        ("x: " + "[" * 5000, "nested more than"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "aliases"),
        ("#" * 2_000_000, "at most 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_space_is_refused_with_its_file_and_cause(load, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(f"task: mtm\n{text}")
    assert "s.yaml" in str(refusal.value)


def test_the_first_rung_comes_after_warm_up_and_burn_in(load):
    assert load("task: mtm\ntrain: {warmup: {low: 0.1, high: 0.3}}").first_rung() > 0.3
    assert load("task: mtm\ntrain: {burn_in: 10, epochs: {low: 20, high: 99}}").first_rung() > 0.5


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}"]))
def test_any_way_of_writing_a_float_is_a_number(number, style):
    assert parse_yaml(style.format(number), "") == number


@given(st.text("ab:-[]{},#&*!|>'\"%@ \n\t0.e?<", max_size=25))
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        parse_yaml(text, "file")
    except InputError as error:
        assert str(error).startswith("file")


def test_settings_for_a_time_budget_apply_with_one_and_are_checked_without(tmp_path):
    (file := tmp_path / "space.yaml").write_text("extends: mtm\nwith_time_budget: {train.epochs: 77}\n")
    assert [load_space(file, one).values["train.epochs"] for one in ({}, {"search.time_budget": 9})] == [30, 77]
    file.write_text("extends: mtm\nwith_time_budget: {train.epoch: 77}\n")
    with pytest.raises(InputError, match=r"with_time_budget.*train\.epochs"):
        load_space(file)
