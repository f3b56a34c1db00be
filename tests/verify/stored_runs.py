"""Train a check's networks once, to judge several claims by one run, or to read its weights without a verdict."""

import numpy as np
import torch

from condensation.analysis.run import read_setup
from condensation.verify.checks._further_runs import FurtherRuns, decide
from condensation.verify.checks._read_claim import read_claim
from condensation.verify.checks._verify import predict_and_plan
from condensation.verify.training import HIDDEN, draw_weights, train_networks


class StoredRun:
    def __init__(self, act, data, **settings):
        rng, cpu = np.random.default_rng(0), torch.device("cpu")
        self.predicted, self.plan = predict_and_plan(read_setup(act, data, **settings), rng)
        self.w, self.a = draw_weights(self.plan, rng)
        self.trajectory = train_networks(self.plan, self.w, self.a, cpu)
        self.trained = self.trajectory.layers[HIDDEN].final.reshape(self.w.shape)
        self._further = FurtherRuns(self.plan.setup, self.predicted, cpu, rng)

    def judge(self, prediction):
        claim = read_claim(prediction, self.predicted, self.plan.setup)[0]
        judgement, self.trajectory = decide(claim, self.trajectory, HIDDEN, self._further)
        return judgement
