"""The seconds of training that ILQL takes to reach a mean P(positive) of 0.9. Judging is not timed."""

import itertools
import time
from collections.abc import Iterator

import torch
from ours import stepping
from textbook import TextbookILQL

from course_lib.classroom.lessons.lesson3_sentiment import SentimentLesson
from course_lib.core.chat import whole_texts
from course_lib.core.episodes import Episodes, returns_to_go
from course_lib.core.judges import Classifier
from course_lib.core.models import LanguageModel
from course_lib.core.pretrained import load_language_model
from course_lib.methods.ilql import ILQL, ILQLConfig
from course_lib.methods.learner import shuffled_rows
from course_lib.policies.steering import ILQLPolicy, Steering
from course_lib.tasks.sentiment import HELD_OUT_OPENERS, TRAINING_OPENERS, log_odds_of, own_samples, repeat_to

CONFIG = ILQLConfig(steps=600, td_lambda=0.4)
STEERING = Steering(top_k=20, order="top_k_first", tilt="saturating", threshold=3)
N_EPISODES, N_SAMPLES, BETAS, GOAL = 1024, 128, (4, 16), 0.9


def set_up() -> tuple[LanguageModel, Classifier, Episodes]:
    model, classifier = load_language_model(SentimentLesson.model), Classifier(SentimentLesson.reward_model)
    episodes = own_samples(model, repeat_to(TRAINING_OPENERS, N_EPISODES), STEERING)
    return model, classifier, episodes.with_scores(log_odds_of(model, episodes, classifier))


def best_of_betas(policy: ILQLPolicy, classifier: Classifier) -> dict[str, float]:
    best = {"positive": 0.0}
    for beta in BETAS:
        episodes = policy.sample(repeat_to(HELD_OUT_OPENERS, N_SAMPLES), beta=beta)
        positive = float(classifier.probability(whole_texts(policy.model, episodes)).mean())
        if positive > best["positive"]:
            best = {"positive": positive, "beta": beta, "kl": float(episodes.notes["whole_kl"].sum(1).mean())}
        if positive >= GOAL:
            break
    return best


def factored() -> Iterator[dict[str, float] | None]:
    """Each round starts from nothing, with another seed."""
    model, classifier, episodes = set_up()
    yield None
    for seed in itertools.count():
        seconds, began = 0.0, time.perf_counter()
        learner = ILQL(model, episodes, CONFIG, seed=seed, steering=STEERING)
        for _ in itertools.islice(stepping(learner, 200), 1, 4):
            seconds += time.perf_counter() - began
            if (result := best_of_betas(learner.policy, classifier))["positive"] >= GOAL:
                break
            began = time.perf_counter()
        yield result | {"seconds": seconds}


def dense(lr: float, checks: list[float]) -> Iterator[dict[str, float] | None]:
    """It is judged after each of these numbers of seconds, and stops when it has arrived."""
    _, classifier, episodes = set_up()
    trainer = TextbookILQL(SentimentLesson.model, CONFIG.updated({"lr": lr, "alpha": 1, "batch_size": 32}))
    model, heads = trainer.model, trainer.heads
    with torch.no_grad():
        returns = episodes.at_actions(returns_to_go(episodes.rewards))
        heads.calibrate(model.states(episodes[:128].to(model.device)), model.embeddings, returns)
    yield None
    seconds, step, too_few = 0.0, 0, 0.0
    for check in checks:
        began = time.perf_counter() - seconds
        while (seconds := time.perf_counter() - began) < check:
            trainer.step(episodes[shuffled_rows(len(episodes), trainer.config.batch_size, step := step + 1, 0)])
        if (result := best_of_betas(ILQLPolicy(model, heads, STEERING), classifier))["positive"] >= GOAL:
            break
        too_few = seconds
    yield result | {"seconds": seconds, "steps": step, "seconds_that_were_too_few": too_few}
