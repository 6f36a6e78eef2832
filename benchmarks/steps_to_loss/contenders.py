"""The optimizers in the race. Each is a function of a schedule, a momentum and a decay.

The momentum holds for every leaf, only kernels decay, and all else is at its default, but for
AdamW's b2.
"""

import optax

import optx

KERNELS = "*/kernel"


def adamw(rate, momentum, decay):
    # The default of 0.999 would handicap the baseline in so short a run.
    return optx.adamw(rate, b1=momentum, b2=0.95, weight_decay=decay, mask=KERNELS)


def optax_muon(rate, momentum, decay):
    # consistent_rms lets one rate suit all leaves. Its own mask wouldn't reach its AdamW's leaves.
    direction = optax.contrib.muon(-1.0, beta=momentum, adam_b1=momentum, consistent_rms=0.2)
    decaying = optx.add_decayed_weights(decay, mask=KERNELS)
    return optx.chain(direction, decaying, optx.scale_by_learning_rate(rate))


def muon(rate, momentum, decay):
    return optx.muon(rate, momentum, b1=momentum, weight_decay=decay, mask=KERNELS)


def soap(rate, momentum, decay):
    return optx.soap(rate, momentum, weight_decay=decay, mask=KERNELS)


def soap_muon(rate, momentum, decay):
    return optx.soap_muon(rate, momentum, weight_decay=decay, mask=KERNELS)


CONTENDERS = {
    "adamw": (adamw, 1),
    "optax_muon": (optax_muon, 2 / 3),
    "muon": (muon, 2 / 3),
    "soap": (soap, 2 / 3),
    "soap_muon": (soap_muon, 1 / 2),
}
"""Each optimizer, and the fraction of AdamW's steps at which it is tuned."""
