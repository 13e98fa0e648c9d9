"""Files that the old releases, or an earlier version of this package, saved still open."""

import pytest
import torch
from torch.testing import assert_close

from support import PROGRAMS, SAMPLES, run, saving
from support.saving import OLD_RELEASES, OUR_WRAPPERS, STATES, WRAPPERS, Program, sample_model, tolerance

lite, path = saving.lite, saving.path
pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


# What the old releases wrote


def test_no_sample_goes_untested():
    found = {path.relative_to(SAMPLES).as_posix() for path in SAMPLES.glob("*/*.pt")}
    elsewhere = {"format-1/deepspeed.pt", "old-metrics-1/metrics.pt"}  # test_deepspeed.py, test_old_metric_samples.py
    assert found == {*STATES, *WRAPPERS, *OUR_WRAPPERS, *elsewhere}


@pytest.mark.parametrize("release", ["default", "2"])
@pytest.mark.parametrize("sample", STATES)
def test_every_key_layout_loads(sample, release):
    lite = Program("cpu", release=release)
    saved, plain = lite.load(SAMPLES / sample), sample_model()
    model, optimizer = lite.setup(plain, torch.optim.Adam(plain.parameters()))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(plain(saved["input"]), saved["output"])
    assert_close(optimizer.optimizer.state[plain[0].weight]["exp_avg"], saved["optimizer"]["state"][0]["exp_avg"])
    assert (saved["args"].lr, saved["best"], saved["history"].tolist()) == (0.1, 0.25, [0, 1, 2])


@pytest.mark.parametrize("release", OLD_RELEASES)
def test_a_selected_release_reads_and_writes_its_own_layout(release):
    lite = Program(release=release)
    saved, model = lite.load(SAMPLES / release / "single.pt"), lite.setup(sample_model())
    model.load_state_dict(saved["model"])
    assert list(model.state_dict()) == list(saved["model"])
    assert_close(model.state_dict(), saved["model"])


@pytest.mark.parametrize(("release", "sample"), [("1.6", "1.8"), ("1.7", "1.6"), ("1.8", "1.7"), ("1.9", "1.5")])
def test_a_selected_release_says_how_to_read_another_layout(release, sample):
    lite = Program(release=release)
    with pytest.raises(RuntimeError, match="--lightning default"):
        lite.setup(sample_model()).load_state_dict(lite.load(SAMPLES / sample / "single.pt")["model"])


@pytest.mark.parametrize("sample", [*WRAPPERS, *OUR_WRAPPERS])
@pytest.mark.parametrize("trusted", [False, True], ids=["restricted", "trusted"])
def test_a_whole_wrapper_opens_computes_the_same_and_saves_again(lite, path, sample, trusted):
    saved = lite.load(SAMPLES / sample, trusted=trusted)
    wrapper, x = saved["wrapper"], saved["input"]
    dtypes = []
    last = [*wrapper.modules()][-1]
    with last.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype)):
        assert_close(wrapper(x), saved["output"], atol=tolerance(sample), rtol=0)
    assert dtypes == [torch.bfloat16 if "bf16" in sample else torch.float64 if "double" in sample else torch.float32]
    lite.save(wrapper, path)
    assert_close(lite.load(path)(x), wrapper(x))


@pytest.mark.parametrize("release", OLD_RELEASES)
@pytest.mark.parametrize(("wrapper", "state"), [("wrapper.pt", "single.pt"), ("wrapper_ddp.pt", "ddp.pt")])
def test_a_whole_wrapper_keeps_the_keys_of_its_release(lite, release, wrapper, state):
    expected = lite.load(SAMPLES / release / state)["model"]
    assert_close(lite.load(SAMPLES / release / wrapper)["wrapper"].state_dict(), expected)


@pytest.fixture(scope="module")
def under_run(tmp_path_factory):
    return run(PROGRAMS / "read_samples.py", SAMPLES, cwd=tmp_path_factory.mktemp("samples")).result


@pytest.mark.parametrize("sample", [*STATES, *WRAPPERS, *OUR_WRAPPERS])
def test_under_run_every_sample_opens(under_run, sample):
    assert under_run[sample]["load"] == pytest.approx(0, abs=tolerance(sample))


@pytest.mark.parametrize("sample", STATES)
def test_under_run_a_bare_torch_load_takes_plain_data(under_run, sample):
    assert under_run[sample]["torch.load"] == pytest.approx(0, abs=tolerance(sample))


@pytest.fixture(scope="module")
def under_run_of_1_9(tmp_path_factory):
    """Its wrapper has the name of today's, so `torch.load` can only find it when that release is selected."""
    return run("--lightning", "1.9", PROGRAMS / "read_samples.py", SAMPLES, cwd=tmp_path_factory.mktemp("1.9")).result


@pytest.mark.parametrize("sample", [name for name in [*WRAPPERS, *OUR_WRAPPERS] if "ddp" not in name])
def test_under_run_torch_load_opens_a_whole_wrapper(under_run, under_run_of_1_9, sample):
    found = (under_run_of_1_9 if sample.startswith("1.9") else under_run)[sample]
    assert found["torch.load"] == pytest.approx(0, abs=tolerance(sample))
    assert found["torch.load of anything"] == pytest.approx(0, abs=tolerance(sample))


def test_our_wrapper_keeps_the_release_that_wrote_it(lite):
    first_keys = [next(iter(lite.load(SAMPLES / sample)["wrapper"].state_dict())) for sample in OUR_WRAPPERS]
    assert first_keys == ["0.weight", "_module.0.weight"]
