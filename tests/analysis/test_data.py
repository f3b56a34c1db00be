import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from condensation import DataError, predict_orientations

X, Y = np.array([[1.0, 2], [0, -1], [3, 1], [2, 2]]), np.array([1.0, -2, 0.5, 4])
FRAME = pd.DataFrame({"a": X[:, 0], "Price": Y, "b": X[:, 1]})
TENSORS = TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y).float())


@pytest.mark.parametrize(
    ("data", "target"),
    [
        ((X.tolist(), Y.tolist()), None),
        ((X, Y[:, None]), None),
        (TENSORS.tensors, None),
        (TENSORS, None),
        (DataLoader(TENSORS, batch_size=3), None),
        ((FRAME[["a", "b"]], FRAME["Price"]), None),
        (FRAME[["a", "b", "Price"]], None),
        (FRAME, "price"),
    ],
)
def test_every_form_of_data_gives_the_same_line(same_lines, data, target):
    same_lines(predict_orientations("tanh", data, target=target).lines, [*Y @ X, Y.sum()])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, [1, np.nan, 2, 3]), "nan in row 1"),
        ((X, Y[:3]), "a row for each target"),
        (([], []), "empty"),
        (([[1, 2], [3]], [1, 2]), "differ in length"),
        ((X + 1j, Y), "complex"),
        ([X, Y], "tuple"),
        (FRAME.assign(a=list("wxyz")), "column 'a'"),
        ("nowhere.csv", "nowhere.csv"),
        ("sample:nothing", "sample:fig5"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(DataError, match=message):
        predict_orientations("tanh", data)
