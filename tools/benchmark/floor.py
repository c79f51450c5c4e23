"""The product floor: the matrix products that a step needs on real tokens, at their best speed.

They are found by watching the unfused model's linear layers. Attention's own products are left out,
which can only lower the floor. Only on audio and images are they too large for that: there
attention over the input and the convolutions count, as linear layers of as many multiplications.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep.core.cpu.cpu_matmul import onednn_matmul
from halfstep.core.cpu.half_matmul import has_matrix_hardware
from halfstep.core.tensors import widened
from halfstep.models.ops.product import products_for
from tools.benchmark.batches import IGNORED, Batch
from tools.benchmark.case import Contender, Setup

Run = Callable[[], object]


class Product(NamedTuple):
    """One of a linear layer's three products."""

    result: str  # "output", "input gradient" or "weight gradient"
    rows: str  # a key of what `count_rows` returns
    inputs: int
    outputs: int


class Operand(NamedTuple):
    narrow: Tensor
    wide: Tensor  # the same in fp32, on a CPU

    def transposed(self) -> "Operand":
        return Operand(self.narrow.t(), self.wide.t())


class ProductsInFp32(TorchDispatchMode):
    """Makes a CPU's 16-bit products quick. Autograd, above it, saves the same tensors."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm", "convolution"):
            return op(*map(widened, args), **(kwargs or {})).to(args[0].dtype)
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            options = {key: widened(value) for key, value in (kwargs or {}).items()}
            output, log_sum_exp = op(*map(widened, args), **options)
            return output.to(args[0].dtype), log_sum_exp
        return op(*args, **(kwargs or {}))


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # Layers that read one input are joined: their outputs, by input and whether they train.
        self.outputs: Counter[tuple[Tensor, bool]] = Counter()
        self.before_attention: set[tuple[Tensor, bool]] = set()
        self.attention: list[tuple[Tensor, Tensor]] = []  # queries and keys
        self.convolutions: list[tuple[Tensor, Tensor, Tensor]] = []  # input, weight and output

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is F.linear:
            self.outputs[args[0], args[1].requires_grad] += len(args[1])
        elif function is torch.addmm:  # GPT-2's linear layers, which flatten their input
            self.outputs[args[1][None], args[2].requires_grad] += args[2].shape[1]
        elif function is F.scaled_dot_product_attention:
            self.before_attention.update(self.outputs)
            self.attention.append(args[:2])
        elif function is F.softmax:  # in a model that has only eager attention
            self.before_attention.update(self.outputs)
        elif function in (F.conv1d, F.conv2d):
            self.convolutions.append((args[0], args[1], result))
        return result


def needed_products(model: Any, batch: Batch) -> list[Product]:
    """Frozen weights get no gradient. After the last attention, only rows that are read count."""
    probe, is_seq2seq = (
        {name: each[:1] for name, each in batch.items()},
        model.config.is_encoder_decoder,
    )
    if is_seq2seq:
        probe["labels"] = probe["labels"][:, :1]  # its length tells the decoder's rows apart
    with _Watcher() as watcher:
        model(**probe)
    if not watcher.before_attention:
        raise ValueError(f"{type(model).__name__} has no attention")
    products: list[Product] = []

    def add(rows: str, inputs: int, outputs: int, passes_back: bool, trains: bool) -> None:
        needs = {"output": True, "input gradient": passes_back, "weight gradient": trains}
        products.extend(Product(each, rows, inputs, outputs) for each in needs if needs[each])

    for (input, trains), outputs in watcher.outputs.items():
        is_real = input.shape[1] > 1 if is_seq2seq else (input, trains) in watcher.before_attention
        rows = "sequences" if input.dim() == 2 else "real" if is_real else "read"
        if input.dim() == 3 and input.shape[1] == 2 * getattr(model.config, "position_buckets", 0):
            rows = "distances"
        add(rows, input.shape[-1], outputs, input.requires_grad, trains)
    for input, weight, output in watcher.convolutions:
        rows = "frames" if output.shape[-1] == input.shape[-1] else "real"
        add(rows, weight[0].numel(), len(weight), input.requires_grad, weight.requires_grad)
    for query, key in watcher.attention if "input_ids" not in batch else ():
        (_, heads, queries, size), keys = query.shape, key.shape[2]
        if keys > 1:  # the scores, and then the weighted sum of the values
            rows = "real" if queries > 1 else "read"
            add(rows, heads * size, keys, query.requires_grad, key.requires_grad)
            add(rows, keys, heads * size, query.requires_grad, key.requires_grad)
    return products


def count_rows(batch: Batch, config: Any) -> dict[str, int]:
    """An encoder-decoder's source has the "real" rows, and its target the "read" ones."""
    labels = batch["labels"]
    frames = batch["input_features"][:, 0].numel() if "input_features" in batch else 0
    if "pixel_values" in batch:
        real = len(labels) * (1 + (config.image_size // config.patch_size) ** 2)
    elif "position_ids" in batch:
        real = labels.numel()
    else:
        real = frames // 2 if frames else int(batch["attention_mask"].sum())
    distances = 2 * batch["input_ids"].shape[1] - 1 if "input_ids" in batch else 0
    pools_all = labels.dim() == 1 and getattr(config, "classifier_pooling", None) == "mean"
    read = real if pools_all else int((labels != IGNORED).sum())
    return dict(real=real, read=read, sequences=len(labels), frames=frames, distances=distances)


def floor_of(model: Any, batches: Sequence[Batch], setup: Setup) -> Contender:
    counts = [count_rows(batch, model.config) for batch in batches]
    return floor_from(needed_products(model, batches[0]), counts, setup)


def floor_from(products: list[Product], counts: list[dict[str, int]], setup: Setup) -> Contender:
    """Runs a step's products and nothing else. Those of one shape share their operands."""

    @functools.cache  # a vocabulary's weight can take a gigabyte
    def operand(rows: int, columns: int, is_weight: bool = False) -> Operand:
        values = setup.randn(rows, columns, seed=int(is_weight), scale=0.02 if is_weight else 1)
        return Operand(values, values if values.is_cuda else values.float())

    def routes(needed: Product, rows: dict[str, int]) -> list[Run]:
        count, inputs, outputs = rows[needed.rows], needed.inputs, needed.outputs
        weight = operand(outputs, inputs, is_weight=True)
        return _routes(needed.result, operand(count, inputs), operand(count, outputs), weight)

    fastest = {each: _fastest(routes(each, counts[0])) for each in set(products)}

    def step(rows: dict[str, int]) -> Run:
        runs = {each: routes(each, rows)[route] for each, route in fastest.items()}

        def run() -> None:
            for each in products:
                runs[each]()

        return run

    first, *others = map(step, counts)
    return Contender(first, None, other_batches=others)


def _routes(result: str, input: Operand, grad: Operand, weight: Operand) -> list[Run]:
    """The ways to compute a product here: torch's in 16 bits, MKL's, oneDNN's and our own."""
    rows, grads, weights = input.narrow, grad.narrow, [weight.narrow]
    route = products_for(rows, is_empty=not len(rows))
    left, right, ours = {
        "output": (input, weight.transposed(), lambda: route.output(rows, weights, [])),
        "input gradient": (grad, weight, lambda: route.input_gradient(grads, weights)),
        "weight gradient": (
            grad.transposed(),
            input,
            lambda: route.weight_gradient(grads, rows, rows.dtype),
        ),
    }[result]
    narrow = functools.partial(torch.mm, left.narrow, right.narrow)
    if rows.is_cuda:
        return [narrow]
    routes: list[Run] = [ours, functools.partial(torch.mm, left.wide, right.wide)]
    if torch.backends.mkldnn.is_available() and len(rows):
        routes.append(functools.partial(onednn_matmul, left.wide, right.wide))
    return [*routes, narrow] if has_matrix_hardware(rows.dtype) else routes


def _fastest(routes: Sequence[Run]) -> int:
    def seconds(index: int) -> float:
        start = time.perf_counter()
        routes[index]()
        return time.perf_counter() - start

    tries: list[int] = [*range(len(routes))] * 4
    return min(tries, key=seconds)
