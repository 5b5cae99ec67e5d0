"""Each training image's perturbation, kept from one epoch to the next."""

from typing import Any

import torch
from torch import Tensor

from sagm_robust.core.norms import unit
from sagm_robust.training.trainer import gathered


class PerturbationCache:
    """The direction of each image's last perturbation, at one byte a value.

    Resuming the attack from it is the idea of ATTA (Zheng et al. 2020, "Efficient Adversarial
    Training with Transferable Adversarial Examples"). Here an image is found by its checksum, so
    the loader need not give indices.

    Args:
        max_bytes: Once this much memory is in use, further images are not stored.
    """

    def __init__(self, max_bytes: int = 2**28) -> None:
        self.max_bytes = max_bytes
        self.hits = 0
        self._slots: dict[int, int] = {}
        self._store = torch.empty(0, 0, dtype=torch.int8)

    def __len__(self) -> int:
        return len(self._slots)

    def recall(self, keys: list[int], like: Tensor) -> tuple[Tensor, Tensor]:
        """Directions in [-1, 1] shaped as `like`, and which `keys` had one, on the CPU."""
        slots = torch.tensor([self._slots.get(key, -1) for key in keys])
        known = slots >= 0
        if not known.any() or like[0].numel() != self._store.shape[1]:
            return torch.zeros_like(like), torch.zeros_like(known)
        self.hits += int(known.sum())
        codes = self._store[slots.clamp_min(0)].mul_(known[:, None]).to(like.device)
        return codes.to(like.dtype).view(like.shape).mul_(1 / 127), known

    def remember(self, keys: list[int], delta: Tensor) -> None:
        """Store `delta`'s directions under `keys`. All processes call this, and keep them all."""
        codes = unit(delta, "linf").flatten(1).mul(127).round_().char().cpu()
        for part in gathered([(keys, codes)]):
            self._write(*part)

    def close(self) -> None:
        """Free the memory for good: for loaders that never show the same pixels twice."""
        self.load_state_dict(PerturbationCache(max_bytes=0).state_dict())

    def state_dict(self) -> dict[str, Any]:
        """The cache, for a checkpoint."""
        return {
            "max_bytes": self.max_bytes,
            "hits": self.hits,
            "keys": torch.tensor(list(self._slots), dtype=torch.long),
            "store": self._store[: len(self)].clone(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the `state` that `state_dict` gave."""
        self.max_bytes, self.hits = state["max_bytes"], state["hits"]
        self._slots = {key: slot for slot, key in enumerate(state["keys"].tolist())}
        self._store = state["store"].cpu()

    def _write(self, keys: list[int], codes: Tensor) -> None:
        size = codes.shape[1]
        if not keys or (self._slots and size != self._store.shape[1]):
            return
        capacity = self.max_bytes // size
        for key in keys:
            if len(self) < capacity:
                self._slots.setdefault(key, len(self))
        if len(self) > len(self._store):
            grown = codes.new_empty(min(capacity, 2 * len(self)), size)
            grown[: len(self._store)] = self._store.view(len(self._store), size)
            self._store = grown
        slots = torch.tensor([self._slots.get(key, -1) for key in keys])
        if (kept := slots >= 0).any():
            self._store[slots[kept]] = codes[kept]
