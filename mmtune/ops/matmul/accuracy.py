"""The error model."""

import numpy as np

from mmtune.ops.matmul.candidate import fp32_acc
from mmtune.ops.matmul.problem import Problem
from mmtune.ops.table import Array, Table

ROUNDING = {"FLOAT32": 0.0, "BFLOAT16": 0.0017, "BFLOAT8_B": 0.008, "BFLOAT4_B": 0.2}
"""The relative L2 error that one rounding to each dtype adds."""


def error(p: Problem, c: Table) -> Array:
    return np.hypot(0.004, np.where(fp32_acc(p, c), 0, 0.003 * c.in0_block_w**0.7))
