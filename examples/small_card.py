"""Generate with a language model in a third of its size, and check it against the whole model.

Usage: python examples/small_card.py [MODEL]

MODEL is a folder or a Hugging Face name, by default HuggingFaceTB/SmolLM2-135M-Instruct. Needs torch and
transformers. With no GPU it runs on the CPU, where a pool stands for the device.
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from dnnl_mem.interop.torch import attach, offload

# "The capital of France is" in SmolLM2's vocabulary, and as good as any tokens in another.
PROMPT = [[504, 3575, 282, 4649, 314]]


def generate(model):
    prompt = torch.tensor(PROMPT, device=model.device)
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    engine, _ = attach()
    model = AutoModelForCausalLM.from_pretrained(name)
    budget = model.get_memory_footprint() // 3
    with offload(model, engine, budget=budget) as offloaded:
        print(offloaded)
        device, tokens = model.device, generate(model)
    # That has left an ordinary CPU model.
    assert tokens == generate(model.to(device))
    print(f"generated {tokens} in {budget >> 20} MiB, as the whole model does")


if __name__ == "__main__":
    main(*sys.argv[1:])
