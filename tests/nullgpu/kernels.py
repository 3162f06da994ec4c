"""Computes a CUDA operator's values with the CPU's kernel, and stands in for the operators that cannot run at all."""

import functools

import torch
from torch._prims_common import suggest_memory_format

_CPU, _NARROW = torch.device("cpu"), (torch.half, torch.bfloat16)
_IN_FLOAT32 = {
    "convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "_softmax", "_log_softmax",
    "_softmax_backward_data", "_log_softmax_backward_data", "native_batch_norm", "native_batch_norm_backward",
    "upsample_bilinear2d_backward",
}  # fmt: skip
_SOLVING = {"linalg_cholesky_ex", "_linalg_check_errors", "linalg_solve_triangular"}  # in some releases' pose loss
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def mapped(change, tree):
    if isinstance(tree, list | tuple):
        items = [mapped(change, each) for each in tree]
        return items if isinstance(tree, list) else tuple(items)
    return {key: mapped(change, each) for key, each in tree.items()} if isinstance(tree, dict) else change(tree)


def tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and type(value[0]) is not int:
            found += tensors(value)
    return found


def on_the_host(value):
    """A CUDA tensor's very bytes as a CPU tensor, which does not keep them allocated."""
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return _CPU if isinstance(value, torch.device) else value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    own = value.untyped_storage()
    raw = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(raw, value.storage_offset(), value.shape, value.stride())


def _widened(value):
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


@functools.cache
def has_tag(operator, *names):
    return any(getattr(torch.Tag, name) in operator.tags for name in names)


def generator_offset():
    """How far the device's generator has moved. torch moves it by itself, and saves and restores it."""
    return torch.cuda.default_generators[torch.cuda.current_device()].get_offset()


def seed_at(offset):
    return hash((torch.cuda.initial_seed(), offset)) % 2**31


@functools.cache
def _noise(dtype):
    return (torch.rand(1_000_003, generator=torch.Generator().manual_seed(0)) - 0.5).to(dtype)


def fill_with_noise(tensor):
    """Fill a dense tensor, with the same values each time."""
    noise = _noise(tensor.dtype)
    for part in tensor.as_strided([tensor.numel()], [1]).split(len(noise)):
        part.copy_(noise[: len(part)])


def computed(operator, args, kwargs, seed=None):
    name = operator._opname
    if name in _IN_FLOAT32:
        args = mapped(_widened, (*args[:2], False) if name.endswith("softmax") else args)
    by_a_number = name in {"div", "div_"} and isinstance(args[1], int | float) and args[1] and not kwargs
    if by_a_number and args[0].dtype == torch.float32:
        return getattr(args[0], name.replace("div", "mul"))(1 / args[1])  # as CUDA's kernel does
    if name == "sort" and not kwargs.get("stable") and args[0].shape[-1] > 32:  # CUDA's sort is stable from there
        return torch.sort(
            args[0],
            stable=True,
            **dict(zip(("dim", "descending"), args[1:], strict=False))
            | {key: value for key, value in kwargs.items() if key != "stable"},
        )
    if seed is None:
        return operator(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return operator(*args, **kwargs)


def reads_a_size(operator, args):
    """Whether CUDA's code would read its result's size from a kernel, which here has not run."""
    name = operator._opname
    if name in _INDEXING:
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        return bool(masks) and (name == "index" or args[2].is_cuda or args[2].numel() > 1)
    if name in _SOLVING:  # the stand-in has no solver, so these count as a wait too
        return True
    tagged = has_tag(operator, "dynamic_output_shape", "data_dependent_output")
    return operator.namespace == "torchvision" or (tagged and name != "_local_scalar_dense")


def _allocated(like, **options):
    def allocate(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        layout = options.get("layout") if tensor.ndim == 4 else None
        dtype = options.get("dtype", tensor.dtype)
        return torch.empty(tensor.shape, dtype=dtype, device=options["device"], memory_format=layout)

    return mapped(allocate, like)


def _require(holds, operator, given):
    if not holds:
        raise RuntimeError(f"{operator} got {[(each.device, each.dtype) for each in given]}")


def convolution_result(operator, args, kwargs, given):
    """Allocate a convolution's result as cuDNN would."""
    _require(all(each.is_cuda and each.dtype == given[0].dtype for each in given), operator, given)
    image_and_weight = given[operator._opname != "convolution" :][:2]
    last = any(suggest_memory_format(each) == torch.channels_last for each in image_and_weight)
    shapes = operator(*mapped(lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x, args), **kwargs)
    layout = torch.channels_last if last else torch.contiguous_format
    return _allocated(shapes, dtype=given[0].dtype, device=given[0].device, layout=layout)


def result_and_values(operator, args, kwargs, given):
    """Run an operator that reads a size: wait as it would, then return its result on the device and its values."""
    _require(all(each.is_cuda for each in (given[:1] if operator._opname in _INDEXING else given)), operator, given)
    torch.empty((), device="cuda").item()
    values = computed(operator, *mapped(on_the_host, (args, kwargs)))
    return args[0] if operator._schema.is_mutable else _allocated(values, device=given[0].device), values
