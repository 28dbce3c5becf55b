"""`trainquake resume`: crashes a plain PyTorch job in every way that it should survive."""
