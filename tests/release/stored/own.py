"""A user's own data set, whose rows are drawn by their `weights`."""

import torch


class Table(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.linspace(-1, 1, 120).view(40, 3).sin()
        self.weights = [1.0 + row % 3 for row in range(40)]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.x[row].prod(0, keepdim=True)
