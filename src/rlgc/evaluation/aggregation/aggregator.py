"""From all result rows of a run to the sections of its summary."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from rlgc.evaluation.aggregation import scores
from rlgc.evaluation.aggregation.estimates import estimate_fraction, estimate_rate
from rlgc.evaluation.aggregation.grouping import MASK_SIZES, get_mask_size
from rlgc.evaluation.aggregation.worst_case import group_results
from rlgc.evaluation.plan import AttackConfig
from rlgc.storage import summary as records
from rlgc.storage.results import POST_PROCESSING, Result
from rlgc.threat_model import Criterion, ThreatModel


class Aggregator:
    """Indexes the rows once by attack and epsilon, so that the total time is linear in their number.

    Args:
        forgeries: The rows of the forged images.
        authentic: The rows of the authentic images.
        configs: The attacks that ran, in report order.
        criterion: The thresholds that define the outcomes.
        monitors: Whether the stateful defenses were evaluated.
    """

    def __init__(
        self,
        forgeries: Sequence[Result],
        authentic: Sequence[Result],
        configs: Sequence[AttackConfig],
        criterion: Criterion,
        monitors: bool = True,
    ) -> None:
        self.forgeries, self.authentic = forgeries, authentic
        self._configs, self._criterion, self._monitors = configs, criterion, monitors
        self._clean_authentic = scores.select_one_per_image(authentic)
        self._forgeries_by_attack = group_results(forgeries, attrgetter("attack", "epsilon"))
        self._authentic_by_attack = group_results(authentic, attrgetter("attack", "epsilon"))

    def compute_clean_scores(self) -> records.CleanScores:
        rows = scores.select_one_per_image(self.forgeries)
        return records.CleanScores(
            images=len(rows),
            found=len(scores.select_detected(rows)),
            failed=len(rows) - len(scores.select_evaluated(rows)),
            over_segmented=sum(row.over_segmented for row in rows),
            kappa=estimate_fraction([row.clean_kappa for row in rows]),
            f1=estimate_fraction([row.clean_f1 for row in rows]),
            false_alarm_area=estimate_fraction([row.clean_false_alarm_area for row in rows]),
            image_level=scores.compute_image_level(
                rows, self._clean_authentic, clean_forgeries=True, clean_authentic=True
            ),
        )

    def compute_authentic_scores(self) -> records.AuthenticScores:
        rows = scores.select_evaluated(self._clean_authentic)
        return records.AuthenticScores(
            images=len(self._clean_authentic),
            failed=len(self._clean_authentic) - len(rows),
            false_alarm_area=estimate_fraction([row.clean_false_alarm_area for row in rows]),
            false_alarm_rate=estimate_rate(sum(bool(row.clean_flagged) for row in rows), len(rows)),
        )

    def compute_attacker_scores(self) -> list[records.AttackerScores]:
        threat_models = dict.fromkeys(config.threat_model for config in self._configs)
        return [self._aggregate_threat_model(threat_model) for threat_model in threat_models]

    def compute_subsets(self, key: Callable[[Result], str], epsilon: int) -> dict[str, records.Subset]:
        """Return the scores at `epsilon` for each value of `key`, or nothing if all forgeries have the same value."""
        subsets = group_results((row for row in self.forgeries if row.epsilon in (None, epsilon)), key)
        if len(subsets) < 2:
            return {}
        return {name: scores.compute_subset_scores(subsets[name]) for name in sorted(subsets)}

    def compute_mask_size_subsets(self, epsilon: int) -> dict[str, records.Subset]:
        subsets = self.compute_subsets(get_mask_size, epsilon)
        return {name: subsets[name] for name in MASK_SIZES if name in subsets}

    def _select_rows(self, attacks: Sequence[str], epsilon: int | None) -> tuple[list[Result], list[Result]]:
        """Return the forged and the authentic rows of `attacks`."""
        forgeries = [row for attack in attacks for row in self._forgeries_by_attack.get((attack, epsilon), ())]
        authentic = [row for attack in attacks for row in self._authentic_by_attack.get((attack, epsilon), ())]
        return forgeries, authentic

    def _aggregate_threat_model(self, threat_model: ThreatModel) -> records.AttackerScores:
        attacks = [config.attack.name for config in self._configs if config.threat_model == threat_model]
        forgeries, authentic = self._select_rows(attacks, threat_model.epsilon)
        return records.AttackerScores(
            attacker=threat_model.attacker,
            epsilon=threat_model.epsilon,
            worst_case=scores.compute_scores(forgeries, authentic, self._clean_authentic),
            curve=scores.compute_curve(scores.select_evaluated(forgeries), threat_model),
            attacks={attack: self._aggregate_attack(attack, threat_model) for attack in attacks},
        )

    def _aggregate_attack(self, attack: str, threat_model: ThreatModel) -> records.AttackScores:
        forgeries, authentic = self._select_rows([attack], threat_model.epsilon)
        detected = scores.select_detected(forgeries)
        is_monitored = self._monitors and threat_model.attacker == "black-box"
        suffixes = POST_PROCESSING if any(row.survival for row in detected) else ()
        return records.AttackScores(
            **dict(scores.compute_scores(forgeries, authentic, self._clean_authentic)),
            curve=scores.compute_curve(detected, threat_model),
            monitors=scores.compute_monitor_scores(detected) if is_monitored else None,
            survival={
                suffix: scores.compute_post_processing_scores(detected, suffix, self._criterion) for suffix in suffixes
            },
        )
