"""Is 2p a bound on the number of orientations? No: here p = 3, and neurons take 12."""

import numpy as np
from scipy.linalg import helmert

import condensation

# Six points in five dimensions whose rows (x, 1) are orthogonal.
x = np.sqrt(6) * helmert(6).T
check = condensation.verify_orientations("x^2 tanh(x)", (x, np.ones(6)))
print(check)
print(
    f"\n{check.observed.n_orientations} orientations in training, against 2p = {check.predicted.paper_max_orientations}"
)
