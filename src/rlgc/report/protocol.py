"""The evaluation protocol of a run as a paragraph for a paper."""

from collections.abc import Iterator, Sequence

from rlgc.storage.summary import Summary


def _join_words(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _describe_threat_models(summary: Summary) -> Iterator[str]:
    settings = summary.settings
    for attacker, group in summary.headline.items():
        attacks = _join_words(list(group.attacks))
        if attacker == "everyday":
            yield f"The everyday attacker applies one common corruption ({attacks})."
        elif attacker == "white-box":
            yield (
                f"The white-box attacker has the weights, and takes at most {settings.steps} gradient steps per image "
                f"and attack ({attacks})."
            )
        else:
            subject = "black-box attacker reads the predicted map, and" if attacker == "black-box" else "attacker"
            yield (
                f"The {subject} sends at most {settings.queries} queries per image and attack, including that of the "
                f"clean image ({attacks})."
            )


def _describe_training(summary: Summary) -> Iterator[str]:
    is_fixed, budgets = summary.digests.get("fixed_training"), summary.settings.train_queries
    qualifier = "" if is_fixed else "up to "
    for attack, budget in budgets.items():
        if budget:
            yield (
                f"Beforehand, {attack} trains against the detector for the equivalent of {qualifier}{budget:,} queries "
                "of 64×64 pixels at each ε."
            )
            # These state the rules and not their outcomes, so that runs with equal settings share one paragraph.
            if attack in summary.settings.surrogate_queries:
                backbone = summary.settings.backbone
                origin = f"the {backbone} backbone, which the attacker knows" if backbone else "a public backbone"
                yield f"If its policy does not suffice, most of these distill a surrogate model from {origin}."
            if attack == "rlgc-flood" and budgets.get("rlgc") and not is_fixed:
                yield (
                    "That training is skipped if rlgc succeeded on all of its validation crops and the data has no "
                    "authentic images."
                )


def _describe_constraints(summary: Summary) -> Iterator[str]:
    settings = summary.settings
    if summary.headline.keys() - {"everyday"}:
        epsilons = _join_words([f"{epsilon}/255" for epsilon in settings.epsilons])
        yield (
            "Optimized attacks know the true mask, and produce valid 8-bit images whose perturbation has an L-inf "
            f"norm of at most ε = {epsilons}."
        )
        yield f"They {'use their full budget' if settings.full_budget else 'stop as soon as they reach their goal'}."
    if settings.through:
        yield f"Every query is first preprocessed by {_join_words(settings.through)}."


def build_protocol_paragraph(summary: Summary) -> str:
    settings, criterion = summary.settings, summary.settings.criterion
    suite = f"suite {settings.suite}, version {settings.suite_version}" if settings.suite else "a custom attack list"
    metric = "Cohen's kappa" if settings.metric == "kappa" else "F1"
    sentences = [
        f"We evaluate robustness with rlgc {summary.versions['rlgc']} ({suite}; seed {settings.seed}).",
        *_describe_threat_models(summary),
        *_describe_training(summary),
        *_describe_constraints(summary),
        f"A forgery counts as detected if {metric} between the predicted and the true mask is at least "
        f"{criterion.found:g}. The attack success rate (ASR) is the fraction of detected forgeries on which an attack "
        f"lowers it to {criterion.beaten:g} or less.",
        "Confidence intervals are at the 95% level: Wilson's for rates, and Student's for means.",
    ]
    return " ".join(sentences)
