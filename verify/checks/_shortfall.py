"""Say why a run's neurons did not get far enough for a verdict, and what to change. Nothing here decides one."""

from condensation.analysis.run import NeuronPaths, Trajectory
from condensation.core import counted
from condensation.verify.checks._criteria import Criteria
from condensation.verify.checks._neurons import Neurons

_AMPLE_GROWTH = 1e4  # past this, lack of growth is not the likely cause


def shortfall(trajectory: Trajectory, paths: NeuronPaths, neurons: Neurons, gap: float, criteria: Criteria) -> str:
    most_growth = float(neurons.growth.max())
    grew_amply = most_growth > _AMPLE_GROWTH
    ran_out = trajectory.ending == "out of steps"
    steps = counted(int(trajectory.steps[-1]), "step")
    lr = paths.setup.lr
    if most_growth < 1 and paths.setup.optimizer.decay:
        return (
            "Weight decay shrank the neurons faster than they grew. Lower `weight_decay`."
            + paths.setup.loss.scale_remark
        )
    if len(neurons.w) < criteria.fewest_neurons or (grew_amply and neurons.n_grown < criteria.fewest_neurons):
        remedy = "Use a wider layer, or Adam" if paths.init_std is None else "Raise `width` or `n_networks`"
        return f"Only {counted(neurons.n_grown, 'neuron')} grew, too few to show the lines. {remedy}."
    if grew_amply and ran_out:
        return f"Neurons grew, but some had not settled after {steps}. Raise `steps`."
    if grew_amply and lr:
        return f"Neurons grew but did not settle, as happens in unstable steps. Lower `lr` ({lr:g})."

    if most_growth**gap > criteria.least_growth:
        growth = f"Neurons grew {most_growth:.3g}-fold, but had not settled"
    elif most_growth < criteria.clear_change:
        growth = "The neurons hardly grew"
    else:
        growth = f"Neurons grew at most {most_growth:.3g}-fold, too little to align,"
    if ran_out:
        was_set = lr or paths.setup.steps
        remedy = "Raise `steps`, or use Adam" if paths.setup.optimizer.has_flow else "Raise `steps`"
        if was_set:
            remedy = "Raise `steps` or `lr`, or leave both unset"
        return f"{growth} in {steps}. {remedy}."
    if paths.init_std is None:
        remedy = "Lower `lr`, or start" if lr else "Start"
        return f"{growth} before the initial stage ended. {remedy} from smaller weights, as `init_small_` gives."
    if paths.init_std <= paths.least_init_std:
        return (
            f"{growth} on a line that attracts slowly (gap {gap:.2g}), and rounding allows no smaller start. "
            "Try another activation of the same multiplicity."
        )
    return f"{growth} before the initial stage ended. Lower `init_std` ({paths.init_std:.2g}), or `lr` if you set it."
