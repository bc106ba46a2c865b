"""How the kernel is built, and that other compilers and instruction sets give the same bits.

On Debian: apt-get install clang g++-aarch64-linux-gnu qemu-user
"""

import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from drafthead.targets.kernels.cpu import build

PROGRAM = Path(__file__).with_name("kernel_outputs.cpp")
ARM = ["aarch64-linux-gnu-g++", "-static"]

pytestmark = pytest.mark.skipif(
    build.compiler() is None or "avx2" not in build.processor().split(),
    reason="needs a C++ compiler and AVX2",
)


def outputs(folder, command, emulator=()):
    for tool in command[0], *emulator:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    program = folder / "program"
    subprocess.run([*command, *build.FLAGS, PROGRAM, "-o", program], check=True)
    result = subprocess.run([*emulator, program], check=True, capture_output=True)
    return result.stderr.decode(), np.frombuffer(result.stdout, np.float32)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    _, values = outputs(tmp_path_factory.mktemp("native"), [*build.compiler(), "-march=native"])
    assert np.isfinite(values).all()
    assert values.std() > 0.1
    return values


@pytest.mark.parametrize(
    ("name", "command", "emulator"),
    [
        ("neon", [*ARM, "-march=armv8-a"], ["qemu-aarch64"]),
        ("neon-dotprod", [*ARM, "-march=armv8.2-a+dotprod"], ["qemu-aarch64"]),
        ("avx2", ["clang++", "-march=haswell"], []),
    ],
    ids=["neon", "neon-dotprod", "clang"],
)
def test_another_build_gives_the_same_bits(name, command, emulator, expected, tmp_path):
    instruction_set, values = outputs(tmp_path, command, emulator)
    assert instruction_set == name
    np.testing.assert_array_equal(values, expected)


def test_a_library_that_is_built_needs_no_compiler(monkeypatch):
    built = build.library()
    monkeypatch.setattr(build, "cache_folder", lambda: Path(built._name).parent)
    monkeypatch.setattr(platform, "release", lambda: "another")
    for command in "no-such-compiler", "false":
        monkeypatch.setenv("CXX", command)
        assert build.library.__wrapped__()._name == built._name
    monkeypatch.setenv("CXX", "no-such-compiler -DNEVER_BUILT")
    assert build.library.__wrapped__() is None


@pytest.mark.parametrize(
    ("features", "macros", "flag"),
    [
        ("asimd asimddp", "__ARM_NEON", "-march=armv8.2-a+dotprod"),
        ("asimd asimddp", "__ARM_FEATURE_DOTPROD", "-mcpu=native"),
        ("asimd", "__ARM_NEON", "-mcpu=native"),
    ],
)
def test_dot_products_are_used_on_an_arm_core_that_the_compiler_does_not_know(
    features, macros, flag, monkeypatch, tmp_path
):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(build, "processor", lambda: features)
    # This compiler lists its macros, and writes its arguments in the place of the library.
    script = f'for last; do :; done; echo {macros}; echo "$@" > "$last"'
    arguments = build._build(["sh", "-c", script, "sh"], tmp_path).read_text().split()
    assert [word for word in arguments if word.startswith("-m")] == [flag]
