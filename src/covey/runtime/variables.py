"""The environment variables that libraries read while they load, such as their thread counts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_READ_WHILE_LOADING = (
    *("PYTHON", "LANG", "LC_", "TZ", "TMPDIR", "LD_", "DYLD_", "GLIBC_", "MALLOC_", "PYDANTIC_"),
    *("TORCH", "PYTORCH_", "ATEN_", "C10_", "THP_", "ONEDNN_", "DNNL_", "MKL", "FBGEMM_", "NPY_", "NUMPY_"),
    *("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_", "HIP_", "HSA_", "ROCR_"),
    *("HF_", "TRANSFORMERS_"),
)
"""The prefixes of the variables that Python, the C library or a preloaded library may read only once."""
_SET_BY_LIBRARIES = ("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR", "CUDA_MODULE_LOADING")


def thread_variables(threads: int) -> dict[str, str]:
    """Returns the variables for fixed-size teams. With dynamic ones, OpenMP keeps ending and starting threads."""
    return dict.fromkeys(_THREAD_COUNTS, str(threads)) | {"OMP_DYNAMIC": "FALSE", "MKL_DYNAMIC": "FALSE"}


def read_while_loading() -> dict[str, str]:
    """Returns the variables that it is too late to change once torch is imported. Thread counts can be set later."""
    ignored = {*thread_variables(1), *_SET_BY_LIBRARIES}
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_READ_WHILE_LOADING) and name not in ignored
    }


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
