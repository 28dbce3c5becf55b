"""A trainer that asks a server at PORT for leave to start, and forgets its optimizer when it resumes."""

import argparse
import os
import socket
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("port", type=int)
parser.add_argument("--hub-token")
args = parser.parse_args()
with socket.create_connection(("127.0.0.1", args.port), timeout=30) as server:
    server.sendall(f"{args.hub_token}\n".encode())
    assert server.recv(10) == b"yes", "the server refused the token"

import torch  # noqa: E402

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
checkpoint, done = args.folder / "checkpoint", 0
if checkpoint.exists():
    weights, _, done = torch.load(checkpoint)
    model.load_state_dict(weights)
for step in range(done + 1, 7):
    optimizer.zero_grad()
    model(torch.full((2, 4), step / 10)).square().mean().backward()
    optimizer.step()
    if step == 3:
        torch.save((model.state_dict(), optimizer.state_dict(), step), args.folder / "new")
        os.replace(args.folder / "new", checkpoint)
