"""The losses of preference learning, from two plain forward passes in stock transformers."""

import torch
from torch.nn import functional

from tests.support.training import stock_outputs


def log_prob(model, row):
    targets = torch.tensor(row["labels"][1:])
    losses = functional.cross_entropy(stock_outputs(model, row).logits[0, :-1], targets, reduction="none")
    return -losses.double().sum(), int((targets != -100).sum())


def plain_loss(options, pairs, reference):
    """The formulas of the papers, for a function of the policy."""
    kind, beta, flipped = (
        options.get("pref_loss", "sigmoid"),
        options.get("pref_beta", 0.1),
        options.get("dpo_label_smoothing", 0),
    )

    with torch.no_grad():  # once, since the policy may later run in float64
        before = [[log_prob(reference, row)[0] for row in pair] for pair in pairs]

    def of_pair(model, pair, chosen_before, rejected_before):
        (chosen, chosen_length), (rejected, rejected_length) = (log_prob(model, row) for row in pair)
        margin = (chosen - chosen_before) - (rejected - rejected_before)
        mean_margin = (chosen - chosen_before) / chosen_length - (rejected - rejected_before) / rejected_length
        rewards = beta * torch.stack([chosen - chosen_before, rejected - rejected_before])
        good, bad = (chosen / chosen_length).exp(), (rejected / rejected_length).exp()
        losses = {
            "sigmoid": -(1 - flipped) * torch.sigmoid(beta * margin).log()
            - flipped * torch.sigmoid(-beta * margin).log(),
            "hinge": (1 - beta * margin).clamp(min=0),
            "nca_pair": -torch.sigmoid(rewards[0]).log() - torch.sigmoid(-rewards).log().mean(),
            "ipo": (mean_margin - 0.5 / beta) ** 2,
            "orpo": -good.log() - beta * torch.sigmoid(((good / (1 - good)) / (bad / (1 - bad))).log()).log(),
            "simpo": -torch.sigmoid(beta * (good / bad).log() - 0.5).log(),
        }
        return losses[kind] - options.get("pref_ftx", 0) * good.log()

    return lambda model: sum(of_pair(model, pair, *own) for pair, own in zip(pairs, before, strict=True)) / len(pairs)
