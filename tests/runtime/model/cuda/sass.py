"""Checks a property of compiled machine code (SASS) that a run on a GPU would test only by luck."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
_REGISTER_WGMMA = re.compile(r"HGMMA\S* R\d+, R\d+,")


def has_wgmma_hazard(kernel):
    """Whether a wgmma with an operand in registers is still running when the code branches.

    Returns None if the kernel has no such wgmma.
    """
    running = None
    for text in instructions_of(kernel) if "wgmma" in kernel.asm["ptx"] else ():
        if _REGISTER_WGMMA.search(text):
            running = True
        elif running and text == "WARPGROUP.DEPBAR.LE gsb0, 0x0":
            running = False
        elif running and "BRA" in text:
            return True
    return running


def instructions_of(kernel):
    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        options = {"env": {"PATH": Path(tool).parent}, "stderr": subprocess.DEVNULL}
        listing = subprocess.check_output([tool, "-sass", file.name], text=True, **options)
    return _INSTRUCTION.findall(listing)
