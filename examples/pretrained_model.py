"""Load a language model with `load_safetensors`, hand it to PyTorch with no copy, and edit a live weight.

Usage: python examples/pretrained_model.py [MODEL]

MODEL is a folder or a Hugging Face name, by default distilbert/distilgpt2. Needs torch and transformers.
"""

import sys
from pathlib import Path

import huggingface_hub
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dnnl_mem.interop.torch import attach

# "The capital of France is", in GPT-2's vocabulary.
PROMPT = [464, 3139, 286, 4881, 318]


@torch.no_grad()
def main(folder="distilbert/distilgpt2"):
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(
            folder, allow_patterns=["config.json", "model*.safetensors*"]
        )
    engine, _ = attach()
    weights = engine.load_safetensors(folder)
    tensors = {name: torch.from_dlpack(view) for name, view in weights.items()}

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).eval()
    # A checkpoint leaves out the tied output layer.
    model.load_state_dict(tensors, assign=True, strict=False)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        assert parameter.data_ptr() == weights[name].storage.data_handle, f"{name} was copied"

    tokens = torch.tensor([PROMPT], device=model.device)
    logits = model(tokens).logits
    stock = AutoModelForCausalLM.from_pretrained(folder).to(model.device).eval()
    torch.testing.assert_close(logits, stock(tokens).logits)
    print(f"{engine.info.name}: {len(weights)} tensors, no copies; the logits equal the stock loader's")

    # The embedding is also the output layer, so zeroing a token's row zeroes its logit.
    token = next(
        token for token in logits[0, -1].topk(len(PROMPT) + 1).indices.tolist() if token not in PROMPT
    )
    with weights["transformer.wte.weight"][token].map() as row:
        row[:] = 0
    before, after = logits[0, -1, token].item(), model(tokens).logits[0, -1, token].item()
    assert before != 0 and after == 0
    print(f"after an edit through a map, the logit of token {token} went from {before:.2f} to {after:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
