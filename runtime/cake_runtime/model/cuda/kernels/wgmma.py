# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""A dot product that is safe in a loop on Hopper, whose wgmma instructions are asynchronous.

Triton lets a loop's last wgmma run on into the next iteration. If its left operand is in registers,
ptxas before 13.3 reuses them while the wgmma still reads them, and results are wrong now and then.
See https://github.com/triton-lang/triton/issues/9433.
"""

import triton
import triton.language as tl


@triton.jit
def finished_dot(left, right, sums, WARPGROUPS: tl.constexpr):
    """Returns `sums + left @ right`, and leaves no wgmma running. float32 never uses TF32."""
    sums = tl.dot(left, right, sums, input_precision="ieee")
    if WARPGROUPS:  # Triton must wait before any other use of the sums. This one costs nothing.
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums
