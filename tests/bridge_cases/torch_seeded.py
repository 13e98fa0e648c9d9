"""Seeded results of torch 1.13. Most need no bridge, and are here so that a torch which changes one fails a test."""

from functools import partial

import torch
import torch.nn.functional as F
from recording import case, main
from seeding import add_seeded_cases
from torch import distributions, nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.utils import data


def initialize(name, *args, shape=(6, 8), dtype=torch.float32, **kwargs):
    return lambda: getattr(nn.init, name)(torch.empty(shape, dtype=dtype), *args, **kwargs)


PLAIN = "uniform_ normal_ trunc_normal_ xavier_uniform_ xavier_normal_ kaiming_uniform_ kaiming_normal_ orthogonal_"
add_seeded_cases("init", {name: initialize(name) for name in [*PLAIN.split(), "eye_", "ones_", "zeros_"]})
add_seeded_cases("small init", {name: initialize(name, shape=(2, 3)) for name in PLAIN.split()})
add_seeded_cases("double init", {name: initialize(name, dtype=torch.float64) for name in PLAIN.split()})
add_seeded_cases(
    "init",
    {
        "constant_": initialize("constant_", 0.3),
        "dirac_": initialize("dirac_", shape=(4, 4, 3)),
        "sparse_": initialize("sparse_", 0.5),
        "fan_out": initialize("kaiming_normal_", mode="fan_out", nonlinearity="relu", shape=(4, 3, 3, 3)),
        "narrow trunc_normal_": initialize("trunc_normal_", std=0.02),
        "tail of trunc_normal_": initialize("trunc_normal_", 0.5, 2.0, a=1.0, b=1.5),
        "trunc_normal_ of a parameter": lambda: nn.init.trunc_normal_(tensor=nn.Parameter(torch.zeros(40))),
    },
)


def train_layer(build, *shapes):
    """Return a layer's output in training mode, its gradients and its state."""
    layer = build()
    inputs = [torch.randint(5, (2, 3)) if shape == "indices" else torch.randn(shape) for shape in shapes]
    output = layer(*(tensor.requires_grad_(tensor.is_floating_point()) for tensor in inputs))
    output = output[0] if isinstance(output, tuple) else output
    output.sin().mean().backward()
    return [output, layer, [tensor.grad for tensor in (*inputs, *layer.parameters()) if tensor.grad is not None]]


ROWS, LINE, IMAGE, VOLUME = (3, 4), (2, 4, 4), (2, 4, 5, 5), (2, 4, 3, 3, 3)
LAYERS = {
    "Linear": (partial(nn.Linear, 4, 5), ROWS),
    "LazyLinear": (partial(nn.LazyLinear, 5), ROWS),
    "Bilinear": (partial(nn.Bilinear, 4, 4, 2), ROWS, ROWS),
    "Embedding": (partial(nn.Embedding, 5, 4, padding_idx=1), "indices"),
    "EmbeddingBag": (partial(nn.EmbeddingBag, 5, 4), "indices"),
    "LayerNorm": (partial(nn.LayerNorm, 4), ROWS),
    "GroupNorm": (partial(nn.GroupNorm, 2, 4), IMAGE),
    "Upsample": (partial(nn.Upsample, scale_factor=1.5, mode="bicubic", align_corners=False), IMAGE),
    "FractionalMaxPool2d": (partial(nn.FractionalMaxPool2d, 2, 3), IMAGE),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(4, 5)), ROWS),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 5)), ROWS),
    "parametrized spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 5)), ROWS),
    "MultiheadAttention": (partial(nn.MultiheadAttention, 4, 2, 0.2), LINE, LINE, LINE),
    "MultiheadAttention add_bias_kv": (partial(nn.MultiheadAttention, 4, 2, add_bias_kv=True), LINE, LINE, LINE),
    "TransformerEncoderLayer": (partial(nn.TransformerEncoderLayer, 4, 2, 8), LINE),
    "TransformerEncoderLayer batch_first": (partial(nn.TransformerEncoderLayer, 4, 2, 8, batch_first=True), LINE),
    "TransformerDecoderLayer": (partial(nn.TransformerDecoderLayer, 4, 2, 8), LINE, LINE),
    "Transformer": (partial(nn.Transformer, 4, 2, 2, 2, 8), LINE, LINE),
    "Transformer batch_first": (partial(nn.Transformer, 4, 2, 2, 2, 8, batch_first=True), LINE, LINE),
}
for rank, shape in enumerate((LINE, IMAGE, VOLUME), 1):
    for kind, args in {"Conv": (4, 2, 3), "ConvTranspose": (4, 2, 3), "BatchNorm": (4,), "InstanceNorm": (4,)}.items():
        LAYERS[f"{kind}{rank}d"] = (partial(getattr(nn, f"{kind}{rank}d"), *args), shape)
    LAYERS[f"Dropout{rank}d"] = (getattr(nn, f"Dropout{rank}d"), shape)
for kind in ("RNN", "LSTM", "GRU"):
    LAYERS[kind] = (partial(getattr(nn, kind), 4, 3, 2, dropout=0.3, bidirectional=True), LINE)
    LAYERS[f"{kind}Cell"] = (partial(getattr(nn, f"{kind}Cell"), 4, 3), ROWS)
for kind in ("Dropout", "AlphaDropout", "FeatureAlphaDropout", "RReLU", "PReLU", "GELU", "SiLU", "Mish", "Hardswish"):
    LAYERS[kind] = (getattr(nn, kind), IMAGE)
add_seeded_cases("layer", {name: partial(train_layer, *layer) for name, layer in LAYERS.items()})

WEIGHTS = torch.linspace(0.1, 0.9, 20)
add_seeded_cases(
    "random",
    {
        "rand": lambda: [torch.rand(3), torch.rand(40), torch.rand(40, dtype=torch.float64), torch.rand_like(WEIGHTS)],
        "randn": lambda: [torch.randn(3), torch.randn(40), torch.randn(40, dtype=torch.float64)],
        "rand bfloat16": lambda: torch.rand(40, dtype=torch.bfloat16),
        "randn bfloat16": lambda: torch.randn(40, dtype=torch.bfloat16),
        "rand half": lambda: torch.rand(40, dtype=torch.float16),
        "randn half": lambda: torch.randn(40, dtype=torch.float16),
        "randn_like transposed": lambda: torch.randn_like(torch.empty(5, 8).t()),
        "randint": lambda: [torch.randint(10, (20,)), torch.randint_like(WEIGHTS, 3, 9)],
        "randint to 2**31": lambda: torch.randint(2**31, (3,)) % 1000,
        "randint to 2**32": lambda: torch.randint(2**32, (3,)) % 1000,
        "random_ to 2**31": lambda: torch.empty(3, dtype=torch.int64).random_(2**31) % 1000,
        "random_": lambda: torch.empty(3, dtype=torch.int64).random_() % 1000,
        "randperm": lambda: [torch.randperm(20), torch.randperm(40000)],
        "normal": lambda: [torch.normal(WEIGHTS, WEIGHTS), torch.normal(0.0, 2.0, (20,))],
        "bernoulli": lambda: [torch.bernoulli(WEIGHTS), torch.empty(20).bernoulli_(0.3)],
        "poisson": lambda: torch.poisson(WEIGHTS * 20),
        "multinomial": lambda: torch.multinomial(WEIGHTS, 8),
        "multinomial of one": lambda: torch.multinomial(WEIGHTS.expand(9, 20), 1),
        "multinomial of one with replacement": lambda: torch.multinomial(WEIGHTS.expand(9, 20), 1, True),
        "multinomial with replacement": lambda: torch.multinomial(WEIGHTS, 8, True),
        "exponential_": lambda: torch.empty(20).exponential_(),
        "geometric_": lambda: torch.empty(20).geometric_(0.3),
        "log_normal_": lambda: torch.empty(20).log_normal_(0, 0.5),
        "cauchy_": lambda: torch.empty(20).cauchy_().atan(),
        "dropout transposed": lambda: F.dropout(torch.rand(4, 5).t(), 0.3),
        "dropout transposed in place": lambda: F.dropout(input=torch.rand(4, 5).t(), inplace=True),
        "dropout channels_last": lambda: F.dropout(torch.rand(IMAGE).to(memory_format=torch.channels_last)),
        "dropout sliced": lambda: F.dropout(torch.rand(IMAGE)[:, 0, ::2]),
        "dropout expanded": lambda: F.dropout(WEIGHTS.expand(3, 20)),
        "gumbel_softmax": lambda: F.gumbel_softmax(WEIGHTS),
        "Categorical": lambda: distributions.Categorical(WEIGHTS.expand(9, 20)).sample(),
        "Categorical of logits": lambda: distributions.Categorical(logits=torch.randn(IMAGE)).sample((1,)),
        "OneHotCategorical": lambda: distributions.OneHotCategorical(WEIGHTS).sample(),
        "Categorical many": lambda: distributions.Categorical(WEIGHTS).sample((9,)),
        "MultivariateNormal": lambda: distributions.MultivariateNormal(WEIGHTS, WEIGHTS.diag()).sample(),
    },
)
for kind, count in {"Normal": 2, "Beta": 2, "Gamma": 2, "Laplace": 2, "Gumbel": 2, "Dirichlet": 1}.items():
    add_seeded_cases("random", {kind: getattr(distributions, kind)(*[WEIGHTS] * count).sample})


def read_twice(iterable):
    return [list(iterable), list(iterable)]


def seed_generator():
    return torch.Generator().manual_seed(1)


class Noise(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + torch.rand(())


ITEMS = range(20)
add_seeded_cases(
    "data",
    {
        "RandomSampler": lambda: read_twice(data.RandomSampler(ITEMS)),
        "RandomSampler with replacement": lambda: read_twice(data.RandomSampler(ITEMS, True, 40)),
        "RandomSampler with a generator": lambda: read_twice(data.RandomSampler(ITEMS, generator=seed_generator())),
        "SubsetRandomSampler": lambda: read_twice(data.SubsetRandomSampler(ITEMS)),
        "WeightedRandomSampler": lambda: read_twice(data.WeightedRandomSampler(WEIGHTS, 9)),
        "WeightedRandomSampler without replacement": lambda: read_twice(data.WeightedRandomSampler(WEIGHTS, 9, False)),
        "DistributedSampler": lambda: read_twice(data.DistributedSampler(ITEMS, 3, 1, seed=4)),
        "random_split": lambda: [part.indices for part in data.random_split(ITEMS, [15, 5])],
        "random_split by fractions": lambda: [part.indices for part in data.random_split(ITEMS, [0.33, 0.67])],
        "DataLoader": lambda: read_twice(data.DataLoader(Noise(), 4, shuffle=True)),
        "DataLoader with a generator": lambda: read_twice(data.DataLoader(ITEMS, 4, True, generator=seed_generator())),
        "DataLoader with a worker": lambda: read_twice(data.DataLoader(Noise(), 4, True, num_workers=1)),
    },
)


def optimize(name, **options):
    weight = nn.Parameter(torch.randn(8))
    optimizer = getattr(optim, name)([weight], lr=0.1, **options)

    def compute_loss():
        optimizer.zero_grad()
        loss = ((weight - WEIGHTS[:8]).square() + 1).sqrt().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(weight, 1.8)
        return loss

    for _ in range(8):
        optimizer.step(compute_loss)
    return weight


def optimize_with_lbfgs():
    """On the clipped gradients of `optimize`, LBFGS diverges, and its result then depends on the processor."""
    weight = nn.Parameter(torch.randn(8))
    optimizer = optim.LBFGS([weight], lr=0.5, max_iter=2)

    def compute_loss():
        optimizer.zero_grad()
        loss = ((weight - WEIGHTS[:8]).square() * torch.arange(1, 9)).sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(compute_loss)
    return weight


for kind in ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "SGD"):
    add_seeded_cases("optimizer", {kind: partial(optimize, kind)})
    add_seeded_cases("optimizer with decay", {kind: partial(optimize, kind, weight_decay=0.1)})
add_seeded_cases(
    "optimizer",
    {
        "Rprop": partial(optimize, "Rprop"),
        "LBFGS": optimize_with_lbfgs,
        "amsgrad": partial(optimize, "Adam", amsgrad=True),
        "nesterov": partial(optimize, "SGD", momentum=0.9, nesterov=True),
        "dampening": partial(optimize, "SGD", momentum=0.9, dampening=0.5),
        "centered": partial(optimize, "RMSprop", momentum=0.9, centered=True),
    },
)


def list_rates(build, resume_at=None, resumed_rate=None):
    """Return the rates of ten steps. A resumed scheduler is built anew with `last_epoch`, as many programs do."""
    optimizer = optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0, momentum=0.9)
    scheduler, rates = build(optimizer), []
    for step in range(10):
        if step == resume_at:
            optimizer.param_groups[0]["lr"] = resumed_rate or optimizer.param_groups[0]["lr"]
            scheduler = build(optimizer, last_epoch=step - 1)
        rates.append(round(optimizer.param_groups[0]["lr"], 9))
        optimizer.step()
        scheduler.step(*([1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []))
    return rates


SCHEDULERS = {
    "LambdaLR": {"lr_lambda": lambda epoch: 1 / (epoch + 1)},
    "MultiplicativeLR": {"lr_lambda": lambda epoch: 0.5},
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [0, 4, 7], "gamma": 0.5},
    "ConstantLR": {"total_iters": 4},
    "LinearLR": {"total_iters": 6},
    "ExponentialLR": {"gamma": 0.5},
    "PolynomialLR": {"total_iters": 8, "power": 2},
    "CosineAnnealingLR": {"T_max": 6, "eta_min": 0.1},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 3, "mode": "triangular2"},
    "OneCycleLR": {"max_lr": 1.0, "total_steps": 11},
}
for kind, options in SCHEDULERS.items():
    build = partial(getattr(lr_scheduler, kind), **options)
    case(partial(list_rates, build), f"scheduler {kind}")
    case(partial(list_rates, build, resume_at=4), f"resumed scheduler {kind}")
    case(partial(list_rates, build, resume_at=4, resumed_rate=1.0), f"resumed scheduler {kind} at the first rate")


def build_parts(optimizer, *names):
    return [getattr(lr_scheduler, name)(optimizer, **SCHEDULERS[name]) for name in names]


def build_sequence(second, milestone, optimizer):
    return lr_scheduler.SequentialLR(optimizer, build_parts(optimizer, "LinearLR", second), [milestone])


for name, build in {
    "ReduceLROnPlateau": partial(lr_scheduler.ReduceLROnPlateau, patience=1, cooldown=1),
    "SWALR": partial(swa_utils.SWALR, swa_lr=0.1, anneal_epochs=5),
    "ChainedScheduler": lambda optimizer: lr_scheduler.ChainedScheduler(build_parts(optimizer, "LinearLR", "StepLR")),
    "SequentialLR": partial(build_sequence, "CosineAnnealingLR", 3),
    "SequentialLR with restarts": partial(build_sequence, "CosineAnnealingWarmRestarts", 3),
    "SequentialLR without warm-up": partial(build_sequence, "CosineAnnealingLR", 0),
}.items():
    case(partial(list_rates, build), f"scheduler {name}")


def average_models(**options):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    average = swa_utils.AveragedModel(model, **options)
    for _ in range(3):
        nn.init.normal_(model[0].weight)
        model(torch.randn(ROWS))
        average.update_parameters(model)
    return average


add_seeded_cases("AveragedModel", {"plain": average_models, "use_buffers": partial(average_models, use_buffers=True)})

if __name__ == "__main__":
    main()
