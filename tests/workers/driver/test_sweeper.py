import itertools
import threading

import pytest

from podline.workers.driver.folder_tier import Sweeper
from podline.workers.sources.kv_folder import File, page_name

SIZE = 64_000


class SlowFolder:
    """A deletion waits for its turn."""

    def __init__(self):
        self.files, self.turns, self._times = {}, threading.Semaphore(0), itertools.count()

    def add_page(self, size):
        name = page_name(b"", b"%d" % (time := next(self._times))) + "/tile"
        self.files[name] = File(name, size, time)

    def files_under(self, prefix):
        return list(self.files.copy().values())

    def delete(self, names):
        assert self.turns.acquire(timeout=10)
        for name in names:
            del self.files[name]


def write_all_that_is_allowed(sweeper, folder, page, at_once):
    """All stores set out before the first one arrives."""
    pages = 0
    while count := min(sweeper.room_for(page), at_once):
        sweeper.arriving += count * page
        pages += count
    for _ in range(pages):
        folder.add_page(page)
    sweeper.arriving, sweeper.debt = 0, sweeper.debt + pages * page
    return pages


def end_sweep(sweeper, folder):
    folder.turns.release()
    sweeper.thread.submit(int).result()


@pytest.mark.parametrize("at_once", [1, 3, 28])
def test_a_full_folder_keeps_its_size_however_slow_its_sweeps(at_once):
    folder, page, written = SlowFolder(), 1000, 0
    for _ in range(SIZE // page):
        folder.add_page(page)
    sweeper = Sweeper(folder, SIZE, page)
    for _ in range(30):
        while pages := write_all_that_is_allowed(sweeper, folder, page, at_once):
            written += pages
            assert len(folder.files) * page <= SIZE
        end_sweep(sweeper, folder)
    assert written > 2 * SIZE / page


def test_a_page_that_is_larger_than_the_headroom_goes_alone():
    folder, page = SlowFolder(), SIZE // 4
    sweeper = Sweeper(folder, SIZE, page)
    for _ in range(5):
        assert not sweeper.room_for(page)
        end_sweep(sweeper, folder)
        assert write_all_that_is_allowed(sweeper, folder, page, at_once=8) == 1
