"""The bridges for torch give what torch 1.8 and 1.13 gave."""

import pytest
import torch

from fabric_compat.bridges.torch.initializers import samples_by_rejection
from support import run
from support.bridging import Replay, list_unused_bridges, read_recording

PROGRAMS = ("torch_names", "torch_oldest", "torch_seeded")
# These differ from torch 1.13, and the program is warned.
WARNED = {
    "optimizer NAdam": "torch.optim.NAdam",
    "optimizer with decay NAdam": "torch.optim.NAdam",
    "scheduler SequentialLR without warm-up": "SequentialLR(milestones=[0])",
}
# These differ inside built-in functions, which torch recognizes by identity, so they cannot be wrapped.
UNBRIDGED = {
    "random rand bfloat16",
    "random rand half",
    "random randn bfloat16",
    "random randn half",
    "random randint to 2**31",
    "random random_ to 2**31",
    "random multinomial of one with replacement",
}
CASES = [(program, name) for program in PROGRAMS for name in read_recording(program) if name not in WARNED]


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    return {program: Replay(program, tmp_path_factory.mktemp(program)) for program in PROGRAMS}


@pytest.mark.parametrize(("program", "name"), CASES)
def test_a_case_gives_the_old_result(replays, request, program, name):
    if name in UNBRIDGED:
        request.applymarker(pytest.mark.xfail(reason="The manual lists this difference.", strict=False))
    # A checksum adds up the rounding of thousands of numbers. Another stream of random numbers changes it by about 1.
    replays[program].check(name, 1e-6 if program == "torch_oldest" else 1e-4)


@pytest.mark.parametrize("name", WARNED)
def test_a_result_that_is_not_restored_is_warned_of(replays, name):
    with pytest.raises(AssertionError):
        replays["torch_seeded"].check(name, 1e-4)
    assert f"FC613 `{WARNED[name]}`" in replays["torch_seeded"].warnings


def test_every_bridge_is_used_unless_the_installed_torch_does_not_need_it(replays):
    unneeded = {f"torch.{name}" for name in ("qr", "cholesky") if not hasattr(torch._linalg_utils, name)}
    if not samples_by_rejection():
        unneeded.add("torch.nn.init.trunc_normal_")
    assert set(list_unused_bridges("torch", *replays.values())) == unneeded


def test_verbose_is_warned_of_once(replays):
    assert replays["torch_names"].warnings.count("FC611 `lr_scheduler.*(verbose=...)`") == 1


CURRENT_PROGRAM = """
import inspect, json, pickle, warnings
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data


class Printing(lr_scheduler.StepLR):
    def __init__(self, optimizer, verbose):
        self.verbose = verbose
        super().__init__(optimizer, 1)


class Delegating(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def compute(signal):
    restored = torch.istft(torch.stft(signal, 8, return_complex=True), 8)
    restored = restored.masked_fill(restored > 1, 0)
    return nn.functional.dropout(restored.t(), 0.5) + nn.Dropout(0.5)(restored.t())


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model = nn.Transformer(4, 2, 1, 1, 8)
    optimizer = Delegating(pickle.loads(pickle.dumps(torch.optim.Adam(model.parameters()))))
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    Printing(optimizer.inner, verbose=True).step()
    lr_scheduler.ExponentialLR(optimizer.inner, 0.5).step()
    list(data.DataLoader(data.Subset(range(4), [1, 2]), 2))
    nn.functional.dropout(torch.ones(4, 4, 4)[:, 0])
    nn.Dropout().eval()(torch.ones(3, 4).t())
    draw = lambda probs: torch.distributions.Categorical(probs, validate_args=False).sample()
    assert torch.vmap(draw, randomness="different")(torch.eye(3)).tolist() == [0, 1, 2]
    assert inspect.getfullargspec(lr_scheduler.StepLR).args[:4] == ["self", "optimizer", "step_size", "gamma"]
    assert "num_workers" in inspect.getfullargspec(data.DataLoader.__init__).args
    output = torch.compile(compute, backend="aot_eager", fullgraph=True)(torch.ones(2, 32))
codes = [str(warning.message) for warning in caught if "FC6" in str(warning.message)]
print("RESULT", json.dumps({"codes": codes, "shape": list(output.shape)}))
"""


@pytest.mark.full
def test_code_for_todays_torch_compiles_and_gets_no_warning(tmp_path):
    (tmp_path / "current.py").write_text(CURRENT_PROGRAM)
    finished = run("--lightning", "1.7", "current.py", cwd=tmp_path)
    assert finished.result == {"codes": [], "shape": [32, 2]}
    assert "learning rate" not in finished.stdout
