"""Running a model under a budget on CUDA, beside its peers: `python -m benchmarks.offload`.

It needs accelerate, diffusers and flextensor. The models are a random Llama and a random Flux transformer of
about 7 GB in bfloat16, in the page cache. Each row has a process of its own. TMPDIR needs 8 GB.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import accelerate
import torch
from diffusers import FluxTransformer2DModel
from diffusers.hooks import apply_group_offloading
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.models import LLAMA, in_new_process, read_into_page_cache, seconds
from benchmarks.timing import GIB, print_table
from dnnl_mem.interop.torch import attach, offload, save_module

STEPS = 9
CUDA = torch.device("cuda", 0)
# An integer counts the model's largest block, beside what is in no block. A float is a share of the whole.
BUDGETS = (2, 3, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0)
FLEXTENSOR_BUDGETS = (0.35, 0.5, 0.65)


class Llama:
    tokens = (1, 4096, 12288)
    lists = ("model.layers",)
    load = LlamaForCausalLM.from_pretrained

    @staticmethod
    def build():
        model = LlamaForCausalLM(LlamaConfig(**LLAMA, dtype=torch.bfloat16))
        return model, model.config.save_pretrained, "model.safetensors"

    @staticmethod
    def inputs(tokens):
        return {"input_ids": torch.arange(tokens, device=CUDA)[None] % 1024, "use_cache": False}


class Flux:
    tokens = (1024, 4096, 16384)
    lists = ("transformer_blocks", "single_transformer_blocks")

    @staticmethod
    def load(folder):
        return FluxTransformer2DModel.from_pretrained(folder, torch_dtype=torch.bfloat16)

    @staticmethod
    def build():
        model = FluxTransformer2DModel(num_layers=5, num_single_layers=12)
        return model, model.save_config, "diffusion_pytorch_model.safetensors"

    @staticmethod
    def inputs(tokens):
        shapes = {
            "hidden_states": (1, tokens, 64),
            "encoder_hidden_states": (1, 512, 4096),
            "pooled_projections": (1, 768),
            "timestep": (1,),
            "img_ids": (tokens, 3),
            "txt_ids": (512, 3),
        }
        torch.manual_seed(0)
        return {name: torch.rand(shape, device=CUDA, dtype=torch.bfloat16) for name, shape in shapes.items()}


def write_checkpoint(kind, folder):
    """Gives the sizes of the model, of its largest block, and of what is in no block."""
    with CUDA:
        model, save_config, file = kind.build()
    save_config(folder)
    save_module(model.to(torch.bfloat16), attach()[0], folder / file)
    read_into_page_cache(folder)
    blocks = [size_of(block) for path in kind.lists for block in model.get_submodule(path)]
    # A mebibyte for padding.
    return size_of(model), max(blocks), size_of(model) - sum(blocks) + (1 << 20)


def size_of(module):
    return sum(each.nbytes for each in [*module.parameters(), *module.buffers()])


def resident(kind, model, budget):
    return model.to(CUDA), None


def ours(kind, model, budget, host_limit=None):
    engine, _ = attach()
    return model, (engine, offload(model, engine, budget=budget, host_limit=host_limit))


def ours_unpinned(kind, model, budget):
    return ours(kind, model, budget, 0)


def with_accelerate(kind, model, budget):
    return accelerate.cpu_offload(model, CUDA), None


def with_diffusers(kind, model, budget):
    # It streams only the lists that are a module's own children.
    parent = model.get_submodule(kind.lists[0].rpartition(".")[0])
    apply_group_offloading(parent, CUDA, offload_type="block_level", num_blocks_per_group=1, use_stream=True)
    for child in () if parent is model else model.children():
        if child is not parent:
            child.to(CUDA)
    return model, None


def with_flextensor(kind, model, budget):
    import flextensor

    # By default it has four slots, and searches for minutes. Two slots stream fewer bytes.
    config = flextensor.OffloadConfig(
        num_blocks=2,
        min_blocks=2,
        load_strategy=flextensor.GlobalOffloadStrategy(n_blocks=2),
        include_patterns=[f"{path}.*" for path in kind.lists],
        max_gpu_mem_fraction=budget / torch.cuda.mem_get_info()[1],
    )
    model = flextensor.offload(model, config=config)
    for _ in range(config.discovery_iters + config.profiling_iters):
        model(**kind.inputs(kind.tokens[1]))
    return model, None


RUNNERS = {
    "resident": resident,
    "dnnl_mem": ours,
    "dnnl_mem, nothing pinned": ours_unpinned,
    "diffusers": with_diffusers,
    "accelerate": with_accelerate,
    "FlexTensor": with_flextensor,
}


def private_host_bytes():
    """Resident memory that is no file's: pinned memory is shared with forked children."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields.get(name, "0").split()[0]) << 10 for name in ("RssAnon", "RssShmem"))


def link_speed():
    host, device = (
        torch.empty(GIB, dtype=torch.uint8, pin_memory=True),
        torch.empty(GIB, dtype=torch.uint8, device=CUDA),
    )
    return GIB / statistics.median(seconds(device.copy_, host, non_blocking=True)[0] for _ in range(STEPS))


@torch.no_grad()
def measure(kind, folder, runner, budget):
    inputs = [kind.inputs(tokens) for tokens in kind.tokens]

    def first_result():
        model, handles = RUNNERS[runner](kind, kind.load(folder), budget)
        model(**inputs[0])
        return model, handles

    host_before, taken = private_host_bytes(), torch.cuda.memory_allocated()
    first, (model, handles) = seconds(first_result)
    row = {"runner": runner, "first result, s": first, "host GB": (private_host_bytes() - host_before) / 1e9}
    torch.cuda.reset_peak_memory_stats()
    row["result"] = model(**inputs[0])[0].double().sum().item()
    taken = torch.cuda.max_memory_allocated() - taken + (handles[0].stats().peak_reserved if handles else 0)
    row["device GB"] = taken / 1e9
    for tokens, each in zip(kind.tokens, inputs, strict=True):
        times = [seconds(model, **each)[0] for _ in range(2 if runner == "accelerate" else STEPS + 1)]
        row[f"{tokens} tokens, ms"] = statistics.median(times[1:]) * 1e3
    if handles:
        row |= {"streamed GB": handles[1].streamed_bytes / 1e9, "link GB/s": link_speed() / 1e9}
    return row


def rows_of(kind, runners):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        total, block, rest = in_new_process(write_checkpoint, kind, folder)
        shares = {"dnnl_mem": BUDGETS, "dnnl_mem, nothing pinned": [0.5], "FlexTensor": FLEXTENSOR_BUDGETS}
        baseline = in_new_process(measure, kind, folder, "resident", None)
        yield baseline | {"result": "same"}
        for runner in runners:
            for share in shares.get(runner, [0]):
                budget = rest + share * block if isinstance(share, int) else int(total * share)
                row = in_new_process(measure, kind, folder, runner, budget)
                row["result"] = "same" if row["result"] == baseline["result"] else "differs"
                if runner in shares:
                    row["budget GB"] = budget / 1e9
                if "streamed GB" in row:
                    link = row["streamed GB"] / row["link GB/s"] * 1e3
                    steps = [f"{tokens} tokens, ms" for tokens in kind.tokens]
                    row["over the limit"] = ", ".join(
                        f"{row[each] / max(baseline[each], link):.3f}" for each in steps
                    )
                yield row


def main():
    # Otherwise importing diffusers starts CUDA in the server that the processes are forked from.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    kinds, runners = {"llama": Llama, "flux": Flux}, list(RUNNERS)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--runners", nargs="+", choices=runners, default=runners)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments, results = parser.parse_args(), {"device": torch.cuda.get_device_name()}
    for name in arguments.models:
        for row in rows_of(kinds[name], arguments.runners):
            results.setdefault(name, []).append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
        print_table(f"{name} on {results['device']}", results[name])


if __name__ == "__main__":
    # Under its own name, so that the new processes find the functions among what has been imported for them.
    from benchmarks import offload as named

    named.main()
