"""Compile every Triton kernel for one NVIDIA architecture, as the real dispatch code would at K3's and at odd shapes.

Run as a script with the architecture (80, 90), because Triton cannot compile in a process that interprets.
It needs no GPU and no driver, and prints a line of JSON for each variant.
"""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget

import gpus
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.cuda import CudaBackend
from deltafin.kernels.probe import Shapes
from deltafin.kernels.triton_kernels import DECODERS
from deltafin.settings import Settings


class AbsentDriver:
    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(architecture):
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel, options

    triton.JITFunction.run = compile_only
    backend = CudaBackend(CpuBackend(Settings.from_env()), 0, gpus.EmulatedCuda(), "cpu")
    for shapes in (Shapes(block_bytes=1 << 20), gpus.SMALL):
        gpus.launch_everything(backend, shapes)
    formats = {decoder: stored_as.name for stored_as, decoder in DECODERS.items()}
    for kernel, options in compiled.values():
        tile = [options.get(name) for name in ("ACROSS", "DOWN", "DEPTH")]
        facts = {"name": kernel.name, "format": formats.get(options.get("DECODE")), "tile": tile}
        print(json.dumps(facts | {"spilled_bytes": spilled_bytes(kernel.asm["cubin"]), "ptx": kernel.asm["ptx"]}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
