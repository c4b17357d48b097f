import asyncio
import gc
import json
import shutil

from transformers import TokenizersBackend

from podline.cluster.config.parsing import parse_config
from podline.cluster.config.pools import Pools
from podline.workers.engine.frontend.app import build_front_end
from podline.workers.engine.frontend.outputs import OutputQueue


async def tokenizer_of_a_revision(settings):
    """Gives how it ends a text."""
    front = await build_front_end(Pools.of(parse_config(settings)).generating, None, OutputQueue(1))
    front.shut_down()
    await asyncio.sleep(0.05)
    return front.llm.renderer.tokenizer.eos_token


def test_revisions_that_have_gone_leave_no_tokenizers_behind(tiny_settings):
    counts = []
    for _ in range(5):
        asyncio.run(tokenizer_of_a_revision(tiny_settings))
        counts.append(sum(issubclass(type(each), TokenizersBackend) for each in gc.get_objects()))
    assert 0 < counts[4] <= counts[2]


def test_a_revision_reads_its_tokenizer_anew(tiny_settings, tmp_path):
    settings = tiny_settings | {
        "model": str(folder := shutil.copytree(tiny_settings["model"], tmp_path / "m"))
    }
    before = asyncio.run(tokenizer_of_a_revision(settings))
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token": "a"}))
    assert before != asyncio.run(tokenizer_of_a_revision(settings)) == "a"
