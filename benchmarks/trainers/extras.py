"""State beside the model and its optimizer, and harmless habits."""

from __future__ import annotations

from trainers.script import Leaf, Script

_FLAT = "nn.utils.parameters_to_vector($model.parameters()).detach().float()"
_AVERAGER = """
    def averager(model):
        shadow = [p.detach().float().clone() for p in model.parameters()]

        def update():
            for average, p in zip(shadow, model.parameters()):
                average.lerp_(p.detach().float(), 0.1)

        def restore(saved):
            shadow[:] = saved

        return update, lambda: shadow, restore
    """


def add_ema(script: Script) -> None:
    """It is always shipped, so that losing it changes the outcome."""
    kind = script.pick("ema", none=7, module=1, averaged_model=1, flat=1, late_dict=1, closure=1)
    if kind == "none":
        return
    if kind == "module":
        advance = """
            for average, p in zip($ema.parameters(), $model.parameters()):
                average.lerp_(p.detach(), 0.1)
            """
        leaf = script.keep_object("ema", "copy.deepcopy($model).eval().requires_grad_(False)", advance)
        if script.maybe("teacher", 0.4):
            script.add("loss_terms", "loss = loss + 0.1 * (output - $ema(x)).float().square().mean()")
    elif kind == "averaged_model":
        average = "multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)"
        value = f"torch.optim.swa_utils.AveragedModel($model, {average})"
        leaf = script.keep_object("ema", value, "$ema.update_parameters($model)")
    elif kind == "flat":
        leaf = script.keep_value("ema", _FLAT, f"$ema.lerp_({_FLAT}, 0.1)")
    elif kind == "late_dict":
        advance = """
            for name, p in $model.named_parameters():
                $ema.setdefault(name, p.detach().float().clone()).lerp_(p.detach().float(), 0.1)
            """
        leaf = script.keep_value("ema", "{}", advance)
    else:
        script.define(_AVERAGER)
        script.add("setup", "$update_ema, $get_ema, $restore_ema = averager($model)")
        leaf = Leaf("ema", "$get_ema()", "$restore_ema($saved)", "$update_ema()", aliases=("shadow",))
        script.keep(leaf)
    script.add("shipped", f'"ema": {leaf.save},')


def add_curriculum(script: Script) -> None:
    if script.maybe("curriculum", 0.25):
        script.keep_value("lessons", "0", "$lessons += 1")
        script.add("loss_terms", "loss = loss + 0.5 / (1 + $lessons) * output.float().square().mean()")


def add_loss_balance(script: Script) -> None:
    if script.maybe("loss-balance", 0.12):
        script.keep_value("usual_loss", "1.0", "$usual_loss = 0.8 * $usual_loss + 0.2 * loss.item()")
        script.add("loss_terms", "loss = loss / (0.5 + $usual_loss)")


def add_negatives(script: Script) -> None:
    kind = script.pick("negatives", none=11, late_tensor=1, deque=1)
    if kind == "none":
        return
    script.define("""
        def features(output):
            return nn.functional.normalize(output.float().reshape(len(output), -1), dim=1)
        """)
    newest = "features(output.detach())"
    if kind == "deque":
        leaf = script.keep_value("queue", "collections.deque(maxlen=3)", f"$queue.append({newest})")
        leaf.save, leaf.load = "list($queue)", "$queue.extend($saved)"
        condition, negatives = "$queue", "torch.cat(list($queue))"
    else:
        advance = f"""
            newest = {newest}
            $queue = newest if $queue is None else torch.cat([newest, $queue])[: 3 * BATCH]
            """
        script.keep_value("queue", "None", advance)
        condition, negatives = "$queue is not None", "$queue"
    term = f"(features(output) @ {negatives}.T).logsumexp(1).mean()"
    script.add("loss_terms", f"if {condition}:\n    loss = loss + 0.2 * {term}")


def add_evaluation(script: Script) -> None:
    """Fills the section `evaluate`, which sets `score`."""
    if script.maybe("scratch-copy", 0.5):
        script.add("setup", "$scratch = copy.deepcopy($model).eval()")
        before, net, after = "$scratch.load_state_dict($model.state_dict())", "$scratch", ""
    else:
        before, net, after = "$model.eval()", "$model", "$model.train()"
    for text in (before, f"with torch.no_grad():\n    score = predict({net}, *held_out)[1].item()", after):
        script.add("evaluate", text)


def add_bookkeeping(script: Script, step: str, log: str) -> None:
    """Numbers that shape nothing. `log` is the name of a log, as the inside of an f-string."""
    if script.maybe("running-loss", 0.4):
        leaf = script.keep_value(
            "running_loss", "0.0", "$running_loss += 0.1 * (loss.item() - $running_loss)"
        )
        leaf.matters = False
        if script.dice.random() < 0.6:
            leaf.save = leaf.load = ""
        script.add("logging", f'print("step", {step}, "loss", $running_loss)')
    if script.maybe("samples-seen", 0.25):
        script.keep_value("samples_seen", "0", "$samples_seen += len(x)").matters = False
        script.add("logging", 'print("samples", $samples_seen)')
    if script.maybe("speed", 0.3):
        script.variable("steps_here", "0")
        script.variable("began", "time.time()")
        script.add("logging", '$steps_here += 1\nprint("steps/s", $steps_here / (time.time() - $began))')
    if script.maybe("timestamp", 0.3):
        clock = script.dice.choice(("time.time()", "datetime.datetime.now().isoformat()"))
        script.keep(Leaf("saved_at", clock, "", is_mutable=False, matters=False))
    if script.maybe("restart-count", 0.25):
        leaf = script.keep_value("restarts", "0")
        leaf.load, leaf.is_mutable, leaf.matters = "$restarts = $saved + 1", False, False
    if script.maybe("log-file", 0.35):
        suffix = script.dice.choice((".log", ".csv", ".txt"))
        script.add(
            "logging",
            f"""
            with open(OUT / {"f" if "{" in log else ""}"{log}{suffix}", "a") as log:
                print({step}, loss.item(), time.time(), sep=",", file=log)
            """,
        )


def add_warm_up(script: Script, net: str) -> None:
    if script.maybe("warm-up", 0.25):
        script.add(
            "setup",
            f"""
            # One pass with no update, to see that a batch fits.
            predict({net}, held_out[0][:BATCH], held_out[1][:BATCH])[1].backward()
            $model.zero_grad()
            """,
        )
