"""Every panel width gives the plain product, whichever of them this CPU would choose."""

import numpy as np
import paddle
import pytest

from pdserve_runtime.builtin.engine import linear

INPUTS = 20


@pytest.fixture(params=[(16,), (48, 32, 16)], ids=["avx2", "avx512"], autouse=True)
def widths(request, monkeypatch):
    monkeypatch.setattr(linear, "panel_widths", lambda: request.param)


@pytest.fixture(params=[96, 64, 80, 7])  # by 48, by 32, by 16, and by none
def weight(request):
    return np.random.default_rng(0).standard_normal((request.param, INPUTS), np.float32)


def on_cpu(array):
    return paddle.to_tensor(array, place="cpu")


@pytest.mark.parametrize("count", [1, 5])
def test_the_product_equals_numpys(weight, count):
    random = np.random.default_rng(1)
    rows = random.standard_normal((count, INPUTS), np.float32)
    bias = random.standard_normal(len(weight), np.float32)

    product = linear.Linear(on_cpu(weight), on_cpu(bias))(on_cpu(rows))

    np.testing.assert_allclose(product.numpy(), rows @ weight.T + bias, atol=1e-5)


def test_a_look_up_gives_rows_of_the_original_matrix(weight):
    wanted = [len(weight) - 1, 0, 5, 5]

    found = linear.Linear(on_cpu(weight)).look_up(wanted)

    np.testing.assert_array_equal(found.numpy(), weight[wanted])
