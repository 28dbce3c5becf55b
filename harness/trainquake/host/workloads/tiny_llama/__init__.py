"""A small Llama-style decoder that learns real text: the example of a correct torchft job."""
