"""A weight matrix, stored the way its device multiplies fastest."""

import functools

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.tensors import to_device
from pdserve_runtime.builtin.engine.tuning import panel_widths


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.outputs, self._inputs = weight.shape
        self._bias = bias
        # On CPU, MKL repacks a matrix for every product of two rows or more, which costs as much
        # as the product itself. It does not repack narrow panels, so the weight is cut into those.
        frozen_on_cpu = weight.place.is_cpu_place() and weight.stop_gradient
        widths = panel_widths() if frozen_on_cpu else ()
        self._lanes = next((width for width in widths if not self.outputs % width), 0)
        self._panels = self._lanes and self.outputs // self._lanes
        if self._panels:
            # numpy's transpose is several times faster than Paddle's.
            panels = np.from_dlpack(weight).reshape(-1, self._lanes, self._inputs).swapaxes(1, 2)
            weight = paddle.from_dlpack(np.ascontiguousarray(panels))
            self._bias = None if bias is None else bias.reshape([self._panels, 1, self._lanes])
        self._weight = weight

    def __call__(self, rows: Tensor) -> Tensor:
        return self.to_rows(self.multiply(rows), self.outputs)

    def multiply(self, rows: Tensor) -> Tensor:
        """Returns the product in the order of the panels, which is enough for elementwise work."""
        out = _C_ops.matmul(rows, self._weight, False, not self._panels)
        return out if self._bias is None else _C_ops.add(out, self._bias)

    def to_rows(self, product: Tensor, width: int) -> Tensor:
        """Reorders a product by token and then by output, and cuts it into rows of `width`."""
        if self._panels and (count := product.shape[1]) > 1:
            pieces = _C_ops.reshape_(product, [-1, self._lanes])
            product = _C_ops.gather(pieces, _by_row(self._panels, count), 0)
        return _C_ops.reshape_(product, [-1, width])

    def look_up(self, outputs: list[int]) -> Tensor:
        """Returns rows of the original matrix, so that it can serve as an embedding too."""
        if not self._panels:
            return _C_ops.gather(self._weight, to_device(np.array(outputs)), 0)
        panel, lane = np.divmod(outputs, self._lanes)
        return to_device(np.from_dlpack(self._weight)[panel, :, lane])


@functools.lru_cache(maxsize=16)
def _by_row(panels: int, count: int) -> Tensor:
    return to_device(np.arange(panels * count).reshape(panels, count).T.ravel())
