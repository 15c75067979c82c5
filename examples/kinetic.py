"""Resolve fluorescence data into components: kinetic.py KINETIC.npy FIGURE.png [MAX_RANK]"""

import sys

import numpy as np

import tenfold

max_rank = int(sys.argv[3]) if len(sys.argv) > 3 else 5
selection = tenfold.select_rank(np.load(sys.argv[1]), max_rank=max_rank, nonnegative=True)
print(selection, selection.fit, sep="\n")
names = ["sample", "emission", "excitation", "time"]
tenfold.plot.loadings(selection.fit.model, names).savefig(sys.argv[2], dpi=70)
