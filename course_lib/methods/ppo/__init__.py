"""Proximal policy optimisation (Schulman et al. 2017) for language models. Read `maths`, `rollouts`, `training`.

It follows Ziegler et al. 2019, with these departures:
- The policy, the value model and the reward model can be adapters on one frozen base.
- In 16 bits, old log-probabilities come from a fresh pass and not from the sampler, so that the first ratio is 1.
- A value head reads standardised hidden states, and starts at the mean score.
"""
