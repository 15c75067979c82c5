"""Complete an image of which 30% of the values are observed: fill_in_image.py IMAGE FIGURE.png"""

import sys

import numpy as np
from PIL import Image

import tenfold

image = np.asarray(Image.open(sys.argv[1]).convert("RGB"))
observed_mask = np.random.default_rng(0).random(image.shape) < 0.3
incomplete = np.where(observed_mask, image, np.nan)

fit = tenfold.tucker(incomplete)
error = np.linalg.norm((fit.model.to_dense() - image)[~observed_mask]) / np.linalg.norm(
    image[~observed_mask]
)
print(fit, f"error on the missing values: {error:.3f}", sep="\n")
tenfold.plot.picture(incomplete, fit.model).savefig(sys.argv[2], dpi=70)
