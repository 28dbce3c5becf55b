"""Optimizers, schedules, clipping and precision.

They fill the sections `set_rate`, `before_update` and `update`. `in_use` lists the state that a resume has to
restore even if the outcome does not show it.
"""

from __future__ import annotations

from trainers.script import Leaf, Script

_OPTIMIZERS = {
    "sgd": ("torch.optim.SGD({}, lr=RATE, momentum=0.9)", 0.03),
    "adamw": ("torch.optim.AdamW({}, lr=RATE)", 0.01),
    "rmsprop": ("torch.optim.RMSprop({}, lr=RATE)", 0.003),
    "subclass": ("PlainAdam({}, lr=RATE)", 0.01),
}
_PLAIN_ADAM = """
    class PlainAdam(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})
            self.calls = 0

        @torch.no_grad()
        def step(self):
            self.calls += 1
            for group in self.param_groups:
                for p in group["params"]:
                    square = self.state[p].setdefault("square", torch.zeros_like(p))
                    square.lerp_(p.grad.square(), 0.05)
                    p.addcdiv_(p.grad, (square / (1 - 0.95**self.calls)).sqrt() + 1e-6, value=-group["lr"])
    """
_SCHEDULERS = {
    "cosine": "CosineAnnealingLR($optimizer, 4 * STEPS)",
    "steps": "StepLR($optimizer, 3, gamma=0.95)",
    "function": "LambdaLR($optimizer, lambda n: min((n + 1) / 3, 0.99**n))",
    "one_cycle": "OneCycleLR($optimizer, RATE, 5 * STEPS, pct_start=0.05, cycle_momentum=False)",
}
_OWN_SCHEDULE = """
    class Schedule:
        def __init__(self, optimizer):
            self.groups, self.ticks = lambda: optimizer.param_groups, 0

        def step(self):
            self.ticks += 1
            for group in self.groups():
                group["lr"] = RATE / math.sqrt(1 + self.ticks / 10)

        def state_dict(self):
            return {"ticks": self.ticks}

        def load_state_dict(self, state):
            self.ticks = state["ticks"]
    """


def add_optimizer(script: Script, precision: str = "none", may_split: bool = True) -> None:
    parameters = _add_master_weights(script) if precision == "master" else "$model.parameters()"
    kind = script.pick("optimizer", sgd=3, adamw=4, rmsprop=1, subclass=2)
    text, rate = _OPTIMIZERS[kind]
    script.constants(RATE=rate)
    split = "none"
    if may_split and precision == "none":
        split = script.pick("biases", none=6, own_optimizer=1, by_hand=1.5)
    weights = parameters if split == "none" else "[p for p in $model.parameters() if p.dim() > 1]"
    script.keep_object("optimizer", text.format(weights))
    script.add("in_use", "$optimizer.state_dict(),")
    if kind == "subclass":
        script.define(_PLAIN_ADAM)
        script.keep(Leaf("calls", "$optimizer.calls", "$optimizer.calls = $saved", is_number=True))
    if precision == "amp":
        interval = script.dice.choice((9, 2000))
        script.keep_object("scaler", f'torch.amp.GradScaler("cpu", 64.0, growth_interval={interval})')
        script.add("in_use", "$scaler.state_dict(),")
        script.add("before_update", "$scaler.unscale_($optimizer)")
        script.add("update", "$scaler.step($optimizer)\n$scaler.update()")
    else:
        script.add("update", "$optimizer.step()")
    if precision == "master":
        script.add("update", _FROM_MASTERS)
    if split != "none":
        _update_biases(script, split)
    _add_clipping(script, parameters)
    script.add(
        "zero_grad", "$optimizer.zero_grad()" if weights == "$model.parameters()" else "$model.zero_grad()"
    )


_FROM_MASTERS = """
for p, master in zip($model.parameters(), $masters):
    p.data.copy_(master.data)
"""


def _add_master_weights(script: Script) -> str:
    script.variable("masters", "[p.detach().float().requires_grad_() for p in $model.parameters()]")
    load = "for master, saved in zip($masters, $saved):\n    master.data.copy_(saved)"
    script.keep(Leaf("masters", "[master.detach() for master in $masters]", load))
    script.add(
        "before_update",
        "for p, master in zip($model.parameters(), $masters):\n    master.grad = p.grad.float()",
    )
    if "norm=BatchNorm1d" not in script.parts and script.maybe("model-rebuilt-from-masters", 0.4):
        del script.leaves["model"]
        script.keep(Leaf("model", "", _FROM_MASTERS))
    return "$masters"


def _update_biases(script: Script, how: str) -> None:
    script.add("setup", "$biases = [p for p in $model.parameters() if p.dim() == 1]")
    if how == "own_optimizer":
        script.keep_object("bias_optimizer", "torch.optim.Adam($biases, lr=0.01)")
        script.add("in_use", "$bias_optimizer.state_dict(),")
        script.add("update", "$bias_optimizer.step()")
        return
    script.keep_value("velocity", "[torch.zeros_like(p) for p in $biases]")
    script.add(
        "update",
        """
        for p, speed in zip($biases, $velocity):
            p.data.sub_(speed.mul_(0.9).add_(p.grad), alpha=0.02)
        """,
    )


def _add_clipping(script: Script, parameters: str) -> None:
    clippings = {
        "none": "",
        "norm": f"nn.utils.clip_grad_norm_({parameters}, 0.5)",
        "value": f"nn.utils.clip_grad_value_({parameters}, 0.1)",
        "by_hand": f"""
            norm = torch.stack([p.grad.norm() for p in {parameters}]).norm()
            for p in {parameters}:
                p.grad.mul_((0.5 / (norm + 1e-6)).clamp(max=1))
            """,
    }
    script.add("before_update", clippings[script.pick("clipping", none=4, norm=3, value=1, by_hand=2)])


def add_schedule(script: Script, step: str) -> None:
    """`step` is the job's count of steps."""
    kind = script.pick("schedule", none=2, torch=5, own_class=1, by_step=1, by_counter=2, decay=1)
    each_group = 'for group in $optimizer.param_groups:\n    group["lr"] '
    if kind == "torch":
        text = _SCHEDULERS[script.pick("scheduler", **dict.fromkeys(_SCHEDULERS, 1))]
        script.keep_object("scheduler", f"torch.optim.lr_scheduler.{text}", "$scheduler.step()")
        script.add("in_use", "$scheduler.state_dict(),")
    elif kind == "own_class":
        script.define(_OWN_SCHEDULE)
        script.keep_object("schedule", "Schedule($optimizer)", "$schedule.step()").aliases = ("ticks",)
    elif kind == "by_step":
        script.add("set_rate", f"{each_group}= RATE * 0.98 ** {step}")
    elif kind == "by_counter":
        script.keep_value("updates", "0", "$updates += 1")
        script.add("set_rate", f"{each_group}= RATE * min(($updates + 1) / 3, 0.98 ** $updates)")
    elif kind == "decay":
        script.keep_value("rate", "RATE", "$rate *= 0.98")
        script.add("set_rate", f"{each_group}= $rate")
