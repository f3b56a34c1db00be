"""What every layer needs: errors, results, checks of arguments, and safe writing of files. No mathematics."""

from condensation.core._arrays import (
    BLOCK,
    EPS,
    Array,
    Indices,
    Mask,
    as_floats,
    as_inputs,
    in_float64,
    precision_of,
    sample_stride,
    to_numpy,
)
from condensation.core._checks import Seed, check_choice, check_count, check_positive, generator
from condensation.core._errors import (
    ActivationError,
    CondensationError,
    CondensationWarning,
    DataError,
    Interrupted,
    NotANumberError,
    SettingError,
    TheoryError,
)
from condensation.core._files import check_writable, written
from condensation.core._notes import Doubt, doubts_among, warn_of, warns_of_doubts, without_warnings
from condensation.core._progress import Progress, progress, shows_progress
from condensation.core._random_state import host_random_state, random_state_kept
from condensation.core._result import Result, as_frame, frame_of_lines, plain, summary_of
from condensation.core._summary import Summary
from condensation.core._threads import interrupt_held, interruptible, is_still_factorising, one_blas_thread, rewound
from condensation.core._torch_loss import IGNORED_LABEL, Shape, TorchLoss, gradient_of
from condensation.core._words import counted, named_direction, percent, some_of

__all__ = [
    "BLOCK",
    "EPS",
    "IGNORED_LABEL",
    "ActivationError",
    "Array",
    "CondensationError",
    "CondensationWarning",
    "DataError",
    "Doubt",
    "Indices",
    "Interrupted",
    "Mask",
    "NotANumberError",
    "Progress",
    "Result",
    "Seed",
    "SettingError",
    "Shape",
    "Summary",
    "TheoryError",
    "TorchLoss",
    "as_floats",
    "as_frame",
    "as_inputs",
    "check_choice",
    "check_count",
    "check_positive",
    "check_writable",
    "counted",
    "doubts_among",
    "frame_of_lines",
    "generator",
    "gradient_of",
    "host_random_state",
    "in_float64",
    "interrupt_held",
    "interruptible",
    "is_still_factorising",
    "named_direction",
    "one_blas_thread",
    "percent",
    "plain",
    "precision_of",
    "progress",
    "random_state_kept",
    "rewound",
    "sample_stride",
    "shows_progress",
    "some_of",
    "summary_of",
    "to_numpy",
    "warn_of",
    "warns_of_doubts",
    "without_warnings",
    "written",
]
