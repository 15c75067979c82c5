"""Files that tenfold writes: models, encoded arrays and encoded datasets."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from tenfold._storage.model_files import load as load
    from tenfold._storage.model_files import save as save

# Model files import every model class, which the codec's files do not need.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"model_files": ["load", "save"]}
)
