"""torch 1.x's functions of linear algebra, with their old arguments and results, on top of `torch.linalg`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Eigendecomposition(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Solution(NamedTuple):
    solution: Tensor
    LU: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    QR: Tensor


def symeig(input: Tensor, eigenvectors: bool = False, upper: bool = True) -> Eigendecomposition:
    triangle = "U" if upper else "L"
    if eigenvectors:
        return Eigendecomposition(*torch.linalg.eigh(input, triangle))
    return Eigendecomposition(torch.linalg.eigvalsh(input, triangle), input.new_empty(0))


def eig(input: Tensor, eigenvectors: bool = False) -> Eigendecomposition:
    """Return real tensors for a real matrix: a pair of conjugate vectors becomes a real and an imaginary column."""
    values, vectors = torch.linalg.eig(input)
    if not input.is_complex():
        vectors = torch.where(values.imag < 0, -vectors.imag, vectors.real)
        values = torch.view_as_real(values)
    return Eigendecomposition(values, vectors if eigenvectors else input.new_empty(0))


def solve(input: Tensor, A: Tensor) -> Solution:
    factors, pivots = torch.linalg.lu_factor(A)
    solution = torch.linalg.lu_solve(factors, pivots, input)
    return Solution(solution, factors.expand(*solution.shape[:-2], -1, -1))


def lstsq(input: Tensor, A: Tensor) -> LeastSquares:
    """Return the solution. If there are more equations than unknowns, rows follow whose norm is the residual."""
    rows, columns = A.shape
    targets = input.reshape(rows, -1)
    solution = torch.linalg.lstsq(A, targets, driver="gels").solution
    if rows < columns:
        return LeastSquares(solution, torch.geqrf(A.detach().mH)[0].mH)
    factors, scales = torch.geqrf(A.detach())
    residuals = torch.ormqr(factors, scales, targets.detach(), transpose=True)[columns:]
    return LeastSquares(torch.cat([solution, residuals]), factors)


def matrix_rank(input: Tensor, tol: float | None = None, symmetric: bool = False) -> object:
    return torch.linalg.matrix_rank(input, atol=tol, hermitian=symmetric)


def qr(input: Tensor, some: bool = True, *, out: object = None) -> object:
    return torch.linalg.qr(input, "reduced" if some else "complete", out=out)


def cholesky(input: Tensor, upper: bool = False, *, out: object = None) -> object:
    return torch.linalg.cholesky(input, upper=upper, out=out)
