"""fused_gemv.c through other compilers, sanitizers and CPUs. Each build of its self-test must print one digest."""

import ctypes
import importlib.util
import platform
import shutil
import struct
import subprocess
import sys

import pytest

from builds import BUILD_TIMEOUT_S, CLANG_FOR_AN_M1, SIMDE_SHIM, SOURCE, WARNINGS, self_test_program
from deltafin.kernels import build, native
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings
from kernel_cases import (
    backend,
    library,
    normal,
    random_matrix,
    same_bits,
    skip_unless_it_runs,
)
from support import TOOLS

COMPILER = shutil.which("clang") or "cc"
# What the scalar kernel computes: the first release's operations, then with more formats, then with the vision
# tower's, then with the 2-bit formats. Saved states rely on these bits, so if one changes, so must cpu.ARITHMETIC.
DIGESTS = {6: "33fc4259-f928306e-c6815b6e-6bdf31ae"}
MACH_O_CPU_TYPES = {"aarch64": 0x0100000C, "x86_64": 0x01000007}

needs_zig = pytest.mark.skipif(
    not importlib.util.find_spec("ziglang"), reason="needs the ziglang package, which has the headers of macOS"
)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=BUILD_TIMEOUT_S, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def self_test(command, emulator=()):
    """The kernels that ran and gave the recorded bits."""
    lines = [line.split() for line in run(*emulator, self_test_program(command)).splitlines()]
    assert {(digest, verdict) for _, digest, verdict in lines} == {(DIGESTS[build.VERSION], "ok")}
    return {name for name, _, _ in lines}


@pytest.mark.slow
@needs("clang")
def test_the_documented_clang_line_gives_the_same_bits(tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    for name in ("fused_gemv.c", "kernel"):
        (tmp_path / "tools" / name).symlink_to(TOOLS / name)
    line = "clang -O3 -mcpu=native -shared -DNO_MAIN -o tools/libmxfp4gemv.dylib tools/fused_gemv.c"
    run(*line.split(), cwd=tmp_path)
    usual, by_hand = backend(), native.Library(ctypes.CDLL(str(tmp_path / "tools" / "libmxfp4gemv.dylib")))
    loaded = library()
    assert by_hand.kernels == loaded.kernels
    monkeypatch.setattr(native, "load", lambda settings: by_hand)
    for each in (by_hand, loaded):  # a Matrix asks for the grids only once, of whichever library it meets first
        each.load_grids()
    x, weight = normal(11, 1280), normal(1280)
    for kernel in by_hand.kernels:
        other = CpuBackend(Settings.from_env({"K3_KERNEL": kernel}))
        for weights in (random_matrix(stored_as, 9, 1280)[0] for stored_as in native.FORMAT_CODES):
            assert same_bits(other.matmul(x, weights), usual.matmul(x, weights))
            assert same_bits(other.matmul(x[:1], weights), usual.matmul(x[:1], weights))
        assert same_bits(other.rms_norm(x, weight, 1e-5), usual.rms_norm(x, weight, 1e-5))
        assert same_bits(other.softmax(x), usual.softmax(x))
        other.close()


@pytest.mark.slow
def test_the_self_test_is_clean_under_asan_and_ubsan():
    command = [COMPILER, "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    if shutil.which("gcc") and platform.system() == "Linux":  # there clang's sanitizers are a package apart
        command[0] = "gcc"
    skip_unless_it_runs([*command, "-xc"], "ASan and UBSan")
    assert self_test(command) == set(library().kernels)


@pytest.mark.slow
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_neon_gives_the_same_bits_under_qemu():
    command = ["aarch64-linux-gnu-gcc", "-O3", "-static", *WARNINGS]
    assert self_test(command, ["qemu-aarch64"]) == {"scalar", "neon"}


@needs("clang", "aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_neon_as_clang_builds_it_for_an_m1_gives_the_same_bits():
    assert self_test(CLANG_FOR_AN_M1, ["qemu-aarch64"]) == {"scalar", "neon"}


def zig_cc(architecture):
    """clang with Apple's headers. zig turns each CPU feature off by name, so CRC32 must be turned on by name too."""
    features = ["-mcpu=baseline+crc32"] if architecture == "x86_64" else []
    return [sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture}-macos", *features, "-g0", *WARNINGS]


@needs_zig
@pytest.mark.parametrize("architecture", MACH_O_CPU_TYPES)
@pytest.mark.slow
def test_it_compiles_against_the_headers_of_macos(architecture, tmp_path):
    front_end_only = "-O1", "-Xclang", "-disable-llvm-passes", "-S", "-emit-llvm", "-Wno-unused-command-line-argument"
    run(*zig_cc(architecture), *front_end_only, SOURCE, "-o", tmp_path / "kernel.ll")
    code = (tmp_path / "kernel.ll").read_text()
    assert "-apple-macosx" in code and "@df_matmul(" in code


@pytest.mark.slow
@needs_zig
@pytest.mark.parametrize("architecture", MACH_O_CPU_TYPES)
def test_it_links_for_macos_with_the_flags_of_a_real_build(architecture, tmp_path):
    run(*zig_cc(architecture), *build.FLAGS, SOURCE, "-o", tmp_path / "kernel.dylib")
    magic, cpu_type = struct.unpack_from("<2I", (tmp_path / "kernel.dylib").read_bytes())
    assert (magic, cpu_type) == (0xFEEDFACF, MACH_O_CPU_TYPES[architecture])


@pytest.mark.slow
def test_avx512_gives_the_same_bits_through_simde():
    if "avx2" not in library().kernels:
        pytest.skip("needs AVX2 and FMA, which SIMDe builds on")
    skip_unless_it_runs([COMPILER, "-include", "simde/x86/sse.h", "-xc"], "SIMDe")
    command = [COMPILER, "-O0", "-mavx2", "-mfma", "-include", SIMDE_SHIM]
    assert self_test(command) == {"scalar", "avx2", "avx512"}


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [pytest.param(name, marks=needs(name)) for name in ("clang", "gcc")])
def test_no_compiler_fuses_what_the_source_does_not(compiler):
    tuned = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    assert self_test([compiler, "-O3", tuned, *WARNINGS]) == set(library().kernels)


@pytest.mark.slow
def test_the_pool_is_clean_under_tsan():
    command = [COMPILER, "-O1", "-fsanitize=thread"]
    skip_unless_it_runs([*command, "-xc"], "ThreadSanitizer")
    assert self_test(command) == set(library().kernels)


def test_a_compiler_whose_programs_never_start_means_a_skip_and_not_a_hang():
    spins = "__attribute__((constructor)) void spin(void) { for (volatile int on = 1; on;); } int main(void) {}"
    with pytest.raises(pytest.skip.Exception, match="needs ASan: an empty program hangs"):
        skip_unless_it_runs([COMPILER, "-xc"], "ASan", spins, timeout_s=0.1)


def test_fast_math_is_refused():
    command = [COMPILER, "-ffast-math", "-E", SOURCE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_TIMEOUT_S)
    assert result.returncode != 0 and "reorders sums" in result.stderr
