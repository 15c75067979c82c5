"""Fast low-rank tensor models: shared-factor Tucker and stable tensor rings."""

import lazy_loader

# Imports wait until a name is used, so `--help` starts at once and only `nn` loads PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `from tenfold import *` must work without PyTorch.
__all__ = [name for name in __all__ if name != "nn"]
