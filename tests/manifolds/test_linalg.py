import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation
from torch.autograd import gradcheck, gradgradcheck

from torchkreg.manifolds import linalg, matrix_to_quaternion, quaternion_to_matrix

from .spaces import normal, rotation, tensor

FUNCTIONS = [
    (linalg.matrix_log, scipy.linalg.logm),
    (linalg.matrix_exp, scipy.linalg.expm),
    (linalg.matrix_sqrt, scipy.linalg.sqrtm),
]


def with_spectrum(values):
    return (rotation(3) * tensor(values) @ rotation(3).mT).requires_grad_()


@pytest.mark.parametrize(("function", "reference"), FUNCTIONS)
@pytest.mark.parametrize("values", [[3, 1, 1], [2, 2, 2], [1, 1 + 1e-9, 0.01]])
def test_values_and_gradients_at_repeated_eigenvalues(function, reference, values):
    matrix = with_spectrum(values)
    np.testing.assert_allclose(function(matrix).detach(), reference(matrix.detach().numpy()), atol=1e-12)
    assert gradcheck(function, matrix, check_forward_ad=True)


@pytest.mark.parametrize("function", [linalg.matrix_log, linalg.matrix_exp, linalg.matrix_sqrt, linalg.polar])
def test_second_derivatives_at_distinct_eigenvalues(function):
    assert gradgradcheck(function, with_spectrum([3, 2, 0.5]))


@pytest.mark.parametrize(("columns", "special"), [(4, False), (4, True), (2, False)])
def test_polar_gradient_at_an_orthogonal_matrix(columns, special):
    for matrix in (rotation(4), torch.eye(4).double(), normal(4, 4), normal(4, 4)):
        assert gradcheck(
            lambda m: linalg.polar(m, special=special), matrix[:, :columns].clone().requires_grad_()
        )


def test_polar_matches_scipy():
    matrix = normal(5, 3)
    np.testing.assert_allclose(linalg.polar(matrix), scipy.linalg.polar(matrix.numpy())[0], atol=1e-13)


def test_eigh_in_chunks(monkeypatch):
    matrices, sizes, whole = linalg.symmetric_part(normal(5, 2, 3, 3)), [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda part: sizes.append(len(part)) or whole(part))
    torch.testing.assert_close(linalg.eigh(matrices, chunk=4), tuple(whole(matrices)))
    assert sizes == [4, 4, 2]


@pytest.mark.gpu
def test_a_large_cuda_batch():
    matrices = linalg.symmetric_part(normal(40_000, 3, 3))
    torch.testing.assert_close(linalg.eigh(matrices.cuda())[0].cpu(), torch.linalg.eigvalsh(matrices))


def test_quaternions_match_scipy():
    quaternions = torch.cat([normal(50, 4), torch.eye(4)])
    matrices = quaternion_to_matrix(quaternions)
    np.testing.assert_allclose(matrices, Rotation.from_quat(quaternions.roll(-1, -1)).as_matrix(), atol=1e-14)
    torch.testing.assert_close(quaternion_to_matrix(matrix_to_quaternion(matrices)), matrices)
