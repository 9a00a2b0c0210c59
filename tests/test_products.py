"""The matrix products, against torch's in float64."""

import math
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.kernels import extension, products
from covey.core.kernels.products import add_product, correct, dots, linear, matmul
from covey.runtime.threads import limited_threads

LAYOUTS = {
    "packed": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "sliced": lambda tensor: torch.cat([tensor, tensor * math.nan], -1)[..., : tensor.shape[-1]],
    "strided": lambda tensor: torch.stack([tensor, tensor * math.nan], -1)[..., 0],
    "repeated": lambda tensor: tensor[..., :1, :].expand_as(tensor),
}
HAS_KERNEL = bool(extension.compiled and products.HAS_AVX512)
layouts = st.sampled_from(list(LAYOUTS.values()))


@contextmanager
def kernel_for_every_size():
    """Yields a list that grows with each call of the kernel."""
    calls, multiply = [], products._multiply
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_BEATS_MKL", HAS_KERNEL)
        patch.setattr(products, "_MIN_MULTIPLICATIONS", 1)
        patch.setattr(products, "_MIN_FOR_AUTOGRAD", 1)
        patch.setattr(products, "_multiply", lambda *arguments: calls.append(multiply(*arguments)))
        yield calls


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-3)


@settings(max_examples=300)
@given(
    clients=st.sampled_from([(), (1,), (3,)]),
    rows=st.integers(0, 14),
    depth=st.integers(0, 35) | st.sampled_from([512, 513, 1041]),
    columns=st.integers(0, 140),
    layout_pair=st.tuples(layouts, layouts),
)
def test_products_of_any_shape_and_layout(clients, rows, depth, columns, layout_pair):
    left, right = (
        layout_pair[0](torch.randn(*clients, rows, depth)),
        layout_pair[1](torch.randn(*clients, depth, columns)),
    )
    expected, before = left.double() @ right.double(), torch.randn(*clients, rows, columns)
    guarded = torch.cat([before.flatten(), torch.full([99], 7.0)])
    with kernel_for_every_size() as calls:
        assert_close(matmul(left, right), expected)
        assert_close(add_product(guarded[:-99].view_as(before), left, right, -0.5), before - 0.5 * expected)
        assert_close(add_product(before * math.nan, left, right, replaces=True), expected)
    assert (guarded[-99:] == 7).all()
    assert len(calls) == 3 * (HAS_KERNEL and rows * depth * columns > 0)


@pytest.mark.parametrize("shapes", [((2, 5, 7), (7, 3)), ((2, 5, 7), (2, 7, 3))])
@pytest.mark.parametrize("layout", ["packed", "transposed"])
@pytest.mark.parametrize("wanted", [(0, 1), (0,), (1,)])
def test_a_products_first_two_derivatives(shapes, layout, wanted):
    operands = [LAYOUTS[layout](torch.randn(shape)) for shape in shapes]

    def derivatives(multiply, dtype):
        tensors = [tensor.to(dtype, copy=True).requires_grad_(at in wanted) for at, tensor in enumerate(operands)]
        variables = [tensors[at] for at in wanted]
        first = torch.autograd.grad(multiply(*tensors).sin().sum(), variables, create_graph=True)
        return *first, *torch.autograd.grad(sum(gradient.square().sum() for gradient in first), variables)

    with kernel_for_every_size() as calls:
        for actual, expected in zip(
            derivatives(matmul, torch.float32), derivatives(torch.matmul, torch.float64), strict=True
        ):
            assert_close(actual, expected)
    assert bool(calls) == HAS_KERNEL


def test_what_the_kernel_cannot_read_is_left_to_torch():
    rows, weight, bias = torch.randn(4, 5, 7), torch.randn(3, 7), torch.randn(3)
    expected = rows @ weight.T + bias
    with kernel_for_every_size() as calls:
        assert_close(torch.vmap(linear, (0, None, None))(rows, weight, bias), expected)
        assert_close(linear(rows.double(), weight.double(), bias.double()).float(), expected)
        assert_close(linear(rows[0, 0], weight, bias), expected[0, 0])
        assert_close(matmul(rows[0].to_sparse(), weight.T) + bias, expected[0])
        with torch.autocast("cpu"):
            assert linear(rows, weight, bias).dtype is torch.bfloat16
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            matmul(rows[0], weight)
        assert not calls
        assert_close(linear(rows, weight, bias), expected)


@pytest.mark.skipif(not HAS_KERNEL, reason="needs AVX-512 and the C extension")
def test_a_rows_result_depends_on_neither_the_threads_nor_the_other_rows():
    left, right = torch.randn(20, 600), torch.randn(600, 150)
    with kernel_for_every_size():
        with limited_threads(1):
            expected = matmul(left[9:12], right)
        left[:9] = left[12:] = math.nan
        with limited_threads(2):
            assert matmul(left, right)[9:12].equal(expected)


@settings(max_examples=200)
@given(
    sizes=st.tuples(st.integers(0, 3), st.integers(0, 22), st.integers(0, 9), st.integers(0, 35)),
    layout=st.sampled_from(["packed", "sliced", "shared", "transposed"]),
)
def test_each_clients_dots_match_float64_in_any_layout(sizes, layout):
    clients, rows, count, length = sizes
    few, many = torch.randn(clients, rows, length), torch.randn(clients, count, length)
    many = {
        "packed": many,
        "sliced": torch.cat([many, many * math.nan], 1)[:, :count],
        "shared": torch.randn(count, length).expand_as(many),
        "transposed": many.mT.contiguous().mT,
    }[layout]
    torch.testing.assert_close(dots(few, many), (few.double() @ many.double().mT).float())
    width = 3 * length % 101 + 1
    out, weights, right = torch.randn(clients, rows, width), torch.randn(count), torch.randn(clients, count, width)
    expected = 0.7 * out - (few.double() @ many.double().mT * weights) @ right.double()
    correct(out, 0.7, few, many, weights, right)
    torch.testing.assert_close(out, expected.float(), atol=1e-4, rtol=1e-4)
