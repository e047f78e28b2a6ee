"""Moving, updating and saving a whole model on CUDA, beside torch: `python -m benchmarks.models`.

The model is a random Llama of 7 GB in bfloat16, in the page cache. TMPDIR chooses the disk, and needs 35 GB.
"""

import argparse
import multiprocessing
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.timing import GIB, MIB, print_table
from dnnl_mem.interop.torch import attach, flatten_module, load_module, save_module

ROUNDS = 3
LLAMA = {"num_hidden_layers": 16, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 1024}
SAVED_BYTES = 6 * GIB


def seconds(call, *args, **options):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call(*args, **options)
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def in_new_process(function, *args):
    """The server that it is forked from has imported the libraries, and has never touched the GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *args).result()


def write_checkpoints(folder):
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA, dtype=torch.bfloat16))
    model.config.save_pretrained(folder)
    engine, _ = attach()
    save_module(model, engine, folder / "float32.safetensors")
    save_module(model.bfloat16(), engine, folder / "model.safetensors")
    read_into_page_cache(folder)


def read_into_page_cache(folder):
    for path in folder.glob("*.safetensors"):
        with open(path, "rb") as file, open("/dev/null", "wb") as nowhere:
            shutil.copyfileobj(file, nowhere, 16 * MIB)


def small_tensors():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(1000)))


def move_once(folder, ours):
    model = small_tensors() if folder is None else LlamaForCausalLM.from_pretrained(folder)
    torch.zeros(1, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    opening, (engine, _) = seconds(attach) if ours else (0.0, (None, None))
    moving, _ = seconds(flatten_module, model, engine) if ours else seconds(model.cuda)
    return moving, opening, (free - torch.cuda.mem_get_info()[0]) / 1e9


def move(folder):
    """A freshly loaded model to the GPU, in a new process"""
    for job, source in (("7 GB", folder), ("2,000 small tensors", None)):
        rounds = [[in_new_process(move_once, source, ours) for ours in (True, False)] for _ in range(ROUNDS)]
        for name, samples in zip(("flatten_module", ".cuda()"), zip(*rounds, strict=True), strict=True):
            medians = map(statistics.median, zip(*samples, strict=True))
            yield {
                "model": job,
                "call": name,
                **dict(zip(("s", "attach, s", "device GB"), medians, strict=True)),
            }


def update_in_turn(folder):
    engine, _ = attach()
    large, small = LlamaForCausalLM.from_pretrained(folder), small_tensors()
    save_file(small.state_dict(), folder / "small.safetensors")
    views, rows = flatten_module(large, engine)[1], []
    views = {name: views[name] for name in large.state_dict()}
    for job, model, file in (
        ("7 GB", large, "model"),
        ("7 GB from float32", large, "float32"),
        ("2,000 small tensors", small.cuda(), "small"),
    ):
        path = folder / f"{file}.safetensors"
        rivals = {
            "load_module": lambda model=model, path=path: load_module(model, engine, path),
            "load_state_dict": lambda model=model, path=path: model.load_state_dict(load_file(path)),
        }
        if file == "model":
            rivals["into="] = lambda path=path: engine.load_safetensors(path, into=views)
        rounds = [[seconds(call)[0] for call in rivals.values()] for _ in range(2 * ROUNDS + 1)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        rows.append({"model": job, **dict(zip(rivals, medians, strict=True))})
    return rows


def update(folder):
    """New weights from a cached file, in seconds"""
    return in_new_process(update_in_turn, folder)


def run_python_until(future):
    """As a training loop of small steps does, this keeps the GIL for as long as it may."""
    while not future.done():
        sum(range(1000))
    future.result()


def save_repeatedly(folder, saver):
    state = {f"tensor.{n}": torch.randn(8 * MIB, device="cuda") for n in range(SAVED_BYTES // (32 * MIB))}
    engine, _ = attach()
    writer = dcp.FileSystemWriter(folder / "saved", cache_staged_state_dict=saver.endswith("pinned"))

    def save():
        if saver.startswith("save_module"):
            return save_module(state, engine, folder / "saved/state.safetensors", wait=False)
        return dcp.async_save(state, storage_writer=writer, no_dist=True)

    stalls, totals = [], []
    for _ in range(2):
        (folder / "saved").mkdir(exist_ok=True)
        stall, future = seconds(save)
        stalls.append(stall)
        totals.append(
            stall
            + (seconds(run_python_until, future) if saver.endswith("busy") else seconds(future.result))[0]
        )
        shutil.rmtree(folder / "saved")
    columns = ("first stall", "second stall", "first on disk", "second on disk")
    return {"saver": saver, **dict(zip(columns, stalls + totals, strict=True))}


def save(folder):
    """A background save of 6 GiB, in seconds"""
    for saver in ("save_module", "save_module, busy", "async_save", "async_save, pinned"):
        yield in_new_process(save_repeatedly, folder, saver)


def main():
    sections = {section.__name__: section for section in (move, update, save)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    chosen = parser.parse_args().sections or list(sections)
    with tempfile.TemporaryDirectory() as folder:
        if chosen != ["save"]:
            in_new_process(write_checkpoints, Path(folder))
        for name in chosen:
            print_table(sections[name].__doc__, list(sections[name](Path(folder))))


if __name__ == "__main__":
    # Under its own name, so that the new processes find the functions among what has been imported for them.
    from benchmarks import models

    models.main()
