# %% [markdown]
# # Planning a privacy budget
#
# You have 50,000 records, and leave to spend epsilon 3 on them. How much noise does that take, how should
# you set the batch size and the number of steps, and what can you promise the people in the data?
#
# None of this needs the data or a model. Privacy depends on three numbers: the noise multiplier, the
# sample rate (batch size over records), and the number of steps.

# %%
import json
import math
import os
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np

from dpgrad import audit, create_accountant, get_noise_multiplier

SHORT = os.environ.get("DPGRAD_TUTORIAL") == "short"
POINTS = 2 if SHORT else 8
RECORDS, EPSILON, DELTA = 50_000, 3.0, 1e-6
BATCH_SIZE, STEPS = 500, 1000


def noise_for(epsilon=EPSILON, batch_size=BATCH_SIZE, steps=STEPS, **options):
    return get_noise_multiplier(
        target_epsilon=epsilon, target_delta=DELTA, sample_rate=batch_size / RECORDS, steps=steps, **options
    )


def after(noise, steps=STEPS, kind="pld"):
    """An accountant that has seen a run. In training, the engine fills one in for you."""
    accountant = create_accountant(kind)
    accountant.history = [(noise, BATCH_SIZE / RECORDS, steps)]
    return accountant


noise = noise_for()
print(f"{STEPS} steps on batches of {BATCH_SIZE} need a noise multiplier of {noise:.3f}.")

# %% [markdown]
# ## What epsilon means
#
# Train with your record, or without it. Whatever someone might conclude from the model, its probability
# in one case is at most `exp(epsilon)` times that in the other, plus `delta`. Keep delta well below one over
# the number of records: publishing a record picked at random would meet that value.
#
# A run has no single epsilon. It has one for each delta, and all of them hold at once.

# %%
run = after(noise)
epsilons = np.linspace(0, 4, 2 * POINTS + 1)
figure, axes = plt.subplots(layout="constrained")
axes.semilogy(epsilons, [run.get_delta(epsilon) for epsilon in epsilons], label="this run")
axes.plot(EPSILON, DELTA, "o", label="the pair that you report")
axes.set(xlabel="epsilon", ylabel="delta", title="Every pair of epsilon and delta that one run meets")
axes.legend()
plt.show()

# %% [markdown]
# ## PLD against RDP
#
# Both accountants give upper bounds for the same run. The default, which composes privacy loss
# distributions (PLD), is nearly exact. Rényi accounting (RDP), which many papers use, overstates epsilon,
# and so asks for more noise.

# %%
counts = np.geomspace(10, STEPS, 2 * POINTS).round().astype(int).tolist()
figure, axes = plt.subplots(layout="constrained")
for kind in ("pld", "rdp"):
    axes.plot(counts, [after(noise, steps, kind).get_epsilon(DELTA) for steps in counts], label=kind.upper())
axes.set(
    xlabel="steps", ylabel=f"epsilon at delta {DELTA:g}", ylim=0, title="The same run under two accountants"
)
axes.legend()
plt.show()
print(f"RDP would ask for a noise multiplier of {noise_for(accountant='rdp'):.3f}.")

# %% [markdown]
# ## Noise against batch size and steps
#
# A larger batch needs a larger multiplier, because each record is drawn more often. But the noise is added
# once to the batch's sum, so the noise in the *mean* gradient falls, until the curve flattens. Past that
# point a larger batch only costs time. More steps always need more noise.

# %%
sizes = np.geomspace(100, 20_000, POINTS).round()
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for steps in [100] if SHORT else [100, 1000, 10_000]:
    multipliers = np.array([noise_for(batch_size=size, steps=steps) for size in sizes])
    left.loglog(sizes, multipliers, marker=".", label=f"{steps:,} steps")
    right.loglog(sizes, multipliers / sizes, marker=".")
left.set(xlabel="batch size", ylabel=f"noise multiplier for epsilon {EPSILON:g}", title="Noise on the sum")
right.set(xlabel="batch size", ylabel="noise in the mean gradient, over the bound", title="Noise on the mean")
left.legend()
plt.show()

# %% [markdown]
# ## Banded noise
#
# What harms a model is the noise that adds up in its weights. With `noise_bands=b`, each step takes back
# some of the last b - 1 steps' noise. But the data is then split into b groups that take turns, so sampling
# protects less. Few epochs gain much, and many gain little. `dpgrad calibrate` gives the figures.


# %%
def error_ratio(epochs, bands):
    """The noise in the summed steps, over that of independent noise at the same epsilon."""
    flags = f"--epsilon {EPSILON} --delta {DELTA} --steps 512 --sample-rate {epochs / 512}"
    arguments = f"-m dpgrad calibrate {flags} --noise-bands {bands} --json".split()
    figures = json.loads(subprocess.check_output([sys.executable, *arguments]))["banded"]
    return figures["error"] / figures["independent_error"]


figure, axes = plt.subplots(layout="constrained")
for epochs in [64] if SHORT else [1, 4, 16, 64]:
    tried = [bands for bands in (2, 4, 8, 16, 32, 64, 128) if bands <= 512 / epochs]
    ratios = [error_ratio(epochs, bands) for bands in tried]
    axes.semilogx([1, *tried], [1, *ratios], marker=".", base=2, label=f"epochs: {epochs}")
axes.set(xlabel="bands", ylabel="error, over that of independent noise", ylim=0)
axes.set_title(f"Noise left in the weights by 512 steps at epsilon {EPSILON:g}")
axes.legend()
plt.show()

# %% [markdown]
# ## Planning for several runs
#
# Every run on the same records spends from the same budget, trial runs too. Suppose that you try three
# learning rates for 100 steps each, and then train in earnest. `history` tells the calibration what is gone.

# %%
trial = after(noise_for(epsilon=1.0, steps=100), steps=100)
total = create_accountant("pld")
for _ in range(3):
    total.compose(trial)
print(f"Three trials at epsilon 1 together spend {total.get_epsilon(DELTA):.2f}, not 3.")

final_noise = noise_for(history=total.history)
total.compose(after(final_noise))
print(f"The real run then needs a multiplier of {final_noise:.3f}, in place of {noise:.3f}.")
print(f"All four spend epsilon {total.get_epsilon(DELTA):.2f}.")

# %% [markdown]
# This holds if you compare the trials on public data. A score on private records is one more release.
#
# ## What an attacker can do
#
# An attacker who knows every other record, and sees every update, guesses whether yours was used. They
# can err in two ways: accuse someone who is absent, or miss someone who is present. No attack gets below
# the trade-off curve. The diagonal is blind guessing.

# %%
false_alarms = np.concatenate([[0], np.geomspace(1e-5, 0.01, 30), np.linspace(0.02, 1, 99)])
figure, axes = plt.subplots(figsize=(5, 5), layout="constrained")
axes.plot([0, 1], [1, 0], ":", color="grey", label="guessing")
for epsilon in [EPSILON] if SHORT else [1.0, EPSILON, 8.0]:
    misses = after(noise_for(epsilon)).get_tradeoff_curve(false_alarms)
    axes.plot(false_alarms, misses, label=f"epsilon {epsilon:g}")
axes.set(xlabel="false-positive rate", ylabel="least false-negative rate", xlim=(0, 1), ylim=(0, 1))
axes.set_title("The errors that no attack can avoid")
axes.legend()
plt.show()

# %% [markdown]
# The curve promises more than the one pair of epsilon and delta does, and is easier to explain.

# %%
found = 1 - run.get_tradeoff_curve([0.01])[0]
print(f"An attack that accuses 1% of absent people finds at most {found:.1%} of those present.")
print(f"Epsilon {EPSILON:g} alone would allow {0.01 * math.exp(EPSILON) + DELTA:.1%}.")

# %% [markdown]
# ## Checking the promise
#
# An audit goes the other way. A coin puts each of many made-up records, the canaries, in the data or not,
# and an attack scores each. Its success bounds epsilon from below. Here the attack is the best possible on
# one simulated step: a canary's score is its own coordinate of the noised sum.

# %%
chance = np.random.default_rng(0)
sigma = noise_for(batch_size=RECORDS, steps=1)
canaries = np.geomspace(100, 1000 if SHORT else 30_000, POINTS).round().astype(int)
figure, axes = plt.subplots(layout="constrained")
for label, share in {"the right noise": 1, "half of it": 1 / 2, "a quarter of it": 1 / 4}.items():
    bounds = []
    for count in canaries:
        included = chance.random(count) < 0.5
        scores = included + share * sigma * chance.normal(size=count)
        bounds.append(audit(scores[included], scores[~included], delta=DELTA).epsilon)
    axes.semilogx(canaries, bounds, marker=".", label=label)
axes.axhline(EPSILON, color="grey", linestyle=":", label="the promise")
axes.set(xlabel="canaries", ylabel="lower bound on epsilon", title="What an audit of one run can show")
axes.legend()
plt.show()

# %% [markdown]
# A bound above the promise shows a fault. A low one proves nothing: even halved noise can stay below it.
