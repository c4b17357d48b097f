import pytest

from podline.kernels import native


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request):
    if not native.available():
        pytest.skip("the native kernels were not built")
    default = native.instruction_set()
    if not native.use_instruction_set(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    yield
    native.use_instruction_set(default)
