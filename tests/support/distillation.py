"""The distillation loss as its definition reads, on stock models and one sample at a time."""

import torch
from transformers import AutoTokenizer

from tests.support.training import load_stock, stock_outputs


def token_figures(logits, teacher_logits, targets, options, num_tokens):
    """Return each token's loss, divergence and cross-entropy."""
    beta = options.get("distill_beta", 0)
    temperature = options.get("distill_temperature", 1)
    share = options.get("distill_cross_entropy", 0)
    p = (teacher_logits[:, :num_tokens].double() / temperature).softmax(-1)
    q = (logits[:, :num_tokens].double() / temperature).softmax(-1)

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    if beta in (0, 1):
        divergences = kl(q, p) if beta else kl(p, q)
    else:
        mixture = beta * p + (1 - beta) * q
        divergences = beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)
    cross_entropies = -logits.double().softmax(-1).gather(1, targets[:, None])[:, 0].log()
    return torch.stack([(1 - share) * divergences + share * cross_entropies, divergences, cross_entropies])


def plain_figures(options, rows, teacher=None):
    """Return a function of the student that gives the means of those three over the rows' labelled tokens."""
    teacher = teacher or load_stock(options["teacher_model"])
    num_tokens = len(AutoTokenizer.from_pretrained(options["model_name_or_path"]))
    with torch.no_grad():
        teacher_logits = [stock_outputs(teacher, row).logits[0, :-1] for row in rows]

    def figures(student):
        total = 0
        count = 0
        for row, taught in zip(rows, teacher_logits, strict=True):
            targets = torch.tensor(row.get("labels", row["input_ids"])[1:])
            is_labelled = targets != -100
            logits = stock_outputs(student, row).logits[0, :-1][is_labelled]
            by_token = token_figures(logits, taught[is_labelled], targets[is_labelled], options, num_tokens)
            total = total + row.get("weight", 1) * by_token.sum(1)
            count += int(is_labelled.sum())
        return total / count

    return figures
