"""An ordinary CUDA training script, to try `jitalloc dry-run` on. It does not import jitalloc."""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 32_000, 1024, 512

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=16)
batch = parser.parse_args().batch

device = "cuda" if torch.cuda.is_available() else "cpu"
layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True)
model = nn.Sequential(
    nn.Embedding(VOCABULARY, WIDTH), nn.TransformerEncoder(layer, 12), nn.Linear(WIDTH, VOCABULARY)
).to(device)
optimizer = torch.optim.AdamW(model.parameters())

for step in range(10_000):
    tokens = torch.randint(VOCABULARY, (batch, LENGTH)).to(device)
    with torch.autocast(device, torch.bfloat16):
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
