"""The two back ends that need only torch and Triton.

They differ in whose kernel computes the large product.

For W4A8 in FP8, the low-rank branch is folded into the expanded weight. In INT8 it is not, because
its outliers would flatten the rest of each row.
"""

from abc import abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...backend import Problem
from ...compat import scaled_mm
from ...numbers import E4M3
from ...schemes.base import FULL, Tensors, Weight
from . import layouts, unrounded
from .base import TwoStepKernel, no_kernel_for
from .hardware import byte_type, capability, has_fp4, has_fp8, prefers_block_scales, prefers_int8
from .prologue import Prologue

if TYPE_CHECKING:
    from .triton_quantize4 import Fp4Input


class _Builtin(TwoStepKernel):
    """The accepted layers and weight layouts of the back ends that need no optional library."""

    @classmethod
    def limitation(cls, problem: Problem) -> str | None:
        scheme = problem.scheme.name
        bits = problem.activation_bits
        if scheme not in ("nvfp4", "mxfp4", "int4", "awq", "fp8", "mxfp8"):
            return no_kernel_for(problem)
        if bits == 4 and not has_fp4(problem.target, scheme):
            return f"needs tensor cores for {scheme}"
        if scheme == "fp8" and layouts.input_group(problem) not in (None, 32, 64, 128):
            return "needs FP8 groups of 32, 64 or 128"
        if scheme == "fp8" and bits == 8 and not has_fp8(problem.target):
            return "needs FP8 tensor cores"
        return None

    def prepare(self, weight: Weight) -> Tensors:
        problem = self.problem
        if problem.activation_bits == FULL:
            return layouts.for_decoding(weight, problem)
        if problem.activation_bits == 4:
            return layouts.for_fp4(weight, problem)
        if problem.scheme.weight_bits == 8:
            return layouts.for_fp8(weight, problem)
        dtype = self.operand_type(problem)
        tensors = layouts.for_expansion(weight, problem, dtype)
        if problem.keeps_expanded:
            return self._expanded(tensors, dtype)
        return tensors

    def _expanded(self, tensors: Tensors, dtype: torch.dtype) -> Tensors:
        from .triton_decode import expand

        with torch.cuda.device_of(tensors["codes"]):
            codes = expand(tensors, self.problem, dtype)
        kept = ["bias", "smooth", "output_scales"]
        if not layouts.folds_branch(dtype):
            kept += ["down", "up"]
        return {"codes": codes} | {name: tensors[name] for name in kept if name in tensors}

    @classmethod
    def operand_type(cls, problem: Problem) -> torch.dtype:
        """Return the type in which 8-bit activations meet the weight."""
        return byte_type(problem.target)

    @classmethod
    def takes_prologues(cls, problem: Problem) -> bool:
        return problem.activation_bits == 4 and capability(problem.target) >= 100

    @classmethod
    def run_after(cls, prologue: Prologue, x: Tensor, tensors: Tensors, problem: Problem) -> Tensor:
        from .triton_quantize4 import quantize4

        return cls.multiply4(quantize4(x, tensors, problem, prologue), tensors, problem)

    @classmethod
    def run(cls, x: Tensor, tensors: Tensors, problem: Problem) -> Tensor:
        from .triton_decode import FEW_ROWS, expand, few_rows_linear
        from .triton_quantize import quantize8
        from .triton_quantize4 import quantize4

        bits = problem.activation_bits
        if bits == 4:
            return cls.multiply4(quantize4(x, tensors, problem), tensors, problem)
        if len(x) <= FEW_ROWS and not _holds_8_bits(problem) and x.dtype != torch.float32:
            return few_rows_linear(x, tensors, problem)
        if bits == FULL:
            weight = expand(tensors, problem, x.dtype)
            return torch.nn.functional.linear(x, weight, tensors.get("bias"))
        dtype, group = cls.activation_format(problem)
        codes, scales = quantize8(x, tensors, dtype, group)
        return cls.multiply(x, codes, scales, tensors, problem)

    @classmethod
    def activation_format(cls, problem: Problem) -> tuple[torch.dtype, int | None]:
        return cls.operand_type(problem), _activation_group(problem)

    @classmethod
    def multiply(
        cls, x: Tensor, codes: Tensor, scales: Tensor, tensors: Tensors, problem: Problem
    ) -> Tensor:
        from .triton_decode import expand

        if _holds_8_bits(problem):
            weight = tensors["codes"]
        else:
            weight = expand(tensors, problem, codes.dtype)
        return cls.multiply8(x, codes, scales, weight, tensors, problem)

    def can_skip_rounding(self) -> bool:
        return self.problem.activation_bits == 8 or self.problem.scheme.name in ("nvfp4", "mxfp4")

    def forward_unrounded(self, x: Tensor) -> Tensor:
        problem = self.problem
        tensors = self.tensors
        if problem.keeps_expanded:
            return unrounded.expanded_linear(x, tensors)
        if problem.activation_bits == 4:
            tensors = unrounded.from_fp4(tensors, problem)
        elif problem.scheme.weight_bits == 8:
            tensors = unrounded.from_fp8(tensors, problem)
        return unrounded.decoded_linear(x, tensors, problem)

    def reads_raw_input(self) -> bool:
        return "down" in self.tensors and self.problem.scheme.weight_bits == 8

    @staticmethod
    @abstractmethod
    def multiply8(
        x: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, tensors: Tensors, problem: Problem
    ) -> Tensor:
        """Finish the layer, given the codes and scales of x and an 8-bit weight."""

    @staticmethod
    @abstractmethod
    def multiply4(x: "Fp4Input", tensors: Tensors, problem: Problem) -> Tensor:
        """Finish the layer, given its input in FP4."""


class TorchKernel(_Builtin):
    """The product is `torch._scaled_mm`: cuBLAS, CUTLASS or hipBLASLt."""

    name = "torch"

    @classmethod
    def limitation(cls, problem: Problem) -> str | None:
        if problem.activation_bits == 4 and problem.scheme.name != "nvfp4":
            return "runs W4A4 only for nvfp4"
        if problem.activation_bits == 8:
            if not has_fp8(problem.target):
                return "needs FP8 tensor cores"
            if problem.dtype != torch.bfloat16:
                return "has 8-bit activations only in bfloat16"
            if problem.scheme.weight_bits == 8 and (
                problem.svd_rank or layouts.input_group(problem)
            ):
                return "runs W8A8 only without block scales or a low-rank branch"
        return super().limitation(problem)

    @classmethod
    def is_fallback(cls, problem: Problem) -> bool:
        if problem.activation_bits == 4:
            # torch's product leaves the low-rank branch to another pass over the whole output.
            return problem.svd_rank > 0
        if problem.activation_bits == 8:
            return _is_faster_in_int8(problem) or prefers_block_scales(problem.target)
        return False

    def ends_by_scaling(self) -> bool:
        return self.problem.activation_bits == 4 and "up" not in self.tensors

    @staticmethod
    def multiply8(
        x: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, tensors: Tensors, problem: Problem
    ) -> Tensor:
        by_token = scales.view(-1, 1)
        by_output = tensors["output_scales"].view(1, -1)
        # Fast accumulation would sum all of K in about 14 bits on Hopper.
        return scaled_mm(
            codes,
            weight.T,
            by_token,
            by_output,
            bias=tensors.get("bias"),
            out_dtype=x.dtype,
            use_fast_accum=False,
        )

    @staticmethod
    def multiply4(x: "Fp4Input", tensors: Tensors, problem: Problem) -> Tensor:
        from .triton_gemm import finish

        product = scaled_mm(
            x.codes.view(torch.float4_e2m1fn_x2),
            tensors["codes"].view(torch.float4_e2m1fn_x2).T,
            x.scales.view(E4M3).flatten(),
            tensors["scales"].view(E4M3).flatten(),
            out_dtype=torch.bfloat16,  # not yet scaled, so float16 could overflow
        )
        return finish(product, tensors, problem, low=x.low)


class TritonKernel(_Builtin):
    """The product is our own, with the scales, the low-rank branch and the bias in its epilogue."""

    name = "triton"

    @classmethod
    def operand_type(cls, problem: Problem) -> torch.dtype:
        if _is_faster_in_int8(problem):
            return torch.int8
        return super().operand_type(problem)

    @staticmethod
    def multiply8(
        x: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, tensors: Tensors, problem: Problem
    ) -> Tensor:
        from .triton_branch import project_codes, project_input
        from .triton_gemm import gemm8

        low = None
        if problem.scheme.weight_bits == 8:
            low = project_input(x, tensors)
        elif "down" in tensors and not layouts.folds_branch(codes.dtype):
            low = project_codes(codes, scales, tensors, problem)
        return gemm8(codes, scales, weight, tensors, problem, _activation_group(problem), low)

    @staticmethod
    def multiply4(x: "Fp4Input", tensors: Tensors, problem: Problem) -> Tensor:
        from .triton_gemm import gemm4

        return gemm4(x, tensors, problem)


def _is_faster_in_int8(problem: Problem) -> bool:
    """Whether this is an SVDQuant layer on a GPU that has FP8 but prefers INT8.

    In INT8, one outlier flattens the rest of its token. Only SVDQuant's layers are smoothed to
    prevent that.
    """
    is_svdquant = problem.scheme.weight_bits == 4 and problem.svd_rank > 0
    return is_svdquant and prefers_int8(problem.target)


def _activation_group(problem: Problem) -> int | None:
    """Return how many 8-bit activations share a scale, or None if a whole token does."""
    if problem.scheme.weight_bits == 8:
        return layouts.input_group(problem)
    return None


def _holds_8_bits(problem: Problem) -> bool:
    """Whether the layer's codes go to the tensor cores as they are."""
    return problem.activation_bits == 8 and (
        problem.scheme.weight_bits == 8 or problem.keeps_expanded
    )
