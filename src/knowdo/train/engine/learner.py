"""The network under training, with its optimiser, value head and reference model."""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil
import torch

from knowdo.core.errors import InputError
from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.models.local import loading
from knowdo.models.local.backend import Backend, PlainBackend, Query
from knowdo.models.local.chat import Chat
from knowdo.models.local.loading import packing_limit, sample_tokens
from knowdo.models.local.model import Completion, LocalModel, TextCompletion
from knowdo.models.local.packed import PackedBackend
from knowdo.models.settings import LocalSettings
from knowdo.train.engine import lora
from knowdo.train.engine.distributed import DistributedContext, apply_fsdp, distribute_like, full_tensor
from knowdo.train.engine.packing import Pack, TokenScores, make_packs, score_pack
from knowdo.train.settings import PolicySettings, TrainSettings

LossTerms = Mapping[str, torch.Tensor]
"""An item's contribution to the batch's `loss`, and to any other metrics. They are summed over the batch."""

_GB = 1e9


class HasCompletions(Protocol):
    """Anything whose completions can be trained on."""

    @property
    def completions(self) -> Sequence[Completion]:
        """The prompts and replies to score."""


T = TypeVar("T", bound=HasCompletions)


class Diverged(Exception):
    """The loss or its gradient was not a finite number. The update was not made."""


@dataclass(frozen=True)
class _AutocastBackend:
    """Runs a backend under autocast, which each thread has to enter for itself."""

    backend: Backend
    precision: Callable[[], AbstractContextManager[Any]]
    cast: Mapping[torch.Tensor, torch.Tensor]
    """The weights in 16 bits. Autocast would cast them each time, which takes longer than a short pass."""

    def run(self, queries: Sequence[Query]) -> dict[Query, torch.Tensor]:
        exact = {weight: weight.data for weight in self.cast}
        try:
            for weight, data in self.cast.items():
                weight.data = data
            with self.precision():
                return self.backend.run(queries)
        finally:
            for weight, data in exact.items():
                weight.data = data


class Learner:
    """Samples from, scores with and updates one network.

    Weights stay in float32 and dropout stays off, so a reply is scored exactly as it was sampled.
    """

    def __init__(
        self,
        name: str,
        chat: Chat,
        model_settings: LocalSettings,
        settings: TrainSettings,
        dist: DistributedContext,
        seed: int,
        keep_reference: bool = False,
    ) -> None:
        self.chat, self.dist, self._model_settings, self._settings = chat, dist, model_settings, settings
        self._dtype = loading.pick_dtype(model_settings.dtype, dist.device)
        self._sharded = settings.shard and dist.world_size > 1
        needs_reference = keep_reference or (
            isinstance(settings, PolicySettings) and settings.kl_coef > 0 and not settings.lora_rank
        )
        _check_memory(loading.load_skeleton(name), settings, needs_reference + self._sharded, dist)

        network = loading.load_network(name, dist.device, torch.float32)
        self.initial_fingerprint = loading.fingerprint(network)
        self.context_length = loading.context_length(network)
        self.end_tokens = loading.end_tokens(network, chat)
        self._packing_limit = packing_limit(network, sample_tokens(chat))
        self._reference = copy.deepcopy(network) if needs_reference else None
        self._has_lora = bool(settings.lora_rank)
        _unfreeze(network, settings, seed)
        self.network = network
        self._unsharded = copy.deepcopy(network) if self._sharded else network
        """Used for sampling and scoring, which cannot be sharded, since the processes do them out of step."""
        for instance in {network, self._unsharded, self._reference} - {None}:
            _keep_head_in_float32(instance, dist.device)
        if self._sharded:
            apply_fsdp(network, dist)
        width = network.get_output_embeddings().in_features
        self._value_head = torch.zeros(width + 1, device=dist.device, requires_grad=True)
        self._trainable = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups: list[Json] = [{"params": list(self._trainable.values())}, {"params": [self._value_head]}]
        if settings.optimizer == "adafactor":  # its steps scale with the weights, and these start at zero
            for group in groups if self._has_lora else groups[1:]:
                group["eps"] = (None, 1.0)
        self._optimiser = (
            torch.optim.AdamW(groups, weight_decay=0, fused=not self._sharded)
            if settings.optimizer == "adamw"
            else torch.optim.Adafactor(groups, foreach=False)
        )
        self.updates = 0
        self.progress = 0.0
        """The fraction of the run that is done, which the training loop sets."""
        self.replay: Callable[[Learner], dict[str, float]] | None = None
        """Adds the gradient of the loss that keeps general ability, in every update."""

    @property
    def trainable_count(self) -> int:
        """The number of weights that are trained."""
        return sum(p.numel() for p in self._trainable.values())

    @property
    def learning_rate(self) -> float:
        """The current learning rate, after a linear warm-up and with cosine decay."""
        settings, floor = self._settings, self._settings.min_lr_ratio
        decay = floor + (1 - floor) * (1 + math.cos(math.pi * self.progress)) / 2
        return settings.learning_rate * min(1.0, (self.updates + 1) / max(settings.warmup_steps, 1)) * decay

    @property
    def temperature(self) -> float:
        """The temperature at which the policy is sampled."""
        return self._model_settings.temperature

    def _precision(self) -> AbstractContextManager[Any]:
        mixed = self._dtype != torch.float32
        return torch.autocast(self.dist.device.type, self._dtype) if mixed else nullcontext()

    def policy(self) -> LocalModel:
        """Return the current policy as a model with an empty cache. It is stale after the next update."""
        return self._as_local_model(self._unsharded)

    def reference_model(self) -> LocalModel:
        """Return the model that training began with. The learner must have `keep_reference` set."""
        return self._as_local_model(self._reference)

    def _as_local_model(self, network: Any) -> LocalModel:
        backend: Backend = (
            PackedBackend(network, self._model_settings.cache_tokens, self._packing_limit)
            if self._packing_limit
            else PlainBackend(network)
        )
        head = network.get_output_embeddings()
        layers = [
            module for module in network.modules() if type(module) is torch.nn.Linear and module is not head
        ]
        mixed = self._dtype != torch.float32
        cast = {layer.weight: layer.weight.detach().to(self._dtype) for layer in layers if mixed}
        return LocalModel(
            network, _AutocastBackend(backend, self._precision, cast), self.chat, self._model_settings, {}
        )

    def value(self, scores: TokenScores) -> torch.Tensor:
        """Return the value head's estimate for the state at the end of an item's first prompt."""
        hidden = scores.hidden_state
        state: torch.Tensor = torch.nn.functional.normalize(hidden, dim=0) * len(hidden) ** 0.5
        return state @ self._value_head[1:] + self._value_head[0]

    def score(
        self, items: Sequence[Sequence[Completion]], temperature: float, reference: bool = False
    ) -> list[TokenScores]:
        """Score the items without gradients, under the policy or else the reference model."""
        with torch.no_grad(), self._scoring_network(reference) as network:
            packs = self._make_packs(items)
            return [scores for pack in packs for scores in self._score_pack(network, pack, temperature)]

    @contextmanager
    def _scoring_network(self, reference: bool) -> Iterator[Any]:
        """With LoRA, the reference model is the policy with its adapters turned off."""
        if reference and self._has_lora:
            with lora.adapters_off(self._unsharded):
                yield self._unsharded
        else:
            yield self._reference if reference else self._unsharded

    def _make_packs(self, items: Sequence[Sequence[Completion]]) -> list[Pack]:
        return list(make_packs(items, self._settings.pack_tokens, self._packing_limit))

    def _score_pack(self, network: Any, pack: Pack, temperature: float) -> list[TokenScores]:
        with self._precision():
            return score_pack(network, pack, temperature)

    def update(
        self, batch: Sequence[T], loss_terms: Callable[[T, TokenScores], LossTerms], temperature: float = 1.0
    ) -> dict[str, float]:
        """Take one gradient step on the sum of the items' losses, and return the summed metrics."""
        metrics = self.accumulate(batch, loss_terms, temperature)
        if self.replay:
            replayed = self.replay(self)
            metrics |= {"replay_loss": replayed["loss"], "tokens": metrics["tokens"] + replayed["tokens"]}
        return metrics | self._optimiser_step(metrics["loss"])

    def accumulate(
        self, batch: Sequence[T], loss_terms: Callable[[T, TokenScores], LossTerms], temperature: float = 1.0
    ) -> dict[str, float]:
        """Add the gradient of the sum of the items' losses to the next step's, and return the summed metrics.

        Every process is given the whole batch, and computes the gradient of its share.
        """
        local = self.dist.local_share(batch)
        packed, items = self._make_packs([item.completions for item in local]), iter(local)
        sums: dict[str, float] = defaultdict(float)
        # Under FSDP each pass exchanges weights, so all processes must make the same number of passes.
        extra_passes = max(self.dist.all_gather([len(packed)])) - len(packed) if self._sharded else 0
        for pack in packed:
            terms = [
                loss_terms(next(items), one) for one in self._score_pack(self.network, pack, temperature)
            ]
            totals = {name: torch.stack([one[name] for one in terms]).sum() for name in terms[0]}
            totals["loss"].backward()
            for name, total in totals.items():
                sums[name] += total.item()
            sums["tokens"] += len(pack.tokens)
        for _ in range(extra_passes):
            dummy = self._score_pack(self.network, Pack([[TextCompletion((0,), (0,))]], shared=False), 1.0)
            (0 * dummy[0].logprobs.sum()).backward()
        parts = self.dist.all_gather([dict(sums)])
        return {name: sum(part.get(name, 0.0) for part in parts) for name in max(parts, key=len)}

    def _optimiser_step(self, loss: float) -> dict[str, float]:
        for p in [self._value_head] if self._sharded else [*self._trainable.values(), self._value_head]:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            self.dist.all_reduce(p.grad)
        groups = self._optimiser.param_groups
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group["params"]]) for group in groups]
        norm = math.hypot(*(float(full_tensor(one)) for one in norms))
        if not math.isfinite(loss + norm):
            raise Diverged
        learning_rate = self.learning_rate
        for group in groups:
            group["lr"] = learning_rate
            if norm > self._settings.max_grad_norm:
                torch._foreach_mul_([p.grad for p in group["params"]], self._settings.max_grad_norm / norm)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.updates += 1
        self._sync_unsharded()
        return {"gradient_norm": norm, "rate": learning_rate}

    @torch.no_grad()
    def _sync_unsharded(self) -> None:
        if self._sharded:
            for name, weights in self._trainable.items():
                self._unsharded.get_parameter(name).copy_(full_tensor(weights))

    def state(self) -> Json:
        """Return all that training changes, unsharded, for a checkpoint. Every process must call this.

        The keys are the stored format. Weights go by the network's own names, and the value head by "critic".
        """
        named = {**self._trainable, "critic": self._value_head}
        return {
            "updates": self.updates,
            "weights": {name: full_tensor(p.detach()).cpu() for name, p in named.items()},
            "moments": {
                name: {key: full_tensor(t).cpu() for key, t in self._optimiser.state[p].items()}
                for name, p in named.items()
            },
        }

    @torch.no_grad()
    def restore(self, state: Json) -> None:
        """Load what `state` returned, with any number of processes."""
        named = {**self._trainable, "critic": self._value_head}
        moments = {}
        for index, (name, p) in enumerate(named.items()):
            if name not in state["weights"]:  # in format 1, fused experts may have had no adapters
                continue
            p.copy_(distribute_like(state["weights"][name], p))
            moments[index] = {key: distribute_like(t, p) for key, t in state["moments"][name].items()}
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
        self.updates = state["updates"]
        self._sync_unsharded()

    def save(self, folder: Path) -> None:
        """Save an ordinary model folder. Adapters are merged in, so training cannot go on afterwards."""
        network = self._unsharded
        if self._has_lora:
            lora.merge_adapters(network)
        network.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)


def _keep_head_in_float32(network: Any, device: torch.device) -> None:
    """Logits stay in float32: in 16 bits they move in steps of about 0.1."""
    head = network.get_output_embeddings()
    plain = head.forward
    has_onednn = device.type == "cpu" and torch.cpu.get_capabilities().get("avx2")

    def forward(states: torch.Tensor) -> Any:
        if has_onednn and type(head) is torch.nn.Linear and torch.is_grad_enabled():
            # On many rows, oneDNN is up to twice as fast as the default, which is MKL.
            return torch.ops.aten.mkldnn_linear(states.to_mkldnn(), head.weight, head.bias).to_dense()
        return plain(states)

    head.forward = torch.autocast(device.type, enabled=False)(forward)


def _unfreeze(network: Any, settings: TrainSettings, seed: int) -> None:
    """Mark the weights that are to be trained, or add LoRA adapters in their place."""
    if settings.lora_rank:
        lora.add_adapters(
            network, settings.lora_rank, _frozen_layers(network, settings), derive_seed(seed, "lora")
        )
        return
    network.requires_grad_(False)
    for weight in _trainable_weights(network, settings):
        weight.requires_grad_(True)


def _trainable_weights(network: Any, settings: TrainSettings) -> set[torch.Tensor]:
    """Return those of the network's own weights that are trained. The network may be on the meta device."""
    frozen = [network.get_submodule(name) for name in _frozen_layers(network, settings)]
    if settings.lora_rank:
        return set()
    embeddings = [network.get_input_embeddings(), network.get_output_embeddings()]
    if settings.layers:  # trained position embeddings would need a backward pass through every layer
        frozen += [
            module
            for module in network.modules()
            if isinstance(module, torch.nn.Embedding) and module not in embeddings
        ]
    frozen += [] if settings.embeddings else embeddings
    return set(network.parameters()) - {weight for module in frozen for weight in module.parameters()}


def _frozen_layers(network: Any, settings: TrainSettings) -> list[str]:
    """The names of the layers below those that are trained."""
    if not settings.layers:
        return []
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", 0)
    stacks = [
        name
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    ]
    if not stacks:
        raise InputError("This model has no single stack of layers to count. Drop --set layers.")
    if settings.layers > depth:
        raise InputError(f"layers is {settings.layers}, and the model has {depth}. Lower it, or drop it.")
    return [f"{stacks[0]}.{index}" for index in range(depth - settings.layers)]


def _check_memory(skeleton: Any, settings: TrainSettings, copies: int, dist: DistributedContext) -> None:
    """Raise InputError if the weights, the optimiser and `copies` frozen copies cannot fit in memory.

    Activations are left out, so this is the least that the run needs.
    """
    weights = sum(p.numel() for p in skeleton.parameters())
    trainable = sum(p.numel() for p in _trainable_weights(skeleton, settings))
    shardable = weights + trainable * (3 if settings.optimizer == "adamw" else 1)
    need = 4 * (shardable / (dist.world_size if settings.shard else 1) + copies * weights)
    if need > (have := _total_memory(dist.device)):
        advice = "a smaller model" if settings.lora_rank else "--set lora_rank=16 or a smaller model"
        raise InputError(
            f"Training {weights / 1e6:,.0f} million weights needs at least {need / _GB:,.1f} GB, and "
            f"{dist.device} has {have / _GB:,.1f} GB for this process. Try {advice}."
        )


def _total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.mem_get_info(device)[1])
    total = float(psutil.virtual_memory().total)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no container, or no limit
            total = min(total, int(Path(limit).read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error means that memory ran out. On a CPU, torch raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
