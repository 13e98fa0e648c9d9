"""The old Trainer's arguments become today's, each with its replacement."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabric_compat.config.releases import RELEASES
from fabric_compat.config.settings import Overrides
from fabric_compat.config.trainer_arguments import list_arguments
from fabric_compat.config.trainer_spellings import find_release_accepting
from fabric_compat.translate.trainer import translate_trainer

DDP = 'strategy="ddp_find_unused_parameters_true"'
SPAWN = 'strategy="ddp_spawn_find_unused_parameters_true"'


def translate(release="1.9", **arguments):
    return translate_trainer(arguments, RELEASES[release])


def read_keywords(translation):
    call = ast.parse(str(translation), mode="eval").body
    return {word.arg: ast.literal_eval(word.value) for word in call.keywords}


@pytest.mark.parametrize(
    ("release", "arguments", "parts"),
    [
        ("1.9", {}, ['accelerator="cpu"', "max_epochs=1000"]),
        ("1.4", {"gpus": 2, "accelerator": "ddp", "precision": 16}, ["devices=2", DDP, 'precision="16-mixed"']),
        ("1.0", {"gpus": 2, "distributed_backend": "ddp"}, ["devices=2", DDP]),
        ("1.6", {"gpus": 2}, [SPAWN]),
        ("1.3", {"accelerator": "ddp_cpu", "num_processes": 3}, ['accelerator="cpu"', "devices=3", SPAWN]),
        ("1.4", {"gpus": "3"}, ["devices=[3]"]),
        ("1.5", {"gpus": "3"}, ["devices=3"]),
        ("1.5", {"checkpoint_callback": False}, ["enable_checkpointing=False", "benchmark=False"]),
        ("1.7", {"replace_sampler_ddp": False}, ["use_distributed_sampler=False"]),
        ("1.3", {"reload_dataloaders_every_epoch": True}, ["reload_dataloaders_every_n_epochs=1"]),
    ],
)
def test_old_arguments_become_todays(release, arguments, parts):
    call = str(translate(release, **arguments))
    assert [part for part in parts if part not in call] == [], call


@pytest.mark.parametrize(
    ("arguments", "replacement"),
    [
        ({"resume_from_checkpoint": "a.ckpt"}, '`trainer.fit(..., ckpt_path="a.ckpt")`'),
        ({"progress_bar_refresh_rate": 20}, "`callbacks=[TQDMProgressBar(refresh_rate=20)]`"),
        ({"accumulate_grad_batches": {1: 2}}, "`callbacks=[GradientAccumulationScheduler({1: 2})]`"),
        ({"accelerator": "ddp"}, f"`{DDP}`"),
    ],
)
def test_a_note_gives_the_exact_replacement(arguments, replacement):
    assert replacement in [note.new for note in translate("1.5", **arguments).notes]


@pytest.mark.parametrize("release", [f"1.{minor}" for minor in range(10)])
def test_the_defaults_of_a_release_ask_for_nothing(release):
    defaults = {name: argument.default for name, argument in list_arguments(release).items()}
    assert len(defaults) > 40
    assert translate(release, **defaults).removed == {}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"truncated_bptt_steps": 2}, "truncated_bptt_steps=2 was removed"),
        ({"amp_backend": "apex", "precision": 16}, 'amp_backend="apex" was removed'),
        ({"ipus": 8}, "ipus=8 was removed"),
        ({"accelerator": "ddp2"}, '"ddp2" was removed'),
        ({"strategy": "horovod"}, '"horovod" was removed'),
        ({"strategy": "bagua"}, '"bagua" was removed'),
        ({"gpus": 2, "accelerator": "dp"}, "would multiply the batch size"),
        ({"accelerator": "ddp", "strategy": "ddp_spawn"}, "two strategies"),
        ({"max_epoch": 2}, "max_epochs"),
        ({"early_stop_callback": True}, "no 1.x release had"),
    ],
)
def test_what_is_gone_is_refused_by_name(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        translate("1.5", **arguments)


def test_overrides_replace_the_hardware():
    arguments, overrides = {"gpus": 8, "accelerator": "ddp"}, Overrides(accelerator="cpu", devices=2)
    found = read_keywords(translate_trainer(arguments, RELEASES["1.4"], overrides))
    assert (found["accelerator"], found["devices"]) == ("cpu", 2)


@given(
    st.sampled_from([f"1.{minor}" for minor in range(10)]),
    st.fixed_dictionaries(
        {},
        optional={
            "gpus": st.sampled_from([0, 1, 4, [0, 2], "1,2"]),
            "accelerator": st.sampled_from(["ddp", "ddp_spawn"]),
            "precision": st.sampled_from([32, 64]),
            "checkpoint_callback": st.booleans(),
            "max_steps": st.sampled_from([None, 10]),
        },
    ),
)
def test_a_translated_call_translates_to_itself(release, arguments):
    keywords = read_keywords(translate(release, **arguments))
    assert read_keywords(translate(release, **keywords)) == keywords


@pytest.mark.parametrize(
    ("arguments", "release"),
    [
        ({"accelerator": "gpu", "devices": 2}, None),
        ({"gpus": 1}, "1.9"),
        ({"gpus": 1, "accelerator": "ddp"}, "1.6"),
        ({"distributed_backend": "ddp"}, "1.4"),
    ],
)
def test_old_arguments_select_the_newest_release_that_had_them(arguments, release):
    assert find_release_accepting(arguments) == release
