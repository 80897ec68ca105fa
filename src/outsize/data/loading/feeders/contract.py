"""What a loader and its feeders have to agree on."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import torch

from outsize.data.loading.recipe import Made
from outsize.data.loading.settings import Settings
from outsize.data.packing.fingerprint import fingerprint
from outsize.data.trees import leaves

PROTOCOL_VERSION, JOB_HEADER, TOKEN_VARIABLE = 1, "Outsize-Job", "OUTSIZE_TOKEN"
# Another processor's vector instructions may round a transform differently, in the last digits.
_ROUNDING = 1e-5


def token() -> str:
    if not (found := os.environ.get(TOKEN_VARIABLE, "").strip()).isascii() or not found.isprintable():
        raise ValueError(f"{TOKEN_VARIABLE} has characters that HTTP cannot carry. Use letters and digits.")
    return found


def facts_of(settings: Settings) -> dict[str, Any]:
    """All that the batches follow from, besides the epoch and the position."""
    share, code = settings.share, settings.code_digests or digests_of(settings)
    return {
        "protocol": PROTOCOL_VERSION,
        "the number of samples": len(settings.samples),
        "the part that is trained on": share and [share.start, share.stop],
        "batch_size": settings.batch_size and int(settings.batch_size),
        "shuffle": bool(settings.shuffle),
        "seed": int(settings.seed),
        "drop_last": bool(settings.drop_last),
        "echo": int(settings.echo),
        "on_error": settings.on_error,
        **code,
    }


def digests_of(settings: Settings) -> dict[str, str]:
    """To be taken before the data is used, which may change what its objects hold."""
    parts = {"the data": settings.samples.source, "transform": settings.transform, "collate_fn": settings.collate_fn}
    return {
        name: fingerprint(each, is_portable=True)[:12] for name, each in (parts | {"lengths": settings.lengths}).items()
    }


def name_of(facts: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=12).hexdigest()


def differences(own: dict[str, Any], other: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} differs"
        if name != "on_error" and isinstance(value, str)
        else f"{name} is {other.get(name)!a:.40} there and {value!r} here"
        for name, value in own.items()
        if other.get(name) != value
    )


def are_alike(own: Made, other: Made) -> bool:
    mine, theirs = list(leaves(own.content)), list(leaves(other.content))
    return own.samples == other.samples and len(mine) == len(theirs) and all(map(_are_alike, mine, theirs))


def _are_alike(own: Any, other: Any) -> bool:
    if type(own) is not type(other):
        return False
    if not isinstance(own, torch.Tensor | np.ndarray | np.generic | float):
        return bool(own == other)
    own, other = torch.as_tensor(own), torch.as_tensor(other)
    if (own.shape, own.dtype) != (other.shape, other.dtype):
        return False
    if torch.equal(own, other) or not own.is_floating_point():
        return torch.equal(own, other)
    scale = float(own.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(own, other, rtol=0, atol=_ROUNDING * scale, equal_nan=True)
