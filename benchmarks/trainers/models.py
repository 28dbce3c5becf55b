"""The task, the model, and the forward and backward pass."""

from __future__ import annotations

from trainers.script import Script

_TABLES = {
    "classes": """
        maker = torch.Generator().manual_seed(7)
        targets = torch.randint(OUTPUTS, (ROWS + 32,), generator=maker)
        inputs = 0.5 * torch.randn(OUTPUTS, 16, generator=maker)[targets]
        inputs += torch.randn(ROWS + 32, 16, generator=maker)
        held_out, inputs, targets = (inputs[ROWS:], targets[ROWS:]), inputs[:ROWS], targets[:ROWS]
        """,
    "regression": """
        maker = torch.Generator().manual_seed(7)
        inputs = torch.randn(ROWS + 32, 16, generator=maker)
        targets = inputs @ torch.randn(16, OUTPUTS, generator=maker) / 4
        targets += 0.4 * torch.randn(ROWS + 32, OUTPUTS, generator=maker)
        held_out, inputs, targets = (inputs[ROWS:], targets[ROWS:]), inputs[:ROWS], targets[:ROWS]
        """,
    "tokens": """
        maker = np.random.default_rng(7)
        lengths = maker.integers(5, 40, ROWS)
        documents = [(maker.integers(1, 4, n).cumsum() % OUTPUTS).tolist() for n in lengths]
        spare = torch.from_numpy(maker.integers(1, 4, (8, CONTEXT + 1)).cumsum(1) % OUTPUTS)
        held_out = spare[:, :-1], spare[:, 1:]
        """,
}
_LOSSES = {
    "classes": "nn.functional.cross_entropy(output.float(), y)",
    "regression": "nn.functional.mse_loss(output.float(), y)",
    "tokens": "nn.functional.cross_entropy(output.float().flatten(0, 1), y.flatten())",
}


def add_model(script: Script, task: str, has_dropout: bool, norm: str, dtype: str = "") -> None:
    """`norm` is the name of a layer, or "none"."""
    script.constants(OUTPUTS=24 if task == "tokens" else 6, WIDTH=script.dice.choice((16, 24, 32)))
    script.add("tables", _TABLES[task])
    layers = ["nn.Embedding(OUTPUTS, WIDTH)" if task == "tokens" else "nn.Linear(16, WIDTH)"]
    if norm != "none":
        layers.append(f"nn.{norm}(WIDTH)")
    layers.append(script.dice.choice(("nn.ReLU()", "nn.GELU()", "nn.Tanh()")))
    if has_dropout:
        layers.append("nn.Dropout(0.1)")
    script.define(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential({", ".join(layers)})
                self.head = nn.Linear(WIDTH, OUTPUTS)

            def forward(self, x):
                return self.head(self.body({f"x.to({dtype})" if dtype and task != "tokens" else "x"}))
        """)
    script.define(f"""
        def predict(net, x, y):
            output = net(x)
            return output, {_LOSSES[task]}
        """)
    script.keep_object("model", f"Model().to({dtype})" if dtype else "Model()")


def add_pass(script: Script, net: str, function: str = "predict", is_ddp: bool = False) -> None:
    """Fills the section `pass`, for one micro-batch `x, y`. The script has ACCUMULATE and `micro`."""
    forward = f"output, loss = {function}({net}, x, y)"
    loss = "loss / ACCUMULATE" if "accumulation" in script.parts else "loss"
    backward = f"({loss}).backward()" if "accumulation" in script.parts else "loss.backward()"
    if "precision=amp" in script.parts:
        dtype = script.dice.choice(("torch.float16", "torch.bfloat16"))
        forward = f'with torch.autocast("cpu", dtype={dtype}):\n    {forward}'
        backward = f"$scaler.scale({loss}).backward()"
    script.add("both_ways", f"{forward}\n<loss_terms>\n{backward}")
    if is_ddp and "accumulation" in script.parts:
        context = f"{net}.no_sync() if micro < ACCUMULATE - 1 else contextlib.nullcontext()"
        script.add("pass", f"with {context}:\n    <both_ways>")
    else:
        script.add("pass", "<both_ways>")
