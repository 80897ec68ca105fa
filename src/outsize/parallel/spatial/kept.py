"""The activations that a model keeps past a step, such as a recurrent state or a map of attention."""

from typing import Any

from torch import Tensor, nn

from outsize.parallel.spatial.dealer import Dealer
from outsize.parallel.spatial.dealt_tensor import DealtTensor
from outsize.runtime import trees
from outsize.training.attributes.walk import walk
from outsize.training.job import Job


def gather_what_is_kept(dealer: Dealer, job: Job | None, model: nn.Module) -> None:
    """Put plain tensors in their place, which can be saved and which outlive the other ranks. All call it together."""
    found = walk(job, model)
    kept = {str(address): address for address, value in found.others.items() if _is_dealt(value)}
    plain: dict[int, Tensor] = {}

    def made_plain(tensor: DealtTensor) -> Tensor:
        """It shares memory with the same tensors as before, and a leaf keeps its gradient."""
        if id(tensor) not in plain:
            plain[id(tensor)] = own = dealer.lend(tensor).detach()
            if tensor.is_leaf and tensor.requires_grad:
                own.requires_grad_().grad = dealer.whole(tensor.grad)
        return plain[id(tensor)]

    for address in map(kept.__getitem__, dealer.agreed(list(kept))):
        found.holders[address.way].put(address.key, trees.map_only(DealtTensor, made_plain, found.others[address]))


def _is_dealt(value: Any) -> bool:
    """A tuple is replaced as a whole. The walk goes into other containers."""
    parts = trees.leaves(value) if isinstance(value, tuple) else [value]
    return any(isinstance(each, DealtTensor) for each in parts)
