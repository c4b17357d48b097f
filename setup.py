"""Builds the native CPU kernels. The rest of the package is described in pyproject.toml."""

from glob import glob
from pathlib import Path

import jaxlib
from setuptools import Extension, setup

XLA_HEADERS = Path(jaxlib.__file__).parent / "include"

setup(
    ext_modules=[
        Extension(
            "podline.kernels._cpu",
            sources=sorted(glob("kernels/cpu/**/*.cc", recursive=True)),
            depends=sorted(glob("kernels/cpu/**/*.h", recursive=True)),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-ffp-contract=fast",
                "-fvisibility=hidden",
                "-pthread",
                f"-isystem{XLA_HEADERS}",
            ],
            extra_link_args=["-pthread"],
            # Without a compiler the install still succeeds, and the plain kernels serve.
            optional=True,
        )
    ]
)
