"""The private names of other libraries that we use. A release that drops one fails here, by name.

Private names are imported only in `internals`. Those used as attributes, overrides or strings are listed below.
torch-xla's and `fully_shard`'s are pinned by the tests that train through them, and the bridges' by their recordings.
"""

import ast
import re
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy

from fabric_compat.comm.observing import read_collectives
from fabric_compat.internals import torch as internals
from fabric_compat.internals.fabric import InnerFabric
from fabric_compat.internals.fabric_launchers import start_method
from fabric_compat.internals.fabric_strategies import get_collective_timeout, set_default_backend
from fabric_compat.internals.torch_autograd import call_after_backward, is_in_backward
from fabric_compat.internals.torch_distributed import get_group_timeout, get_rendezvous_handlers
from fabric_compat.internals.torch_optim import hand_over_unscaled
from fabric_compat.internals.trainer import DISTRIBUTIONS, TrainerPackage, require_private_names
from fabric_compat.translate.spec import STRATEGY_ATTRIBUTES
from support import ROOT

SOURCE = ROOT / "src" / "fabric_compat"
LIBRARIES = ("torch", "lightning", "pytorch_lightning", "deepspeed")
# By the folder or file of the library that has to mention them.
NAMES = {
    "lightning/fabric": """
        _backward_sync_control _checkpoint_io _config_initialized _configure_launcher _dataloader _ddp_kwargs
        _deepspeed_engine _desired_dtype _fabric _fabric_module_initialized _fabric_optimizers _format_config
        _forward_methods _forward_module _fsdp_kwargs _in_fabric_backward _init_deepspeed_distributed _launched
        _launcher _load_config _loader _num_iter_calls _original_module _precision _redirection_through_forward
        _set_deepspeed_activation_checkpointing _setup_distributed _start_method _strategy _sync_module_states
        _experiment _ExperimentWriter _fs
    """,
    "lightning/pytorch": """
        _SUPPORTED_MODES _accumulated_batches_reached _call_and_handle_interrupt _call_strategy_hook _callback_metrics
        _can_stop_early _checkpoint_connector _data_connector _data_fetcher _data_source _detect_anomaly
        _every_n_epochs _every_n_train_steps _first_loop_iter _get _get_cache _hpc_resume_path _interrupt
        _is_sequential _last_checkpoint_saved _lightning_optimizers _logger_connector _mode _monitor_candidates
        _num_ready_batches_reached _on_after_fetch _on_before_fetch _on_before_zero_grad _optimizer_zero_grad
        _pl_migrate_checkpoint _predictions _prefix _register_signal _results _run_sanity_check _save_last_checkpoint
        _save_on_train_epoch_end _save_topk_checkpoint _should_check_val_epoch _should_save_on_train_epoch_end
        _should_skip_saving_checkpoint _signal_connector _skip_backward _teardown _train_time_interval _trainer
        _update_learning_rates
    """,
    "torch/nn/modules/module.py": """
        _apply _buffers _load_from_state_dict _metadata _modules _non_persistent_buffers_set
        _parameters _save_to_state_dict _load_state_dict_post_hooks _load_state_dict_pre_hooks _state_dict_hooks
        _state_dict_pre_hooks
    """,
    "torch/utils/data/dataloader.py": """
        _BaseDataLoaderIter _dataset_fetcher _get_iterator _reset _try_put_index _worker_queue_idx_cycle
    """,
    "torch/distributed/fsdp": """
        _contiguities _flat_param _fsdp_flattened _handle _inter_node_pg _local_shard _param_extensions _params _shapes
        _shard_param_infos _training_state _use_orig_params
    """,
    "torchdata/stateful_dataloader": "_finished _initial_iter_for_state_dict _iterator _num_yielded",
    "transformers/modeling_utils.py": """
        _from_config _keep_in_fp32_modules _keep_in_fp32_modules_strict _keys_to_ignore_on_load_missing
        _keys_to_ignore_on_load_unexpected _keys_to_ignore_on_save _no_split_modules
    """,
    "transformers/integrations/moe.py": "_is_expert_parallel",
    "torch/nn/modules/rnn.py": "_flat_weight_refs _init_flat_weights",
    "torch/optim/lr_scheduler.py": "_opt_called",
    "torch/amp/grad_scaler.py": "_unscale_grads_",
    "torch/_C/__init__.pyi": "_base _version",
    "torchmetrics": """
        _cache _computed _copy_state_dict _defaults _equal_metric_states _is_synced _num_vals_seen _reductions
        _sync_dist _to_sync _update_count _wrap_compute _wrap_update
    """,
    "deepspeed/runtime": """
        _backward_epilogue _backward_prologue _ds_z3_gathered_param_context_depth _epilogue_ran_this_backward
        _hp_mapping _offload_accumulated_param_ids _offload_partition_only_param_ids _offload_unpublished_param_ids
        _release_preflattened_grad_buffers _running_engine_backward _support_torch_style_backward
    """,
}
# The environment with the oldest torch lacks these libraries.
MARKS = {"deepspeed": pytest.mark.deepspeed, "torchdata": pytest.mark.slow, "transformers": pytest.mark.slow}
# Those of the standard library, of torch-xla, and torch's own private packages.
NOT_LISTED = {
    "_current_frames",
    "_exit",
    "_getframe",
    "_reconstructor",
    "_register_atexit",
    "_xoptions",
    "_C",
    "_nn",
    "_XLAC",
    "_parallel_loader_kwargs",
    "_xla_runtime_is_initialized",
    "_xla_sync_live_tensors",
}


@cache
def parse_source():
    """Return the nodes of each file, by its path."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}
    return {path.relative_to(SOURCE).as_posix(): list(ast.walk(tree)) for path, tree in trees.items()}


def imports_private_name(node):
    if not (isinstance(node, ast.ImportFrom) and node.module.startswith(LIBRARIES)):
        return False
    return any("._" in f"{node.module}.{alias.name}" for alias in node.names)


def test_only_internals_imports_private_names():
    importers = [path for path, nodes in parse_source().items() if any(map(imports_private_name, nodes))]
    assert {path.partition("/")[0] for path in importers} == {"internals"}, importers


@pytest.mark.parametrize(
    "place", [pytest.param(place, marks=MARKS.get(place.partition("/")[0], ())) for place in NAMES]
)
def test_the_library_has_the_listed_names(place):
    path = Path(find_spec(place.partition("/")[0]).origin).parents[1] / place
    files = path.rglob("*.py") if path.is_dir() else [path]
    words = {word for file in files for word in re.findall(r"\b_\w+", file.read_text(encoding="utf-8"))}
    assert set(NAMES[place].split()) - words == set()


def test_the_list_has_every_private_attribute_that_we_read_and_never_define():
    read, defined = set(), set()
    for path, nodes in parse_source().items():
        for node in nodes:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                defined.add(node.name)
            elif isinstance(node, (ast.Attribute, ast.Name)) and isinstance(node.ctx, ast.Store):
                defined.add(node.attr if isinstance(node, ast.Attribute) else node.id)
            elif isinstance(node, ast.keyword):  # As in `vars(layer).update(_mesh_split=split)`.
                defined.add(node.arg)
            elif isinstance(node, ast.Attribute) and not path.startswith(("internals/", "bridges/")):
                read.add(node.attr)
    listed = {name for names in NAMES.values() for name in names.split()}
    assert {name for name in read - defined if re.match(r"_[^_]", name)} - listed - NOT_LISTED == set()


def test_the_list_has_no_name_that_we_no_longer_use():
    source = "".join(path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    assert {name for names in NAMES.values() for name in names.split()} - set(re.findall(r"\w+", source)) == set()


def test_fabric_keeps_its_state_where_we_look():
    callback = object()
    fabric = InnerFabric(accelerator="cpu", devices=2, strategy="ddp", callbacks=[callback])
    assert fabric.connector.strategy is fabric.strategy
    assert fabric.callbacks == [callback]
    fabric.count_model()
    assert fabric.models_set_up == 1
    with pytest.raises(RuntimeError, match="launch"):
        fabric.require_launched()
    fabric.mark_launched()
    fabric.require_launched()
    with pytest.raises(ValueError, match="at least one optimizer"):
        fabric.require_separate_optimizer_setup([])


@pytest.mark.parametrize(("name", "method"), [("auto", None), ("ddp", "popen"), ("ddp_fork", "fork")])
def test_the_start_method(name, method):
    assert start_method(InnerFabric(accelerator="cpu", devices=1, strategy=name).strategy) == method


def test_strategies_keep_their_arguments_where_we_look():
    strategy = DDPStrategy(timeout=timedelta(seconds=5))
    assert set(STRATEGY_ATTRIBUTES.values()) <= {*vars(strategy), *vars(SingleDeviceStrategy())}
    assert get_collective_timeout(strategy) == timedelta(seconds=5)
    assert set_default_backend(strategy, "mpi")
    assert strategy.process_group_backend == "mpi"


def test_the_flight_recorder_and_the_timeout_are_read(tmp_path):
    address, timeout = (tmp_path / "store").as_uri(), timedelta(seconds=7)
    torch.distributed.init_process_group("gloo", address, timeout, rank=0, world_size=1)
    try:
        torch.distributed.barrier()
        torch.distributed.barrier()
        assert read_collectives()[1] == {"gloo/0": 2}
        assert get_group_timeout() == timeout
        assert "env" in get_rendezvous_handlers()
    finally:
        torch.distributed.destroy_process_group()


def test_a_scaler_notes_what_it_has_unscaled():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    first, second = (torch.optim.SGD([weight]) for _ in range(2))
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(first)
    assert hand_over_unscaled(scaler, first, second)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(second)


def test_the_weights_only_allow_list():
    with torch.serialization.safe_globals([timedelta]):
        assert internals.get_weights_only_globals().keys() >= {"torch.Size", "datetime.timedelta"}


def test_the_tensor_factories():
    assert {"zeros", "tensor", "randn"} <= set(internals.list_tensor_factories())


def test_a_hook_knows_that_it_is_in_a_backward_pass_and_can_wait_for_its_end():
    seen, weight = [], torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: call_after_backward(lambda: seen.append(weight.grad.item())))
    weight.register_hook(lambda _: seen.append(is_in_backward()))
    (3 * weight).sum().backward()
    assert (seen, is_in_backward()) == ([True, 3], False)


@pytest.mark.parametrize("package", DISTRIBUTIONS)
def test_the_trainer_has_the_private_names_that_the_old_one_overrides(package, monkeypatch):
    check = require_private_names.__wrapped__
    check(TrainerPackage(package))
    monkeypatch.delattr(TrainerPackage(package)["trainer.call"], "_call_strategy_hook")
    with pytest.raises(ImportError, match=r"(?s)2\.\d+\.\d+.*_call_strategy_hook|_call_strategy_hook.*2\.\d+\.\d+"):
        check(TrainerPackage(package))
