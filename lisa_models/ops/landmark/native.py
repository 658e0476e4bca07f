"""Landmark attention's two steps in the fused CPU kernel, which reads fp32 rows where they lie."""

import ctypes

import torch
from torch import Tensor

from lisa_models.ops.landmark.planning import Plan
from lisa_models.ops.native import library


class _Rows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))


def _structure(sizes: str, matrices: str, vectors: str) -> type[ctypes.Structure]:
    kinds = {sizes: ctypes.c_int64, matrices: _Rows, vectors: ctypes.c_void_p}
    fields = [(name, kind) for names, kind in kinds.items() for name in names.split()]
    return type("Call", (ctypes.Structure,), {"_fields_": fields})


# Both mirror csrc/landmark.h.
_CALLS = {
    "landmark_assign": _structure(
        "tokens width count threads products", "x directions sums", "offsets members"
    ),
    "landmark_attend": _structure(
        "queries keys width value_width groups exact clusters threads products",
        "q k v centres y",
        "group_of cluster_of",
    ),
}


class NativeSteps:
    """For heads that were given in `dtype`, which their products may then take too."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.in_bf16 = library.multiplies_in_bf16(dtype)

    def assign(self, x: Tensor, directions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        (tokens, width), count = x.shape, len(directions)
        members, sums = x.new_empty(tokens, dtype=torch.int64), x.new_zeros(count, width + 1)
        arrays = dict(x=x, directions=directions, sums=sums, offsets=offsets, members=members)
        self._run("landmark_assign", (tokens, width, count), arrays)
        return members, sums

    def attend_groups(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        y = q.new_empty(len(q), v.shape[1])
        arrays = dict(
            q=q, k=k, v=v, centres=plan.centres, y=y, group_of=plan.groups, cluster_of=plan.clusters
        )
        self._run("landmark_attend", (len(q), *k.shape, v.shape[1], *plan.level), arrays)
        return y

    def _run(self, entry: str, sizes: tuple[int, ...], arrays: dict[str, Tensor]) -> None:
        dense = {name: x if x.stride(-1) == 1 else x.contiguous() for name, x in arrays.items()}
        places = {
            name: x.data_ptr() if x.ndim == 1 else _Rows(x.data_ptr(), x.stride(0))
            for name, x in dense.items()
        }
        library.run(entry, _CALLS[entry](*sizes, torch.get_num_threads(), self.in_bf16, **places))
