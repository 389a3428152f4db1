"""Attention in memory that is linear in the window: the family's own function, on a band of queries at once.

So grouped queries, soft caps, sinks and the shapes of masks stay transformers' own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

LONGEST_WHOLE_WINDOW = 512
_BAND = 256  # Queries.
_EVERYTHING = (slice(None), slice(0, None))
# From queries, keys and values, each [batch, heads, tokens, width], to the keys and values to attend to.
CacheHook = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@contextmanager
def through_a_cache(module: nn.Module, hook: CacheHook) -> Iterator[None]:
    """If the module attends, `hook` is called where a runtime would write to its KV cache."""
    vars(module)["cache_hook"] = hook
    try:
        yield
    finally:
        del vars(module)["cache_hook"]


class LazyMask(Tensor):
    """A window's mask, [batch, 1, tokens, tokens], made in parts. A family that uses it gets it whole."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    part: Callable[[range, range], Tensor]  # The mask of these queries and keys.
    reach: int | None  # A query sees at most so many keys, the last its own. None if it may see any.

    def __new__(cls, part: Callable[[range, range], Tensor], tokens: int, reach: int | None) -> "LazyMask":
        corner = part(range(1), range(1))
        shape = (*corner.shape[:2], tokens, tokens)
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=corner.dtype, device=corner.device)
        mask.part, mask.reach = part, reach
        return mask

    @cached_property
    def whole(self) -> Tensor:
        return self.part(range(self.shape[2]), range(self.shape[3]))

    def __getitem__(self, index: Any) -> Tensor:
        """Gemma 4 takes a slice that leaves everything."""
        indices = index if isinstance(index, tuple) else (index,)
        is_all = all(isinstance(each, slice) and each in _EVERYTHING for each in indices)
        return self if is_all else self.whole[index]

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        arguments, named = tree_map_only(cls, lambda mask: mask.whole, (arguments, named or {}))
        return function(*arguments, **named)


def attend_in_bands(
    attend: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *rest: Any,
    **named: Any,
) -> Any:
    """Call one of transformers' attention functions. query, key, value: [batch, heads, tokens, width]."""
    if hook := vars(module).get("cache_hook"):
        key, value = hook(query, key, value)
    mask = attention_mask
    has_bias = any(isinstance(each, Tensor) and each.ndim > 2 for each in (*rest, *named.values()))
    if not isinstance(mask, LazyMask) or has_bias or mask.shape[2:] != (query.shape[2], key.shape[2]):
        return attend(module, query, key, value, mask, *rest, **named)
    tokens = range(query.shape[2])

    def band(start: int) -> Tensor:
        asking = slice(start, start + _BAND)
        seen = slice(None) if mask.reach is None else slice(max(0, start + 1 - mask.reach), asking.stop)
        parts = (
            query[:, :, asking],
            key[:, :, seen],
            value[:, :, seen],
            mask.part(tokens[asking], tokens[seen]),
        )
        return attend(module, *parts, *rest, **named)[0]

    # A backward pass computes each band again, or it would keep them all.
    needs_gradient = query.requires_grad or key.requires_grad or value.requires_grad
    run = partial(checkpoint, band, use_reentrant=False) if needs_gradient else band
    return torch.cat([run(start) for start in tokens[::_BAND]], dim=1), None
