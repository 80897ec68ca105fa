"""Convolution of one slab.

oneDNN is called directly, since torch would send a thin slab to a fallback that is many times slower
and unfolds its input into a huge matrix. Each piece keeps its layout, since oneDNN reorders
it several times faster than torch can transpose it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from outsize.memory.tiling.windows import Slide, clip, within
from outsize.runtime import private


def narrow_from_wide(
    wide: Tensor, weight: Tensor, bias: Tensor | None, slides: list[Slide], box: Sequence[range]
) -> Tensor:
    groups, (stride, dilation) = wide.shape[1] // weight.shape[1], _steps(slides)
    if private.onednn_takes(wide):
        wide, padding = _padded(wide, slides, box, _layout(wide))
        bias = None if bias is None else bias.contiguous()  # The kernel ignores its stride.
        return torch.mkldnn_convolution(wide, weight.contiguous(), bias, padding, stride, dilation, groups)
    wide, padding = _padded(wide, slides, box, torch.contiguous_format)
    return torch.convolution(wide, weight, bias, stride, padding, dilation, False, [0] * len(slides), groups)


def wide_from_narrow(
    narrow: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    slides: list[Slide],
    box: Sequence[range],
    out: Tensor,
) -> None:
    covered = [slide.covered(slide.seeing(own)) for slide, own in zip(slides, box, strict=True)]
    reached = [clip(own, frame) for own, frame in zip(box, covered, strict=True)]
    if bias is not None:
        bias = bias.view(-1, *[1] * len(slides))
    if reached != list(box) or not narrow.numel():  # Some positions lie under no window.
        out.copy_(out.new_zeros(()) if bias is None else bias)
    if not narrow.numel() or not all(reached):
        return
    # What falls outside on both ends is not computed at all.
    padding = [min(own.start - frame.start, frame.stop - own.stop) for own, frame in zip(reached, covered, strict=True)]
    computed = [range(frame.start + pad, frame.stop - pad) for frame, pad in zip(covered, padding, strict=True)]
    stride, dilation = _steps(slides)
    if private.onednn_takes(narrow):
        narrow = narrow.contiguous(memory_format=_layout(narrow))
        result = private.onednn_transposed_convolution(narrow, weight.contiguous(), stride, padding, dilation, groups)
    else:
        result = torch.convolution(narrow, weight, None, stride, padding, dilation, True, [0] * len(slides), groups)
    if bias is not None:
        result += bias
    out[within(reached, box)] = result[within(reached, computed)]


def weight_from_both(
    wide: Tensor, narrow: Tensor, shape: torch.Size, slides: list[Slide], box: Sequence[range]
) -> Tensor:
    groups, (stride, dilation) = wide.shape[1] // shape[1], _steps(slides)
    layout = _layout(wide) if private.onednn_takes(wide) else torch.contiguous_format
    wide, padding = _padded(wide, slides, box, layout)
    if private.onednn_takes(wide) and (layout == torch.contiguous_format or not _goes_to_onednn(wide, shape, slides)):
        wide, layout = wide.contiguous().to_mkldnn(), torch.contiguous_format
    narrow = narrow.contiguous(memory_format=layout)
    settings = (stride, padding, dilation, False, [0] * len(slides), groups, [False, True, False])
    gradients = torch.ops.aten.convolution_backward(narrow, wide, narrow.new_empty(shape), None, *settings)
    return gradients[1]


def _padded(
    wide: Tensor, slides: list[Slide], box: Sequence[range], layout: torch.memory_format
) -> tuple[Tensor, list[int]]:
    """The piece in that layout, and the padding to ask of the kernel, which can only pad both ends alike."""
    padding, frames, held = [], [], []
    for slide, own in zip(slides, box, strict=True):
        covered = slide.covered(own)
        seen = clip(range(slide.wide), covered)
        before, after = seen.start - covered.start, covered.stop - seen.stop
        # Up to a stride of surplus padding at the end makes no further window.
        both = 0 if not seen else before if after <= before < after + slide.stride else min(before, after)
        padding.append(both)
        frames.append(range(covered.start + both, covered.stop - min(both, after)))
        held.append(seen)
    if frames == held:
        return wide.contiguous(memory_format=layout), padding
    shape = [*wide.shape[:2], *map(len, frames)]
    padded = torch.empty(shape, dtype=wide.dtype, device=wide.device, memory_format=layout).zero_()
    if wide.numel():
        padded[within(held, frames)] = wide
    return padded, padding


def _steps(slides: list[Slide]) -> tuple[list[int], list[int]]:
    return [slide.stride for slide in slides], [slide.dilation for slide in slides]


def _layout(piece: Tensor) -> torch.memory_format:
    if piece.shape[1] == 1 or piece.stride(1) != 1:
        return torch.contiguous_format
    return torch.channels_last if piece.dim() == 4 else torch.channels_last_3d


def _goes_to_onednn(wide: Tensor, shape: torch.Size, slides: list[Slide]) -> bool:
    (stride, dilation), none = _steps(slides), [0] * len(slides)
    padding = [slide.kernel * slide.dilation for slide in slides]  # Any that makes the call valid.
    settings = (stride, padding, dilation, False, none, wide.shape[1] // shape[1])
    return bool(private.convolution_backend(wide, wide.new_empty(shape), *settings).name == "Mkldnn")
