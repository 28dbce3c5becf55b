"""TorchTitan's own fault-tolerant trainer, on Llama 3."""
