"""Where TorchTitan 0.4 keeps what the workload needs. `release_0_3.py` has what differs in 0.3."""

from __future__ import annotations

import dataclasses
import importlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from trainquake.host.workloads.titan import assets


class LlamaRecipe(NamedTuple):
    """The built-in Llama 3, with every default filled in."""

    flavor: str
    layers: int | None
    batch: int
    context: int
    lr: float
    warmup: int
    dtype: str
    tensor_parallel: int
    pipeline_parallel: int
    pipeline_schedule: str
    recomputes_activations: bool
    #: A folder, `C4`, or None for the endless text.
    data: str | None


C4 = "c4"


class TrainerParts:
    """A built trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.engine = trainer, trainer.engine
        self.optimizers, self.schedulers = self.engine.optim.optimizers, self.engine.optim.lr_schedulers
        self.degrees = self.engine.parallelism_context
        #: How many batches one forward and backward pass takes.
        self.microbatches: int = trainer.num_pp_microbatches

    @property
    def manager(self) -> Any:
        """torchft's."""
        return self.engine.ft_manager.manager

    @property
    def is_ddp(self) -> bool:
        return bool(self.engine.ft_manager.use_async_quorum)

    def steps_done(self, is_in_a_step: bool) -> int:
        """By TorchTitan's count, which includes aborted steps."""
        return int(self.engine.num_completed_steps)

    def load_data_position(self, step: int) -> None:
        self.engine.checkpointer._ft_load(step)

    def on_each_loss(self, tell: Callable[[torch.Tensor], None]) -> None:
        """It is told this rank's share of the replica's loss in that step."""
        forward_backward = self.engine.forward_backward

        def telling(**arguments: Any) -> Any:
            result = forward_backward(**arguments)
            tell(result.loss)
            return result

        self.engine.forward_backward = telling

    def forward_backward(self, batches: list[Any]) -> None:
        """One pass, which asks for no quorum and whose loss is not told."""
        # Under DDP, `zero_grad` is what asks for the quorum.
        with patch.object(self.engine.optim, "zero_grad"):
            type(self.engine).forward_backward(
                self.engine,
                microbatch_groups=[batches],
                global_loss_token_counts=batches[0].loss_token_counts,
                global_routing_token_counts=batches[0].routing_token_counts,
            )

    def read_again(self, batches: list[Any]) -> Iterable[Any]:
        """A step crashes as it logs, unless it has timed the loading of a batch."""
        return itertools.islice(self.trainer.microbatch_generator(batches), len(batches))

    def work_around_own_defects(self, without: Collection[str]) -> None:
        if "titan-healed-step" not in without and self.is_ddp:
            self._keep_the_healed_step()
        if "titan-stale-lr" not in without:
            self._save_the_live_rate()

    def _save_the_live_rate(self) -> None:
        """The cached state dict is refreshed for a heal, and not for a checkpoint."""
        optimizers, state_dict = self.optimizers, self.optimizers.state_dict

        def refreshed() -> Any:
            optimizers._refresh_cached_state_dict()
            return state_dict()

        optimizers.state_dict = refreshed

    def _keep_the_healed_step(self) -> None:
        """A heal lands inside `optim_step`, which then writes back the count that it read before."""
        engine, update, optim_step, count = self.engine, self.engine.optim.step, self.engine.optim_step, 0

        def noting_the_count(*args: Any, **kwargs: Any) -> Any:
            nonlocal count
            norm = update(*args, **kwargs)
            count = engine.num_completed_steps
            return norm

        def counting_on() -> Any:
            norm = optim_step()
            engine.num_completed_steps = count + 1
            return norm

        engine.optim.step, engine.optim_step = noting_the_count, counting_on


class Release:
    parts: type[TrainerParts] = TrainerParts
    _LOGGING = "torchtitan.observability.logging"

    def adapt_imports(self, is_on_cpu: bool) -> None:
        """What has to come before TorchTitan is imported."""

    def start_logging(self) -> None:
        importlib.import_module(self._LOGGING).init_logger()

    def own_config(self, module: str, name: str) -> Any:
        from torchtitan.config import ConfigLoader

        return ConfigLoader().load([f"--module={module}", f"--config={name}"])

    def with_flags(self, config: Any, flags: list[str]) -> Any:
        """As TorchTitan's command line would change it."""
        from torchtitan.config import ConfigLoader

        if unknown := ConfigLoader._parser().parse_known_args(["--module=", "--config=", *flags])[1]:
            raise UnknownFlags(unknown)
        with patch.dict(sys.modules, recipe=SimpleNamespace(config=lambda: config)):
            return ConfigLoader().load(["--module=recipe", "--config=config", *flags])

    def llama3(self, recipe: LlamaRecipe) -> Any:
        """There is no stock fault-tolerant config of the 8B size, so both sizes grow from the debug one."""
        from torchtitan.experiments.torchft.llama3 import build_model_config
        from torchtitan.models.common.config_utils import decoder_vocab_size
        from torchtitan.observability.profiler import Profiler
        from torchtitan_recipes.tests.torchft.llama3 import llama3_torchft_debugmodel

        config = llama3_torchft_debugmodel(seq_len=recipe.context)
        parallelism = config.parallelism
        parallelism.tensor_parallel_degree = recipe.tensor_parallel
        parallelism.pipeline_parallel_degree = parallelism.num_pp_microbatches = recipe.pipeline_parallel
        parallelism.pipeline_parallel_schedule = recipe.pipeline_schedule
        # The default kernel, varlen, needs an extra package on newer NVIDIA GPUs.
        config.model = build_model_config(
            recipe.flavor, seq_len=recipe.context, parallelism=parallelism, attn_backend="flex"
        )
        config.model.layers = config.model.layers[: recipe.layers]
        config.loss.global_vocab_size = decoder_vocab_size(config.model)
        config.training.num_tokens_per_microbatch_per_dp_rank = recipe.batch * recipe.context
        config.dataloader.max_num_documents = None
        config.dataloader.dataset = dataclasses.replace(
            config.dataloader.dataset, dataset=self.dataset(recipe.data)
        )
        config.optim.optimizer.optimizers[0].lr = recipe.lr
        config.optim.lr_scheduler.warmup_steps, config.optim.lr_scheduler.decay_ratio = recipe.warmup, 0.0
        config.profiler = Profiler.Config()
        config.training.dtype = config.training.mixed_precision_reduce = recipe.dtype
        if not recipe.recomputes_activations:
            config.activation_remat = None
        return config

    def dataset(self, data: str | None) -> Any:
        from torchtitan.components.data import HuggingFaceStreamingSource
        from torchtitan.components.data.text_datasets import DATASETS

        if data == C4:
            return DATASETS[C4]
        endless = SimpleNamespace(build=assets.EndlessText)
        source = HuggingFaceStreamingSource.Config(path=data, split="train") if data else endless
        return dataclasses.replace(DATASETS[C4], source=source)

    def model_of(self, config: Any) -> Any:
        return config.model

    def has_a_checkpointer(self, config: Any) -> bool:
        return config.checkpointer is not None

    def turn_checkpointer_on(self, config: Any) -> Any:
        """Returns its config."""
        from torchtitan.experiments.torchft.checkpoint import TorchFTCheckpointManager

        config.checkpointer = config.checkpointer or TorchFTCheckpointManager.Config()
        return config.checkpointer

    def turn_graphs_off(self, config: Any) -> None:
        config.training.disable_cuda_graphs = True

    def adapt_model_to_cpu(self, config: Any) -> None:
        from trainquake.host.workloads.titan.cpu_attention import PlainAttention

        for layer in config.model.layers:
            layer.attention.inner_attention = PlainAttention.Config()
        # Compiling would need a C++ compiler, and add a minute to each start.
        torch.compiler.set_stance("force_eager")
        # With this, a pipeline adds up its gradients. torch has it only for GPUs.
        torch.library.impl("aten::addmm.dtype_out", "CPU", _addmm)

    def work_around_own_defects(self, config: Any, without: Collection[str]) -> None:
        pass


def _addmm(total: Any, left: Any, right: Any, out_dtype: Any, *, out: Any, **factors: float) -> Any:
    return torch.addmm(total, left.to(out_dtype), right.to(out_dtype), out=out, **factors)


class UnknownFlags(Exception):
    def __init__(self, flags: list[str]) -> None:
        super().__init__(
            f"options.flags has {' '.join(flags)}, which this TorchTitan does not take. From 0.4 on it has no"
            " dotted flags: set those in a config of your own, with options.module and options.config"
        )
