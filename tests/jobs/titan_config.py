"""A TorchTitan config with a planted delay. As a program, it prints the configs for the settings given."""

import dataclasses
import functools
import json
import os
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from trainquake.host.workloads.titan import configs, train


def tiny():
    given = dict.fromkeys(["tokenizer", "data", "batch", "context", "lr", "warmup"])
    given |= {"dtype": "float32", "tensor_parallel": 1, "pipeline_parallel": 1, "pipeline_schedule": "1F1B"}
    settings = SimpleNamespace(size="debug", layers=1, **given)
    return configs.llama3(configs.installed_release(), settings, Path(os.environ["HF_HOME"]))


def slow_to_compile():
    import torch
    import torchft

    attend, start_quorum = torch.nn.functional.scaled_dot_product_attention, torchft.Manager.start_quorum
    restarted = not os.environ["TRAINQUAKE_ATTEMPT"].endswith("/0")
    compile_once = functools.cache(lambda: time.sleep(8 * restarted))

    def slow_at_first(*args, **kwargs):
        compile_once()
        return attend(*args, **kwargs)

    def telling_of_locks(manager, *args, **kwargs):
        locks = (manager._state_dict_lock, manager._checkpoint_transport._checkpoint_lock)
        print("locks:", *(lock.timeout for lock in locks))
        return start_quorum(manager, *args, **kwargs)

    torch.nn.functional.scaled_dot_product_attention = slow_at_first
    torchft.Manager.start_quorum = telling_of_locks
    return tiny()


def leaves(value, path):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield path, type(value).__qualname__
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f"{path}.{field.name}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, re.sub("0x[0-9a-f]+", "", repr(value))


if __name__ == "__main__":
    release = train.prepared_release(is_on_cpu=True)
    os.environ["REPLICA_GROUP_ID"] = "1"
    built = [
        configs.config_for(release, SimpleNamespace(**each), Path(sys.argv[2]))
        for each in json.loads(sys.argv[1])
    ]
    for config in built:
        print(json.dumps(dict(leaves(config, ""))))
