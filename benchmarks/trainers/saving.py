"""How a plain job writes and reads its checkpoints. Every write is atomic."""

from __future__ import annotations

from trainers.script import Script

PUBLISH = """
    def publish(content, name):
        if RECORD:
            note(file=name, leaves=leaves(content))
        torch.save(content, OUT / "unfinished.tmp")
        os.replace(OUT / "unfinished.tmp", OUT / name)
        <published>
    """
#: The suffix of a checkpoint, which is empty for a folder; how it is written; and how it is read.
_FORMATS = {
    "torch": (".pt", "torch.save(checkpoint, staging)", "return torch.load(path, weights_only=False)"),
    "pickle": (
        ".pkl",
        'with open(staging, "wb") as file:\n    pickle.dump(checkpoint, file)',
        'with open(path, "rb") as file:\n    return pickle.load(file)',
    ),
    "safetensors": (
        "",
        """
        safetensors.torch.save_file(checkpoint.pop("model", {}), staging / "model.safetensors")
        torch.save(checkpoint, staging / "trainer.pt")
        """,
        """
        weights = safetensors.torch.load_file(path / "model.safetensors")
        return {"model": weights} | torch.load(path / "trainer.pt", weights_only=False)
        """,
    ),
    "dcp": (
        "",
        """
        sharded = {name: checkpoint.pop(name) for name in SHARDED if name in checkpoint}
        dcp.save(sharded, checkpoint_id=staging, no_dist=True)
        torch.save(checkpoint, staging / "trainer.pt")
        """,
        """
        dcp.load(sharded, checkpoint_id=path, no_dist=True)
        return sharded | torch.load(path / "trainer.pt", weights_only=False)
        """,
    ),
}


def pick_format(script: Script) -> str:
    """It comes before the mutations, since DCP has its own way with an optimizer."""
    kind = script.pick("format", torch=5, pickle=1.5, safetensors=1.5, dcp=1.5)
    if kind != "dcp":
        return kind
    is_usual = not any(
        part.startswith(("biases=", "precision=master", "optimizer=subclass")) for part in script.parts
    )
    script.constants(SHARDED=("model", "optimizer") if is_usual else ("model",))
    if is_usual:
        leaf = script.leaves["optimizer"]
        leaf.save = "get_optimizer_state_dict($model, $optimizer)"
        leaf.load = "set_optimizer_state_dict($model, $optimizer, $saved)"
    return kind


def add_saving(script: Script, kind: str) -> None:
    """Fills the sections `read`, which sets `checkpoint` from `found[-1]`, and `write`."""
    suffix, write, read = _FORMATS[kind]
    is_numbered = not suffix or script.maybe("numbered", 0.5)
    if not suffix:
        script.add("write_file", "shutil.rmtree(staging, ignore_errors=True)\nstaging.mkdir()")
    script.add("write_file", write)
    if not suffix:
        script.add("write_file", "shutil.rmtree(path, ignore_errors=True)")
    script.add("write_file", "os.replace(staging, path)\n<written>")
    if is_numbered and script.maybe("pruning", 0.4):
        removal = "old.unlink()" if suffix else "shutil.rmtree(old)"
        script.add("write_file", f'for old in sorted(OUT.glob("checkpoint*"))[:-2]:\n    {removal}')
    name = f'f"checkpoint-{{step:04}}{suffix}"' if is_numbered else f'"checkpoint{suffix}"'
    script.define(f"""
        def save(checkpoint, step):
            if RECORD:
                note(file=f"checkpoint {{step}}", leaves=leaves(checkpoint))
            staging, path = OUT / "staging", OUT / {name}
            <write_file>
        """)
    script.add("read_file", read)
    script.define(f"def load(path{', sharded' if kind == 'dcp' else ''}):\n    <read_file>")
    script.add("read", f"checkpoint = load(found[-1]{_placeholders(script) if kind == 'dcp' else ''})")
    if script.maybe("background-save", 0.2):
        script.add("setup", "$writer = None")
        script.add(
            "write",
            """
            $writer = threading.Thread(target=save, args=(copy.deepcopy(checkpoint), $step))
            $writer.start()
            """,
        )
        # So a kill finds the same checkpoints on a slow machine as on a quick one.
        script.add("wait_for_save", "if $writer:\n    $writer.join()")
    else:
        script.add("write", "save(checkpoint, $step)")


def _placeholders(script: Script) -> str:
    """DCP loads in place, into tensors that the job already has."""
    sharded = [script.leaves["model"], script.leaves["optimizer"]]
    if "get_optimizer_state_dict" not in sharded[1].save:
        del sharded[1]
    return (
        ", {" + ", ".join(f'"{leaf.name}": {leaf.save}' for leaf in sharded if leaf.save and leaf.load) + "}"
    )
