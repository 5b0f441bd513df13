"""Seeded calls with every option, and the check of results and gradients against float64.

    check(op, make_case(2, 4, 300, 500, 64, dtype=torch.bfloat16, device="cuda", window=(99, 0)))
    check(op, make_packed([5, 0, 300], heads=4, head_dim=64, causal=True))
    check(op, random_case(seed, "cuda", options=("window", "packed")), backward=False)

"Torch's error" is that of the same formula in plain torch operations, in the call's own dtype.
"""

import math
import random
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import torch

from opbuild.ops.attention.dropout import draw_seed, random_bits
from tests.ops.attention.cases import DTYPES, HEAD_DIMS, LAYOUTS, make_call, strided

OPTIONS = (
    "causal", "lower_right", "window", "softcap", "sinks", "dropout", "lse", "packed",
    "key_mask", "mask", "mask_grad", "groups", "value_dim", "scale", "layouts",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """q, k and v are `[B, H, S, D]`; with `lengths`, of packed queries and keys, B is 1."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    options: dict = field(default_factory=dict)
    lengths: tuple | None = None
    mask_grad: bool = False
    seed: int = 0

    def __repr__(self):
        tensors = {
            name: (tuple(t.shape), t.stride(), t.storage_offset(), t.dtype)
            for name in ("q", "k", "v", "mask", "sinks")
            if (t := getattr(self, name)) is not None
        }
        return f"Case({self.seed}, {tensors}, {self.options}, {self.lengths}, {self.mask_grad=})"


def make_case(
    *sizes, window=None, softcap=None, sinks=False, dropout=0.0, return_lse=False, mask_grad=False,
    spread=1.0, **arguments,
):  # fmt: skip
    """`make_call`'s arguments, and the options. `spread` multiplies the logits.

    `mask="keys"` is boolean `[B, 1, 1, Skv]`, with long holes and short ones.
    """
    seed, holes = arguments.get("seed", 0), arguments.get("mask") == "keys"
    q, k, v, mask, causal, scale = make_call(
        *sizes, **arguments | ({"mask": None} if holes else {})
    )
    generator = torch.Generator().manual_seed(seed + 1)
    if holes:
        mask = _holes(random.Random(seed), q.size(0), k.size(2)).to(q.device)
    logits = (2 * torch.randn(q.size(1), generator=generator) + 1).to(q.device) if sinks else None
    options = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    options |= {"dropout": dropout, "return_lse": return_lse}
    return Case(q.mul_(spread), k, v, mask, logits, options, None, mask_grad, seed)


def _holes(draw, batch, length):
    seen = torch.ones(batch, 1, 1, length, dtype=torch.bool)
    for row in seen[:, 0, 0]:
        for _ in range(draw.randint(1, 3)):
            size = draw.choice([1, 5, length // 8, length // 3, length // 2])
            start = draw.choice([0, length - size, draw.randrange(length)])
            row[max(start, 0) : start + size] = False
    return seen


def make_packed(q_lengths, kv_lengths=None, heads=2, head_dim=64, *, padding=0, **arguments):
    """Sequences end to end, and then `padding` rows that belong to none."""
    lengths = tuple(q_lengths), tuple(kv_lengths or q_lengths)
    totals = (max(1, sum(side) + padding) for side in lengths)
    return replace(make_case(1, heads, *totals, head_dim, **arguments), lengths=lengths)


def random_case(
    seed, device="cpu", *, options=OPTIONS, longest=200, shortest=1, head_dims=HEAD_DIMS,
    dtypes=DTYPES, chance=0.3,
):  # fmt: skip
    """A call that uses each of `options` by `chance`. Fewer of them mean fewer kernels to build."""
    draw = random.Random(seed)
    on = {name for name in OPTIONS if draw.random() < chance and name in options}
    batch, kv_heads, head_dim = draw.choice([1, 2, 3]), draw.choice([1, 2]), draw.choice(head_dims)
    heads = kv_heads * (draw.choice([2, 3, 4]) if "groups" in on else 1)

    def length():
        edges = [n for n in (1, 64, 77, 128, 129, 256) if shortest <= n <= longest]
        return (
            draw.choice(edges) if edges and draw.random() < 0.3 else draw.randint(shortest, longest)
        )

    def side():
        return draw.choice([None, 0, 1, 63, 64, *(draw.randrange(longest) for _ in range(4))])

    arguments = {
        "kv_heads": kv_heads,
        "value_dim": draw.choice(head_dims) if "value_dim" in on else head_dim,
        "dtype": draw.choice(dtypes),
        "device": device,
        "layouts": [draw.choice(LAYOUTS if "layouts" in on else LAYOUTS[:3]) for _ in "qkv"],
        "causal": "lower_right" if "lower_right" in on else "causal" in on,
        "scale": draw.choice([0.3, 0.02, -0.2, 0.0]) if "scale" in on else None,
        "window": (side(), side()) if "window" in on else None,
        "softcap": draw.choice([1.0, 5.0, 50.0]) if "softcap" in on else None,
        "sinks": "sinks" in on,
        "dropout": draw.choice([0.1, 0.5]) if "dropout" in on else 0.0,
        "return_lse": "lse" in on,
        "seed": seed,
    }
    if "packed" in on:
        count = draw.randint(1, 4)
        sides = [[length() * (i == 0 or draw.random() > 0.15) for i in range(count)] for _ in "qk"]
        for lengths in sides:
            draw.shuffle(lengths)
        kv_lengths = draw.choice(sides)
        padding = draw.choice([0, 0, 9])
        return make_packed(sides[0], kv_lengths, heads, head_dim, padding=padding, **arguments)
    q_len = length()
    sizes = (batch, heads, q_len, draw.choice([q_len, length(), length()]))
    if on & {"mask", "mask_grad"}:
        shape = [draw.choice([n, n, 1]) for n in sizes[:3]] + [draw.choice([sizes[3]] * 7 + [1])]
        arguments["mask_shape"] = tuple(shape[draw.choice([0, 0, 0, 1, 2, 3]) :])
        arguments["mask"] = draw.choice(["additive", "float32", "bool"][: 3 - ("mask_grad" in on)])
    elif "key_mask" in on:
        arguments["mask"] = "keys"
    return make_case(*sizes, head_dim, mask_grad="mask_grad" in on, **arguments)


def call(op, case, q, k, v, mask, sinks):
    """The op's result and lse, or None for that, in the shapes of a batch."""
    if case.lengths is None:
        result = op.attention(q, k, v, mask, sinks=sinks, **case.options)
        return result if case.options["return_lse"] else (result, None)
    bounds = [
        torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=q.device)
        for side in case.lengths
    ]
    rows = (t[0].transpose(0, 1) for t in (q, k, v))
    result = op.attention_varlen(
        *rows, *bounds, *map(max, case.lengths), sinks=sinks, **case.options
    )
    out, lse = result if case.options["return_lse"] else (result, None)
    return out.transpose(0, 1)[None], None if lse is None else lse[None]


def formula(case, q, k, v, mask, sinks):
    """The result and lse in plain torch, with the scores in q's dtype and a softmax in float32."""
    o, device = case.options, q.device
    batch, heads, q_len, head_dim = q.shape
    k, v = (t.repeat_interleave(heads // t.size(1), dim=1) for t in (k, v))
    # Each row's sequence (-1 and -2 for padding), its place in that, and that one's length.
    sequence, place, size = [], [], []
    for side, (lengths, total) in enumerate(
        zip(case.lengths or ([q_len], [k.size(2)]), (q_len, k.size(2)), strict=True)
    ):
        number, index = torch.full((total,), -1 - side), torch.zeros(total, dtype=torch.long)
        for n, (start, stop) in enumerate(pairwise([0, *accumulate(lengths)])):
            number[start:stop], index[start:stop] = n, torch.arange(stop - start)
        sequence.append(number.to(device))
        place.append(index.to(device))
        size.append(torch.tensor(lengths, device=device))
    shift = (size[1] - size[0])[sequence[0]] if o["causal"] == "lower_right" else 0
    ahead = place[1] - (place[0] + shift)[:, None]
    left, right = (math.inf if side is None else side for side in o["window"] or (None, None))
    seen = (sequence[0][:, None] == sequence[1]) & (-left <= ahead) & (ahead <= right)
    seen = seen & (ahead <= 0) if o["causal"] else seen

    scores = q @ k.mT * (head_dim**-0.5 if o["scale"] is None else o["scale"])
    if o["softcap"]:
        scores = (scores / o["softcap"]).tanh() * o["softcap"]
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    scores = scores.where(seen, -math.inf).to(torch.promote_types(q.dtype, torch.float32))
    if sinks is not None:
        column = sinks[:, None].where(sequence[0] >= 0, -math.inf).expand(scores.shape[:3])
        scores = torch.cat([scores, column[..., None]], -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0.0)
    weights = scores.softmax(-1).masked_fill(empty, 0.0)[..., : k.size(2)].to(q.dtype)
    if p := o["dropout"]:
        torch.manual_seed(case.seed)
        head = torch.arange(batch * heads, device=device).view(batch, heads, 1, 1)
        head = head + sequence[0].clamp(min=0)[:, None] * heads
        bits = random_bits(draw_seed(device), head, place[0][:, None], place[1])
        weights = weights * (bits >= round(p * 2**32)) / (1 - p)
    return weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def leaves(case, backward=True, dtype=None):
    """q, k, v, the mask and the sinks, by name, as new leaves of a graph."""
    found = {}
    for name in ("q", "k", "v", "mask", "sinks"):
        t = getattr(case, name)
        if t is not None and t.is_floating_point():
            t = t.detach() if dtype is None else t.detach().to(dtype)
            t.requires_grad_(backward and (name != "mask" or case.mask_grad))
        found[name] = t
    return found


def results(function, case, backward=True, dtype=None):
    """out, lse and the gradients, by name. `function` takes the case and its leaves."""
    return _results(function, case, backward, dtype)[0]


def _results(function, case, backward, dtype, with_noise=False):
    inputs = leaves(case, backward, dtype)
    torch.manual_seed(case.seed)
    out, lse = function(case, *inputs.values())
    found = {"out": out} | ({"lse": lse} if case.options["return_lse"] else {})
    if not backward:
        return found, {}
    generator = torch.Generator().manual_seed(case.seed + 2)
    d_out = torch.randn(out.shape, generator=generator).to(out.device, case.q.dtype).to(out.dtype)
    d_out = strided(d_out, LAYOUTS[case.seed % 3])
    d_lse = torch.randn(out.shape[:3], generator=generator).to(out.device)
    wanted = {f"d{name}": t for name, t in inputs.items() if t is not None and t.requires_grad}
    seeds = [d_out, d_lse.to(lse.dtype)] if "lse" in found else [d_out]
    gradients = torch.autograd.grad(list(found.values()), list(wanted.values()), seeds, with_noise)
    noise = {}
    if with_noise:
        # A fused backward, torch's included, takes delta from the rounded result. An error in delta
        # acts as a gradient of lse does; it shows where the exact gradient cancels to nothing.
        size = (d_out * out.detach()).norm(dim=-1)
        moved = torch.autograd.grad(lse, list(wanted.values()), size, materialize_grads=True)
        noise = dict(zip(wanted, moved, strict=True))
    found |= dict(zip(wanted, gradients, strict=True))
    return {name: t.detach() for name, t in found.items()}, noise


def compare(got, case, backward=True):
    """Assert that `results` have at most twice torch's error. Gives the ratios, by name."""
    exact, noise = _results(formula, case, backward, torch.float64, with_noise=True)
    torchs = results(formula, case, backward)
    # Beside that, a rounding or two is allowed, since torch's error may be zero.
    eps = torch.finfo(case.q.dtype).eps * (4 if case.q.dtype == torch.float32 else 0.5)
    ratios, faults = {}, []
    for name, wanted in exact.items():
        ours, theirs = got[name], torchs[name]
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (name, case)
        hidden = wanted.isneginf()
        error = (ours.double() - wanted).abs().masked_fill(hidden & ours.isneginf(), 0.0)
        error = error.nan_to_num(math.inf, math.inf)
        peer = (theirs.double() - wanted).abs().masked_fill(hidden, 0.0)
        floor = eps * (
            wanted.masked_fill(hidden, 0.0).abs() + noise.get(name, wanted.new_zeros(())).abs()
        )
        luck = 1 + 8 / math.sqrt(error.numel())  # Among few elements, torch's may all round well.
        limit = luck * (4 * peer.max() + 2 * floor.max())
        ratios[name] = (error.norm() / peer.norm().clamp(min=1e-300)).item()
        if error.norm() > luck * (2 * peer.norm() + floor.norm()) or error.max() > limit:
            faults.append(f"{name}: {ratios[name]:.3g} of torch's error{_where(error, limit)}")
    assert not faults, "\n".join([*faults, repr(case)])
    return ratios


def _where(error, limit):
    wrong = (error > limit).nonzero()
    if not len(wrong):
        return ""
    return (
        f"; {len(wrong)} of {error.numel()} are far off ({int(error.isinf().sum())} not finite), "
        f"within {wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}, first {wrong[0].tolist()}"
    )


def check(op, case, backward=True, kernels=None):
    """Run the op and `compare`. Gives the names of the kernels, forward first, and the ratios.

    `kernels` is what each of those names must start with, such as "hopper" or ("cpu", "cpu").
    """
    op._plans.clear()
    got = results(lambda *arguments: call(op, *arguments), case, backward)
    names = [plan.kernel.name for plan in op._plans.values()]
    if kernels is not None:
        starts = [kernels] * len(names) if isinstance(kernels, str) else kernels
        assert all(map(str.startswith, names, starts)), (names, case)
    try:
        return names, compare(got, case, backward)
    except AssertionError as error:
        raise AssertionError(f"{names}\n{error}") from None
