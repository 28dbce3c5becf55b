"""Generated trainers, which know nothing of trainquake's checks, and the truth about each of them."""
