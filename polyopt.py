"""A first exercise in gradient descent: fit a polynomial to sin(x). Run `python polyopt.py`.

    prediction = c0 + c1 u + c2 u^2 + ... + c7 u^7,  where u = x / pi

The loop in `fit_polynomial` is the one that trains a GPT: predict, compute the loss (one number
that measures the error), compute its gradient, and update the parameters against the gradient.
Only the model differs: eight parameters here, and millions there.

>>> x = torch.linspace(-math.pi, math.pi, 200)
>>> coefficients = fit_polynomial(x, x.sin())
>>> (evaluate_polynomial(coefficients, x) - x.sin()).abs().max().item() < 0.01
True
"""

import math

import torch
from torch import Tensor

DEGREE = 7


def evaluate_polynomial(coefficients: Tensor, x: Tensor) -> Tensor:
    # x^7 reaches 3,000, so its coefficient would need a far smaller learning rate than the others.
    # Dividing by pi keeps every power within [-1, 1]. Normalization layers do the same in a GPT.
    powers = (x / math.pi).unsqueeze(1) ** torch.arange(len(coefficients))  # (points, DEGREE + 1)
    return powers @ coefficients


def fit_polynomial(x: Tensor, y: Tensor, steps: int = 3000) -> Tensor:
    # With requires_grad, PyTorch records every operation on the tensor to compute its gradient.
    coefficients = torch.zeros(DEGREE + 1, requires_grad=True)
    optimizer = torch.optim.AdamW([coefficients], lr=0.1, betas=(0.9, 0.99), weight_decay=0.0)
    # The learning rate (lr) scales each update. The scheduler decays it, so that the fit converges.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        loss = (evaluate_polynomial(coefficients, x) - y).square().mean()  # mean squared error
        optimizer.zero_grad()  # gradients accumulate unless they are cleared
        loss.backward()  # the gradient: how the loss changes with each coefficient
        optimizer.step()  # update each coefficient in the direction that lowers the loss
        scheduler.step()
    return coefficients.detach()


def main() -> None:
    from matplotlib.figure import Figure

    x = torch.linspace(-math.pi, math.pi, 200)
    coefficients = fit_polynomial(x, x.sin())
    prediction = evaluate_polynomial(coefficients, x)
    terms = [f"{c / math.pi**n:+.5f} x^{n}" for n, c in enumerate(coefficients)]
    print("sin(x) is approximately", *terms)
    print(f"Max error: {(prediction - x.sin()).abs().max():.5f}. The plot is in polyopt.png.")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="x")
    axes.plot(x, x.sin(), linewidth=5, alpha=0.4, label="sin(x)")
    axes.plot(x, prediction, "k--", label=f"polynomial of degree {DEGREE}")
    axes.legend()
    figure.savefig("polyopt.png")


if __name__ == "__main__":
    main()
