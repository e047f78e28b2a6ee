"""A language model's memory in a server: move it, generate, sleep, wake, update it in place, and save it.

Usage: python examples/serve_model.py [MODEL]

MODEL is a folder or a Hugging Face name, by default HuggingFaceTB/SmolLM2-135M-Instruct. Each step is checked
against a model that transformers loaded by itself. Needs torch and transformers.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import dnnl_mem as dm
from dnnl_mem.interop.torch import attach, flatten_module, load_module, save_module

# "The capital of France is" in SmolLM2's vocabulary, and as good as any tokens in another.
PROMPT = [504, 3575, 282, 4649, 314]
MIB = 1 << 20


def generate(model):
    prompt = torch.tensor([PROMPT], device=model.device)
    mask = torch.ones_like(prompt)
    tokens = model.generate(prompt, attention_mask=mask, max_new_tokens=8, do_sample=False, pad_token_id=0)
    return tokens[0, len(PROMPT) :].tolist()


@torch.no_grad()
def train(model, folder):
    """Stands for a trainer, which writes a new checkpoint."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * parameter.std() / 2
    model.save_pretrained(folder)


def main(scratch, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    engine, _ = attach()
    pool = dm.Pool(engine, virtual_memory=True)
    model = AutoModelForCausalLM.from_pretrained(name)
    flatten_module(model, engine, pool=pool)
    stock = AutoModelForCausalLM.from_pretrained(name).to(model.device)
    first = generate(model)
    assert first == generate(stock)
    print(f"{engine.info.name}: moved {pool.stats().requested // MIB} MiB, and generated {first}")

    pool.sleep()
    asleep = pool.stats().reserved
    pool.wake()
    assert generate(model) == first
    print(f"slept holding {asleep // MIB} MiB, woke, and generated the same")

    # The old weights are not worth keeping while a trainer has the device.
    pool.sleep(keep=False)
    train(stock, scratch / "trained")
    pool.wake()
    # Where transformers renames or fuses weights, as Mixtral's, give from_pretrained(...).state_dict().
    load_module(model, engine, scratch / "trained")
    second = generate(model)
    assert second == generate(stock) != first
    print(f"updated the weights in place, and generated {second}")

    save_module(model, engine, scratch / "saved", max_shard_bytes=100 * MIB)
    model.config.save_pretrained(scratch / "saved")
    model.generation_config.save_pretrained(scratch / "saved")
    assert generate(AutoModelForCausalLM.from_pretrained(scratch / "saved").to(model.device)) == second
    print("saved; transformers loads the folder, and generates the same")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
