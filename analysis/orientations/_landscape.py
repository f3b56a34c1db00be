"""The height that a growing neuron climbs, and the set that it climbs on."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from condensation.analysis.geometry import unit
from condensation.analysis.orientations._form import Form
from condensation.analysis.orientations._input_matrix import InputMatrix
from condensation.analysis.orientations._quadratic_form import has_small_matrices, with_matrices
from condensation.analysis.run import GRADIENT_DESCENT, Optimizer, damped_step
from condensation.core import Array, Mask, interruptible


@dataclass(frozen=True, eq=False)
class Landscape:
    """The largest a·F(w) over the readouts a that a neuron can take.

    Under gradient descent w and a lie on unit spheres, so the height is ‖F‖₂. Under Adam and its like
    they lie on cubes, so it is ‖F‖₁. Where an offset has fixed the readout of every neuron, it is F itself.
    With minibatches Adam climbs no height, and its neurons follow ``damped_steps`` instead.
    """

    form: Form
    one_sided: bool
    optimizer: Optimizer = GRADIENT_DESCENT
    batch_noise: float = 0.0
    full: "Landscape | None" = None  # the landscape on all the data, if this one stands in for it

    @property
    def on_cube(self) -> bool:
        return self.optimizer.on_cube

    @property
    def symmetric(self) -> bool:
        """Whether w and −w are equally high."""
        return self.form.parity == 1 or (self.form.parity == -1 and not self.one_sided)

    @functools.cached_property
    def compact(self) -> "Landscape":
        return self.on(self.form.compact, one_sided=self.one_sided)

    @property
    def summed(self) -> "Landscape":
        """For p ≤ 2, an exact stand-in from the sums that a closed form has made, which spares a pass over the data."""
        form = self.form
        if form.order > 2:
            return self
        has_one_matrix = form.is_wide and form.outputs == 1 and not self.on_cube and has_small_matrices(form)
        return self.rough if has_one_matrix else self.compact

    @functools.cached_property
    def rough(self) -> "Landscape":
        """The quickest stand-in, which may be good to only six digits."""
        form = self.compact.form
        if not (form.is_wide and has_small_matrices(form)):
            return self.on(form.rough, one_sided=self.one_sided)
        has_closed_form = form.outputs == 1 and not self.on_cube  # which has summed the exact matrix already
        return self.on(with_matrices(form, exact=has_closed_form), one_sided=self.one_sided)

    @functools.cached_property
    def span(self) -> "tuple[Landscape, Array] | None":
        """With fewer rows than coordinates: the landscape within the span of the rows, and the axes of that span.

        Gradient descent never leaves the span. Adam does, since it scales each coordinate apart.
        """
        form = self.form
        if self.on_cube or not form.is_wide or len(form.x) >= form.dim or (form.order == 1 and not form.kink):
            return None
        axes, coordinates = interruptible(np.linalg.qr, form.x.dense().T)
        inner = replace(form, x=InputMatrix(np.ascontiguousarray(coordinates.T)))
        return Landscape(inner, self.one_sided), axes.T

    def on(self, form: Form, *, one_sided: bool) -> "Landscape":
        return Landscape(form, one_sided, self.optimizer, self.batch_noise, full=self)

    @functools.cached_property
    def undetermined(self) -> Mask:
        """(D,), the coordinates that F does not depend on. Adam moves them by what the leading order omits."""
        if self.full is not None:  # only the full data knows its rounding
            return self.full.undetermined
        form = self.form
        if not self.on_cube or self.batch_noise:  # noise keeps a coordinate still if nothing drives it
            return np.zeros(form.dim, dtype=bool)
        if form.order == 1 and not form.kink:
            return np.asarray(~form.moments.any(axis=0))
        w = unit(np.random.default_rng(0).standard_normal((16, form.dim)))
        steepest = np.abs(form.phi(w @ form.sample.T, 1)).max()
        return np.asarray((np.abs(form.jacobian(w)) <= steepest * form.column_noise).all(axis=(0, 1)))

    def readout(self, values: Array) -> Array:
        """Return the output weights a that a neuron settles on, which make a·F the height."""
        if self.one_sided:
            return np.ones_like(values)
        return np.sign(values) if self.on_cube or values.shape[1] == 1 else unit(values)

    def damped_steps(self, w: Array) -> Array:
        """Return the mean steps of minibatch Adam at w, in units of its rate, once the readout has followed w."""
        form = self.form
        a = np.ones((len(w), form.outputs))
        if form.outputs > 1:
            a = damped_step(form.values(w), form.row_mean_squares(w, a)[0], self.batch_noise)
        values, gradient = form.field(w, a)
        steps = damped_step(gradient, form.row_mean_squares(w, a)[1], self.batch_noise)
        return steps if form.outputs > 1 else steps * self.readout(values)

    def height(self, w: Array) -> Array:
        values = self.form.values(w)
        return np.asarray((self.readout(values) * values).sum(axis=1))

    def place(self, w: Array) -> Array:
        """Scale directions onto the set."""
        if not self.on_cube:
            return unit(w)
        w = np.where(self.undetermined, 0.0, w)
        return np.asarray(w / np.maximum(np.abs(w).max(axis=1, keepdims=True, initial=0), 1e-300))

    def retract(self, w: Array) -> Array:
        """Return to the set after a step. A coordinate within rounding of a face is on it, or it would jam."""
        return self.place(np.where(np.abs(w) > 1 - 1e-10, np.sign(w), w) if self.on_cube else w)

    def slope(self, w: Array) -> tuple[Array, Array, Array]:
        """Return the readout, the height, and the height's gradient along the set."""
        a, values, gradient = self.form.field_at_best(w, self.readout)
        if self.on_cube:
            gradient[self.undetermined | ((np.abs(w) == 1) & (w * gradient > 0))] = 0
        else:
            gradient -= w * (gradient * w).sum(axis=1, keepdims=True)
        return a, (a * values).sum(axis=1), gradient

    def free(self, w: Array, slope: Array) -> Mask:
        """Tell which coordinates of points on the cube can move."""
        return np.asarray(~self.undetermined & ((np.abs(w) < 1) | (slope != 0)))


class Destinations(NamedTuple):
    """Where simulated neurons went."""

    ends: Array  # (m, D), of those that grew; in the coordinates of the span, if the landscape has one
    n_neurons: int  # that set out
    gap: float = 1.0  # on sharp kinks, which have no Hessian to tell it: how slowly the neurons were seen to arrive


@dataclass(frozen=True, eq=False)
class Maxima:
    """What a solver found: the isolated local maxima whose height stands above rounding noise."""

    points: Array  # (k, D), on the set; of a pair ±w on a symmetric landscape, one is enough
    method: str
    complete: bool
    degenerate: bool = False  # some maxima are not isolated, and are left out
    doubts: list[str] = field(default_factory=list)
    gaps: Array | None = None  # (k,), if the solver came by them
    residuals: Array | None = None  # (k,), likewise
    tied: Mask | bool = False  # (D,), on the cube: the coordinates in which the outputs' pulls cancel at some point
    neurons: Destinations | None = None  # if the points were found by simulating some
