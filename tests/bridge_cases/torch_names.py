"""The names and signatures of torch 1.13 that today's torch no longer has."""

import copy
import inspect
import io
import pickle
from collections import defaultdict
from contextlib import redirect_stdout
from functools import partial

import torch
from recording import case, main
from seeding import summarize
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils import data


def build_optimizer():
    weights = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    return optim.SGD([{"params": weights[:1]}, {"params": weights[1:], "lr": 0.5}], lr=1.0, momentum=0.9)


def print_steps(build, *epochs):
    optimizer = build_optimizer()
    with redirect_stdout(io.StringIO()) as output:
        scheduler = build(optimizer)
        for epoch in epochs or [None]:
            optimizer.step()
            if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
                scheduler.step(1.0)
                scheduler.step(2.0, epoch)
            else:
                scheduler.step(epoch)
    return [output.getvalue(), scheduler.verbose]


# All the arguments between `optimizer` and `verbose`.
SCHEDULERS = {
    "LambdaLR": (lambda epoch: 0.5**epoch, -1),
    "MultiplicativeLR": (lambda epoch: 0.5, -1),
    "StepLR": (1, 0.5, -1),
    "MultiStepLR": ([1], 0.5, -1),
    "ConstantLR": (0.5, 1, -1),
    "LinearLR": (0.5, 1.0, 4, -1),
    "ExponentialLR": (0.5, -1),
    "PolynomialLR": (4, 2.0, -1),
    "CosineAnnealingLR": (4, 0.1, -1),
    "ReduceLROnPlateau": ("min", 0.5, 0, 1e-4, "rel", 0, [0, 0.5], 1e-8),
    "CyclicLR": (0.1, 1.0, 2, None, "triangular", 1.0, None, "cycle", True, 0.8, 0.9, -1),
    "CosineAnnealingWarmRestarts": (3, 1, 0, -1),
    "OneCycleLR": (1.0, 10, None, None, 0.3, "cos", True, 0.85, 0.95, 25.0, 1e4, False, -1),
}


def pass_verbose(cls, args):
    printed = print_steps(lambda optimizer: cls(optimizer, *args, True))
    assert printed == print_steps(lambda optimizer: cls(optimizer, *args, verbose=True))
    return [printed, print_steps(lambda optimizer: cls(optimizer, *args, verbose=False))]


for name, arguments in SCHEDULERS.items():
    case(partial(pass_verbose, getattr(lr_scheduler, name), arguments), f"verbose {name}")


@case
def verbose_with_epochs():
    return [
        print_steps(partial(lr_scheduler.StepLR, step_size=2, verbose=True), 3),
        print_steps(partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3, verbose=True), 0.25, 4),
        print_steps(partial(lr_scheduler.ReduceLROnPlateau, patience=0, verbose=True), 7.5),
    ]


@case
def verbose_sequence():
    optimizer = build_optimizer()
    parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2], -1, False).get_last_lr()


class Halving(lr_scheduler._LRScheduler):
    def __init__(self, optimizer, *args):
        super().__init__(optimizer, *args)

    def get_lr(self):
        self.print_lr(self.verbose, "own", 0.125)
        return [rate * 0.5**self.last_epoch for rate in self.base_lrs]


class OwnVerbose(lr_scheduler.StepLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, step_size=1, verbose=True)
        self.verbose = False


@case
def verbose_subclasses():
    return [print_steps(build) for build in (Halving, lambda optimizer: Halving(optimizer, -1, True), OwnVerbose)]


@case
def scheduler_base_class():
    builders = (Halving, partial(lr_scheduler.StepLR, step_size=1), partial(optim.swa_utils.SWALR, swa_lr=0.1))
    schedulers = [build(build_optimizer()) for build in (*builders, lr_scheduler.ReduceLROnPlateau)]
    return [isinstance(scheduler, lr_scheduler._LRScheduler) for scheduler in schedulers]


@case
def plateau_is_better():
    plateau = lr_scheduler.ReduceLROnPlateau(build_optimizer(), "max")
    return [plateau.is_better(2.0, 1.0), plateau.is_better(1.0, 2.0)]


class Lookahead(optim.Optimizer):
    """Wraps an optimizer without calling `Optimizer.__init__`, and inherits everything but `step`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state = defaultdict(dict)

    def __getstate__(self):
        return {**super().__getstate__(), "inner": self.inner}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups

    def step(self, closure=None):
        self.inner.step()
        for weight in list_weights(self):
            slow = self.state[weight].setdefault("slow", weight.detach().clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


def list_weights(optimizer):
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def take_step(optimizer):
    sum(weight.sin().sum() for weight in list_weights(optimizer)).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    return [weight.detach().clone() for weight in list_weights(optimizer)]


def use_lookahead(first_use):
    """Start with one use of a class that torch has not seen, and then use the first and a second instance fully."""
    name = f"Lookahead{len(globals())}"
    cls = globals()[name] = type(name, (Lookahead,), {"__module__": __name__})
    first, second = cls(build_optimizer()), cls(build_optimizer())
    first_use(first)
    scheduler = lr_scheduler.StepLR(second, 1, 0.5)
    take_step(second)
    scheduler.step()
    first.load_state_dict(copy.deepcopy(second.state_dict()))
    return [
        take_step(first),
        take_step(second),
        take_step(pickle.loads(pickle.dumps(first))),
        first.state_dict()["state"],
    ]


for name, first_use in {
    "zero_grad": lambda optimizer: optimizer.zero_grad(),
    "state_dict": lambda optimizer: optimizer.state_dict(),
    "load_state_dict": lambda optimizer: optimizer.load_state_dict(build_optimizer().state_dict()),
    "deepcopy": copy.deepcopy,
}.items():
    case(partial(use_lookahead, first_use), f"Lookahead {name}")


@case
def multi_tensor():
    return take_step(torch.optim._multi_tensor.AdamW([nn.Parameter(torch.ones(2))], lr=0.1))


@case
def moved_names():
    from torch._six import inf, string_classes
    from torch._utils import _accumulate
    from torch.optim.adamw import Optimizer
    from torch.optim.sgd import required

    sums = list(_accumulate([1, 2, 3]))
    return [inf > 1e300, isinstance(b"", string_classes), sums, Optimizer is optim.Optimizer, repr(required)]


@case
def type_variables():
    modules = (data.dataloader, data.dataset, data.distributed, data.sampler)
    return [repr(module.T_co) for module in modules]


@case
def assert_allclose():
    return torch.testing.assert_allclose(torch.ones(2), [1, 1.00001])


class Backwards(data.Sampler):
    def __init__(self, items):
        super().__init__(items)
        self.count = len(items)

    def __iter__(self):
        return reversed(range(self.count))


@case
def loader_arguments():
    return list(data.DataLoader(range(4), 2, sampler=Backwards(range(4)), num_workers=0, prefetch_factor=2))


class Doubled(data.Subset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)


class Negated(data.Subset):
    def __init__(self, subset):
        self.dataset, self.indices = subset.dataset, subset.indices

    def __getitem__(self, index):
        return -super().__getitem__(index)


@case
def subset_subclasses():
    doubled = Doubled(range(10), [7, 2, 5])
    return [list(data.DataLoader(items, 2)) for items in (doubled, Negated(doubled), data.Subset(doubled, [2, 0]))]


class EncoderLayer(nn.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        return super().forward(src, src_mask, src_key_padding_mask) + src_key_padding_mask.t()[..., None]


class DecoderLayer(nn.TransformerDecoderLayer):
    def forward(self, tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask):
        return 2 * super().forward(tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)


@case
def transformer_layers():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(EncoderLayer(4, 2, 8, 0.0), 2, nn.LayerNorm(4))
    decoder = nn.TransformerDecoder(decoder_layer=DecoderLayer(4, 2, 8, 0.0), num_layers=2)
    model = pickle.loads(pickle.dumps(nn.Transformer(4, 2, custom_encoder=encoder, custom_decoder=decoder)))
    padding, future = torch.tensor([[False, False, True]] * 2), torch.ones(3, 3).triu(1).bool()
    return summarize(model(torch.randn(3, 2, 4), torch.randn(3, 2, 4), future, future, src_key_padding_mask=padding))


SIGNAL, WINDOW = torch.arange(32.0).sin().double(), torch.hann_window(8).double()


@case
def real_spectra():
    spectrum = torch.stft(SIGNAL, 8, window=WINDOW)
    signals = [torch.istft(spectrum, 8, window=WINDOW), spectrum.istft(8, window=WINDOW)]
    return [list(spectrum.shape), summarize(spectrum), summarize(SIGNAL.stft(8, 4)), summarize(signals)]


@case
def complex_spectra():
    spectrum = torch.stft(SIGNAL * 1j, 8, window=WINDOW)
    return [spectrum.is_complex(), list(torch.istft(spectrum, 8, window=WINDOW).shape)]


def drop_and_invert(spectrum):
    signal = torch.istft(torch.stft(spectrum, 8, return_complex=True), 8)
    return nn.functional.dropout(signal, 0.5, False)


@case
def wrapped_functions_still_script_and_pickle():
    scripted = torch.jit.script(drop_and_invert)(SIGNAL)
    copied = pickle.loads(pickle.dumps(torch.istft)) is torch.istft
    layer = torch.jit.script(nn.Dropout(0.5).eval())
    traced = torch.fx.symbolic_trace(lambda value: nn.functional.dropout(value.t(), 0.5, False))
    signature = list(inspect.signature(lr_scheduler.StepLR).parameters)[:4]
    return [summarize([scripted, layer(SIGNAL), traced(SIGNAL)]), copied, signature]


@case
def checkpointed_dropout_repeats_its_mask():
    from torch.utils.checkpoint import checkpoint

    found = []
    for function in (nn.Dropout(), lambda value: nn.functional.dropout(value)):
        for is_reentrant in (True, False):
            value = torch.ones(5, 6, requires_grad=True)
            output = checkpoint(function, value.t(), use_reentrant=is_reentrant)
            output.sum().backward()
            found.append(torch.equal(output, value.grad.t()))
    return found


@case
def whole_betas():
    weight = nn.Parameter(torch.ones(2))
    for optimizer in (optim.Adam([weight], 0.1, (0, 0.9)), optim.AdamW([weight], lr=0.1, betas=[0, 0.99])):
        for _ in range(2):
            weight.grad = weight.detach() ** 2
            optimizer.step()
    return weight


@case
def byte_masks():
    values, mask, source = torch.arange(3.0), torch.ByteTensor([1, 0, 1]), torch.tensor([7.0, 8.0])
    filled = [values.masked_fill(mask, 5), values.clone().masked_fill_(mask=mask, value=6)]
    scattered = [values.masked_scatter(mask, source), values.clone().masked_scatter_(mask, source)]
    return [*filled, *scattered, values.masked_select(mask)]


if __name__ == "__main__":
    main()
