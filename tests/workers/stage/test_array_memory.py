import pytest

from podline.runner.errors import SetupError
from podline.workers.stage.array_memory import ArrayMemory


def test_memory_is_used_again_only_when_no_view_is_left():
    memory = ArrayMemory()
    view = memory.empty((4, 8), "BF16").T[:2]
    address = view.ctypes.data
    other = memory.empty((4, 8), "BF16")
    assert other.ctypes.data != address
    del view
    assert memory.empty((16,), "F32").ctypes.data == address != other.ctypes.data


def test_what_the_host_has_no_room_for_is_refused():
    with pytest.raises(SetupError, match="no room"):
        ArrayMemory().empty((1 << 50,), "F32")
