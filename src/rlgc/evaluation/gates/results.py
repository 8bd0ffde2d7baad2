"""From the requested gates to the results that a run records."""

from collections.abc import Sequence

from rlgc.evaluation.gates.threshold import Gate
from rlgc.storage.results import AuditResults
from rlgc.storage.summary import GateResult


def evaluate_gates(run: AuditResults, gates: Sequence[Gate], baseline: AuditResults | None) -> list[GateResult]:
    results = [
        GateResult(gate=str(gate), failures=gate.list_failures(run.record), details=gate.list_values(run.record))
        for gate in gates
    ]
    if baseline:
        from rlgc.evaluation.gates.baseline import RULE, compute_metric_deltas  # This imports SciPy.

        deltas = compute_metric_deltas(baseline, run)
        failures = [str(delta) for delta in deltas if delta.fails]
        details = [f"Comparison with the baseline {baseline.path}. {RULE}", *map(str, deltas)]
        results.append(GateResult(gate="--baseline", failures=failures, details=details))
    return results
