"""The bodies of the Open Inference Protocol: JSON, with tensors in it or after it."""

import math
import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

HEADER_LENGTH = "inference-header-content-length"
LARGEST_JSON, MOST_TEXTS = 16 * 2**20, 2**16
DTYPES = {
    "BOOL": "bool",
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "object",
}
DATATYPES = {np.dtype(name): datatype for datatype, name in DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "f": {int, float}, "O": {str}}
_BYTES_FOR_EACH, _NOT_WORTH_COUNTING = {b",": 72, b"[": 112, b"{": 256, b'"': 48}, 2**16
Arrays = dict[str, NDArray[Any]]


class Refusal(Exception):
    """A request that is refused, with the reply's status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Spec:
    """One tensor of a model. A size of -1 may vary, as the batch's always does."""

    name: str
    datatype: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.name!r} of {self.datatype} and the shape {self.shape}"


@dataclass(frozen=True)
class InferRequest:
    """A request that has been parsed and checked.

    Attributes:
        outputs: The parameters of each that is wanted.
    """

    arrays: Arrays
    outputs: dict[str, dict[str, Any]]
    id: str | None


def parse(body: bytes, header_length: str | None, inputs: list[Spec], outputs: list[Spec]) -> InferRequest:
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= len(body)
    ):
        raise Refusal("Inference-Header-Content-Length is the length of the JSON at the start of the body.")
    if (length := len(body) if header_length is None else int(header_length)) > LARGEST_JSON:
        raise Refusal(f"The JSON is over {LARGEST_JSON // 2**20} MiB. Send the tensors as binary data.", 413)
    request, rest = parse_json(body[:length]), memoryview(body)[length:]
    given, arrays = _by_name(request.get("inputs"), "inputs", inputs), {}
    if missing := [spec for spec in inputs if spec.name not in given]:
        raise Refusal(f"An input is missing: {missing[0]}.")
    for name, entry in given.items():
        arrays[name], rest = _array(entry, next(spec for spec in inputs if spec.name == name), rest)
    if rest:
        raise Refusal(f"{len(rest)} bytes after the JSON belong to no input's binary_data_size.")
    if len({len(each) for each in arrays.values()}) > 1:
        raise Refusal("The inputs differ in their first size, which is the number of samples.")
    common = {"binary_data": _parameters(request).get("binary_data_output", False)}
    wanted = _by_name(request.get("outputs") or [{"name": spec.name} for spec in outputs], "outputs", outputs)
    chosen = {name: common | _parameters(entry) for name, entry in wanted.items()}
    if not all(type(count := each.get("classification", 0)) is int and count >= 0 for each in chosen.values()):
        raise Refusal("`classification` is the number of classes to return.")
    if not isinstance(request.get("id"), str | None):
        raise Refusal("`id` is text.")
    return InferRequest({spec.name: arrays[spec.name] for spec in inputs}, chosen, request.get("id"))


def bytes_to_parse(body: bytes, header_length: str | None) -> int:
    """At most, for the objects of its JSON."""
    end = int(header_length) if header_length and header_length.isdecimal() and len(header_length) < 12 else len(body)
    if end < _NOT_WORTH_COUNTING or end > LARGEST_JSON:
        return 0
    return 3 * end + sum(cost * body.count(mark, 0, end) for mark, cost in _BYTES_FOR_EACH.items())


def parse_json(text: bytes) -> dict[str, Any]:
    try:
        found = orjson.loads(text)
    except ValueError as error:
        raise Refusal(f"The body is not JSON, or is nested over 1,024 deep: {error!s:.100}.") from None
    if not isinstance(found, dict):
        raise Refusal("The body has to be a JSON object.")
    return found


def reply(
    about: dict[str, Any], asked: InferRequest, arrays: Arrays, classes: list[str] | None
) -> tuple[bytes, dict[str, str]]:
    """The body, and its headers."""
    entries, blobs = list[dict[str, Any]](), []
    for name, parameters in asked.outputs.items():
        array = (
            _top_classes(arrays[name], count, classes) if (count := parameters.get("classification")) else arrays[name]
        )
        entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if parameters["binary_data"]:
            blobs.append(b"".join(map(_with_length, array.flat)) if array.dtype == object else array.tobytes())
            entries.append(entry | {"parameters": {"binary_data_size": len(blobs[-1])}})
        elif array.dtype == object:
            entries.append(entry | {"data": list(map(_as_text, array.flat))})
        else:  # What is not finite becomes null.
            entries.append(entry | {"data": array.ravel().astype(float) if array.dtype.kind == "f" else array.ravel()})
    fields = about | ({"id": asked.id} if asked.id else {}) | {"outputs": entries}
    text = orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)
    if not blobs:
        return text, {"content-type": "application/json"}
    return b"".join([text, *blobs]), {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(text))}


def _with_length(text: str | bytes) -> bytes:
    data = text if isinstance(text, bytes) else text.encode(errors="replace")
    return struct.pack("<I", len(data)) + data


def _as_text(text: str | bytes) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else text


def _shown(value: Any) -> str:
    """A part of a request, however long or deep."""
    return f"{reprlib.repr(value):.100}"


def _by_name(entries: Any, what: str, specs: list[Spec]) -> dict[str, dict[str, Any]]:
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise Refusal(f"`{what}` is a list of objects. The model has {', '.join(map(str, specs))}.")
    names = [spec.name for spec in specs]
    if wrong := [each.get("name") for each in entries if each.get("name") not in names]:
        raise Refusal(f"The model has no {what[:-1]} {_shown(wrong[0])}. It has {', '.join(map(str, specs))}.")
    if len(found := {each["name"]: each for each in entries}) < len(entries):
        raise Refusal(f"`{what}` has a name twice.")
    return found


def _parameters(entry: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(found := entry.get("parameters") or {}, dict):
        raise Refusal("`parameters` is an object.")
    return found


def _array(entry: dict[str, Any], spec: Spec, rest: memoryview) -> tuple[NDArray[Any], memoryview]:
    shape, dtype = entry.get("shape"), np.dtype(DTYPES[spec.datatype])
    is_shape = (
        isinstance(shape, list) and len(shape) == len(spec.shape) and all(type(n) is int and n > 0 for n in shape)
    )
    fits = is_shape and all(wanted in (-1, size) for size, wanted in zip(shape, spec.shape, strict=True))  # type: ignore[arg-type]
    if not fits or not shape or entry.get("datatype") != spec.datatype:
        raise Refusal(f"Expected {spec}, and got {_shown(entry.get('datatype'))} and {_shown(shape)}.")
    count = math.prod(shape)
    if (size := _parameters(entry).get("binary_data_size")) is None:
        return _from_json(entry.get("data"), spec, dtype, count).reshape(shape), rest
    if spec.datatype == "BYTES" and type(size) is int and 0 <= size <= len(rest):
        return _from_binary_texts(rest[:size], spec, count).reshape(shape), rest[size:]
    if spec.datatype == "BYTES":
        raise Refusal(f"The binary_data_size of {spec.name!r} is {_shown(size)}, and {len(rest)} bytes follow.")
    if type(size) is not int or size != count * dtype.itemsize or size > len(rest):
        raise Refusal(f"{spec.name!r} takes {count * dtype.itemsize:.0f} bytes, and has {_shown(size)} of {len(rest)}.")
    array = np.frombuffer(rest[:size], np.uint8 if dtype.kind == "b" else dtype).astype(dtype)
    return array.reshape(shape), rest[size:]


def _from_binary_texts(data: memoryview, spec: Spec, count: int) -> NDArray[Any]:
    """Each has its length before it, in four bytes."""
    if count > MOST_TEXTS:
        raise Refusal(f"{spec.name!r} has over {MOST_TEXTS:,} texts. Send fewer at once.", 413)
    texts, at = list[bytes](), 0
    while len(texts) < count and at + 4 <= len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
        texts.append(bytes(data[start:at]))
    if len(texts) < count or at != len(data):
        raise Refusal(f"The bytes of {spec.name!r} have to be {count:,} texts, each after its length in four bytes.")
    return np.array(texts, object)


def _from_json(data: Any, spec: Spec, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    refusal = Refusal(f"The `data` of {spec.name!r} has to be as many values of {spec.datatype} as its shape says.")
    flat = data
    for _ in spec.shape[1:]:  # By hand, since NumPy would make room for the longest text in every place.
        if isinstance(flat, list) and all(isinstance(each, list) for each in flat):
            flat = [inner for each in flat for inner in each]
    kinds: set[type] = _JSON_TYPES.get(dtype.kind, {int})
    if not isinstance(flat, list) or len(flat) != count or not set(map(type, flat)) <= kinds:
        raise refusal
    try:
        with np.errstate(over="raise"):
            return np.array(flat, dtype)
    except (OverflowError, FloatingPointError):
        raise refusal from None


def _top_classes(scores: NDArray[Any], count: int, classes: list[str] | None) -> NDArray[Any]:
    """As Triton gives them: the score, the index and the name."""
    if scores.ndim != 2 or scores.dtype == object:
        raise Refusal("`classification` is for an output with one score for each class.")
    names = [f":{each}" for each in classes] if classes and len(classes) == scores.shape[1] else [""] * scores.shape[1]
    order = np.argsort(-scores.astype(float), axis=1, kind="stable")[:, :count]
    return np.array(
        [[f"{row[at]:f}:{at}{names[at]}" for at in top] for row, top in zip(scores, order, strict=True)], object
    )
