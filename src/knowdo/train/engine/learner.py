"""The network under training: how it plays, how it is scored, and how it is updated."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from knowdo.core.types import Json
from knowdo.models.local import loading
from knowdo.models.local.backend import Backend, PlainBackend, Query
from knowdo.models.local.chat import Chat
from knowdo.models.local.loading import packing_limit, sample_tokens
from knowdo.models.local.model import Completion, LocalModel, TextCompletion
from knowdo.models.local.packed import PackedBackend
from knowdo.models.settings import LocalSettings
from knowdo.train.engine import distributed as sharding
from knowdo.train.engine import weights as memory
from knowdo.train.engine.distributed import DistributedContext
from knowdo.train.engine.packing import Pack, packs
from knowdo.train.engine.scoring import Scored, score
from knowdo.train.engine.weights import unfreeze
from knowdo.train.settings import PolicySettings, TrainSettings


class Item(Protocol):
    @property
    def draws(self) -> Sequence[Completion]: ...


T = TypeVar("T", bound=Item)
Terms = Mapping[str, torch.Tensor]
"""An item's part of the batch's `loss`, and of any other figures to be added up."""


class Diverged(Exception):
    """The loss or its gradient was not a finite number. The update was not made."""


@dataclass(frozen=True)
class _Mixed:
    """A backend in the learner's precision, which each thread has to enter for itself."""

    backend: Backend
    precision: Callable[[], AbstractContextManager[Any]]
    cast: Mapping[torch.Tensor, torch.Tensor]
    """Weights as autocast would make them anew for each pass, which takes longer than a short pass."""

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
    """Weights stay in float32 and dropout stays off, so a reply is scored as it was sampled."""

    def __init__(
        self,
        name: str,
        chat: Chat,
        local: LocalSettings,
        settings: TrainSettings,
        team: DistributedContext,
        seed: int,
        distils: bool = False,
    ) -> None:
        self.chat, self.team, self.local, self._settings = chat, team, local, settings
        self._dtype = loading.pick_dtype(local.dtype, team.device)
        self._sharded = settings.shard and team.size > 1
        copied = distils or (isinstance(settings, PolicySettings) and settings.kl > 0 and not settings.lora)
        memory.check(loading.load_skeleton(name), settings, copied + self._sharded, team)

        network = loading.load_network(name, team.device, torch.float32)
        self.origin = loading.fingerprint(network)
        self.window, self.ends = loading.context_length(network), loading.end_tokens(network, chat)
        self._reach = packing_limit(network, sample_tokens(chat))
        self._frozen = copy.deepcopy(network) if copied else None
        self._adapted = bool(settings.lora)
        unfreeze(network, settings, seed)
        self.network = network
        self._whole = copy.deepcopy(network) if self._sharded else network
        """Plays and is read, since processes that do so are not in step."""
        for one in {network, self._whole, self._frozen} - {None}:
            _exact_head(one, team.device)
        if self._sharded:
            sharding.shard(network, team)
        width = network.get_output_embeddings().in_features
        self._critic = torch.zeros(width + 1, device=team.device, requires_grad=True)
        self._trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups: list[Json] = [{"params": list(self._trained.values())}, {"params": [self._critic]}]
        if settings.optimiser == "adafactor":  # its steps are relative, and these weights start at zero
            for group in groups if self._adapted else groups[1:]:
                group["eps"] = (None, 1.0)
        self._optimiser = (
            torch.optim.AdamW(groups, weight_decay=0, fused=not self._sharded)
            if settings.optimiser == "adamw"
            else torch.optim.Adafactor(groups, foreach=False)
        )
        self.updates, self.progress = 0, 0.0

    @property
    def trained(self) -> int:
        return sum(p.numel() for p in self._trained.values())

    @property
    def rate(self) -> float:
        s = self._settings
        decay = s.final_share + (1 - s.final_share) * (1 + math.cos(math.pi * self.progress)) / 2
        return s.rate * min(1.0, (self.updates + 1) / max(s.warmup, 1)) * decay

    def _precision(self) -> AbstractContextManager[Any]:
        mixed = self._dtype != torch.float32
        return torch.autocast(self.team.device.type, torch.bfloat16) if mixed else nullcontext()

    def actor(self) -> LocalModel:
        """The policy as it now stands, with an empty cache. It is stale after the next update."""
        return self._model(self._whole)

    def original(self) -> LocalModel:
        """The model that training began with, which is kept where the learner `distils`."""
        return self._model(self._frozen)

    def _model(self, network: Any) -> LocalModel:
        backend: Backend = (
            PackedBackend(network, self.local.cache_tokens, self._reach)
            if self._reach
            else PlainBackend(network)
        )
        head = network.get_output_embeddings()
        layers = [one for one in network.modules() if type(one) is torch.nn.Linear and one is not head]
        mixed = self._dtype != torch.float32
        cast = {layer.weight: layer.weight.detach().bfloat16() for layer in layers if mixed}
        return LocalModel(network, _Mixed(backend, self._precision, cast), self.chat, self.local, {})

    def value(self, scored: Scored) -> torch.Tensor:
        state: torch.Tensor = torch.nn.functional.normalize(scored.state, dim=0) * len(scored.state) ** 0.5
        return state @ self._critic[1:] + self._critic[0]

    def read(
        self, items: Sequence[Sequence[Completion]], temperature: float, frozen: bool = False
    ) -> list[Scored]:
        """The items under the policy, or under the model that training began with."""
        with torch.no_grad(), self._network(frozen) as network:
            return [one for pack in self._packs(items) for one in self._score(network, pack, temperature)]

    @contextmanager
    def _network(self, frozen: bool) -> Iterator[Any]:
        if not (frozen and self._adapted):
            yield self._frozen if frozen else self._whole
            return
        from peft.tuners.tuners_utils import BaseTunerLayer

        layers = [layer for layer in self._whole.modules() if isinstance(layer, BaseTunerLayer)]
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield self._whole
        finally:
            for layer in layers:
                layer.enable_adapters(True)

    def _packs(self, items: Sequence[Sequence[Completion]]) -> list[Pack]:
        return list(packs(items, self._settings.pack_tokens, self._reach))

    def _score(self, network: Any, pack: Pack, temperature: float) -> list[Scored]:
        with self._precision():
            return score(network, pack, temperature)

    def update(
        self, batch: Sequence[T], terms: Callable[[T, Scored], Terms], temperature: float = 1.0
    ) -> dict[str, float]:
        """One step down the summed loss. Every process is given the whole batch, and takes its share."""
        own = self.team.share(batch)
        packed, items = self._packs([item.draws for item in own]), iter(own)
        sums: dict[str, float] = defaultdict(float)
        # Under FSDP each pass exchanges weights, so all processes must make as many.
        spare = max(self.team.gather([len(packed)])) - len(packed) if self._sharded else 0
        for pack in packed:
            found = [terms(next(items), one) for one in self._score(self.network, pack, temperature)]
            totals = {name: torch.stack([one[name] for one in found]).sum() for name in found[0]}
            totals["loss"].backward()
            for name, total in totals.items():
                sums[name] += total.item()
            sums["tokens"] += len(pack.tokens)
        for _ in range(spare):
            idle = self._score(self.network, Pack([[TextCompletion((0,), (0,))]], shared=False), 1.0)
            (0 * idle[0].logprobs.sum()).backward()
        parts = self.team.gather([dict(sums)])
        figures = {name: sum(part.get(name, 0.0) for part in parts) for name in max(parts, key=len)}
        return figures | self._step(figures["loss"])

    def _step(self, loss: float) -> dict[str, float]:
        for p in [self._critic] if self._sharded else [*self._trained.values(), self._critic]:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            self.team.add_up(p.grad)
        groups = self._optimiser.param_groups
        norms = [torch.nn.utils.get_total_norm([p.grad for p in group["params"]]) for group in groups]
        norm = math.hypot(*(float(sharding.whole(one)) for one in norms))
        if not math.isfinite(loss + norm):
            raise Diverged
        rate = self.rate
        for group in groups:
            group["lr"] = rate
            if norm > self._settings.max_norm:
                torch._foreach_mul_([p.grad for p in group["params"]], self._settings.max_norm / norm)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.updates += 1
        self._refresh()
        return {"gradient_norm": norm, "rate": rate}

    @torch.no_grad()
    def _refresh(self) -> None:
        if self._sharded:
            for name, weights in self._trained.items():
                self._whole.get_parameter(name).copy_(sharding.whole(weights))

    def state(self) -> Json:
        """All that training changes, whole whatever the number of processes. Every process must ask."""
        named = {**self._trained, "critic": self._critic}
        return {
            "updates": self.updates,
            "weights": {name: sharding.whole(p.detach()).cpu() for name, p in named.items()},
            "moments": {
                name: {key: sharding.whole(t).cpu() for key, t in self._optimiser.state[p].items()}
                for name, p in named.items()
            },
        }

    @torch.no_grad()
    def restore(self, state: Json) -> None:
        named = {**self._trained, "critic": self._critic}
        moments = {}
        for index, (name, p) in enumerate(named.items()):
            p.copy_(sharding.like(state["weights"][name], p))
            moments[index] = {key: sharding.like(t, p) for key, t in state["moments"][name].items()}
        self._optimiser.load_state_dict({**self._optimiser.state_dict(), "state": moments})
        self.updates = state["updates"]
        self._refresh()

    def save(self, folder: Path) -> None:
        """As an ordinary model folder. Adapters are merged in, so training cannot go on afterwards."""
        network = self._whole
        if self._adapted:
            from peft.tuners.tuners_utils import BaseTunerLayer

            for name, layer in list(network.named_modules()):
                if isinstance(layer, BaseTunerLayer):
                    layer.merge()
                    network.set_submodule(name, layer.get_base_layer())
        network.save_pretrained(folder)
        self.chat.tokenizer.save_pretrained(folder)


def _exact_head(network: Any, device: torch.device) -> None:
    """Logits stay in float32: in 16 bits they move in steps of about 0.1."""
    head = network.get_output_embeddings()
    head.forward = torch.autocast(device.type, enabled=False)(head.forward)
