"""Images that travel from a worker to the device as bytes, and are floats from 0 to 1 to any code that uses them."""

from typing import Any

import torch
from torch.utils._pytree import tree_map


def as_floats(images: Any) -> Any:
    # A GPU would multiply by the reciprocal of a plain number, which rounds differently.
    return images.float().div_(torch.full((), 255.0, device=images.device))


class ByteImages(torch.Tensor):  # type: ignore[misc]
    raw: Any
    _floats: Any = None

    @staticmethod
    def of(raw: Any) -> "ByteImages":
        images: ByteImages = raw.as_subclass(ByteImages)
        images.raw = raw
        return images

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (ByteImages.of, (self.raw,)) if self._floats is None else self._floats.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return ByteImages.of(self.raw.clone()) if self._floats is None else self._floats.clone()

    def _on_the_host(self) -> Any:
        if self._floats is None:
            self._floats = as_floats(self.raw)  # kept, as the caller may change them in place
        return self._floats

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = getattr(function, "__name__", ""), kwargs or {}
        if args and isinstance(args[0], cls) and args[0]._floats is None:
            raw = args[0].raw
            if name == "pin_memory":
                return cls.of(raw.pin_memory(*args[1:], **options))
            if name == "__len__":
                return len(raw)
            if name == "to" and [*map(type, args[1:])] == [torch.device] and options.keys() <= {"non_blocking"}:
                return as_floats(raw.to(args[1], **options))
        args, options = tree_map(lambda each: each._on_the_host() if isinstance(each, cls) else each, (args, options))
        return function(*args, **options)
