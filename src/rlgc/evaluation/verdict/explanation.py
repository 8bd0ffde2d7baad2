"""The diagnosis in sentences. A pattern is stated only if the data show it clearly."""

from collections.abc import Iterator, Mapping
from itertools import combinations, permutations

import numpy as np

from rlgc.spectrum import compute_frequencies
from rlgc.storage.summary import (
    MAX_COMPARED_SUBSETS,
    Diagnosis,
    Estimate,
    Findings,
    Spectrum,
    Subset,
    select_largest_subsets,
)

MIN_IMAGES = 5
"""In a group that is compared, or in a spectrum that is interpreted."""
MIN_GROUP_GAP = 0.1
MIN_KAPPA_CHANGE = 0.05
BAND_EDGES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 3, 1)
"""In cycles per pixel."""
MIN_ODDS_RATIO = 2
"""A band or a color component dominates if its odds of the energy are this many times those in white noise."""
MIN_EXCESS_ENERGY = 0.05
WHITE_NOISE_CHROMA_FRACTION = 2 / 3


def _explain_clean_errors(findings: Findings, diagnosis: Diagnosis) -> Iterator[str]:
    clean = diagnosis.errors["clean"]
    counts = {"missed": clean.missed, "over-segmented": clean.over_segmented, "mislocalized": clean.mislocalized}
    if errors := [f"{count} {kind}" for kind, count in counts.items() if count]:
        undetected = f"{clean.images - clean.detected} of {clean.images}"
        yield f"Without an attack, {undetected} forgeries are not detected: {', '.join(errors)}."
    kappa, best_index = clean.kappas[diagnosis.operating_index], int(np.argmax(clean.kappas))
    if clean.kappas[best_index] - kappa >= MIN_KAPPA_CHANGE:
        best_threshold = diagnosis.thresholds[best_index]
        # Two significant digits of the distance to 0 or 1.
        decimals = 1 - int(np.floor(np.log10(min(best_threshold, 1 - best_threshold))))
        beyond = {0: " or lower", len(clean.kappas) - 1: " or higher"}.get(best_index, "")
        yield (
            f"A threshold of {best_threshold:.{decimals}f}{beyond} instead of {findings.settings.threshold:g} would "
            f"raise clean kappa from {kappa:.2f} to {clean.kappas[best_index]:.2f} on these forgeries. Validate it on "
            "other forgeries and on authentic images."
        )


def _find_clear_gap(estimates: Mapping[str, Estimate]) -> tuple[float, str, str] | None:
    """Return the largest gap between two disjoint confidence intervals, with the lower and the higher group."""
    gaps = [
        (gap, lower_name, higher_name)
        for (lower_name, lower), (higher_name, higher) in permutations(estimates.items(), 2)
        if (gap := (higher.value or 0) - (lower.value or 0)) >= MIN_GROUP_GAP and (lower.high or 0) < (higher.low or 0)
    ]
    return max(gaps, default=None)


def _explain_subsets(subsets: Mapping[str, Subset], kind: str) -> Iterator[str]:
    subsets = select_largest_subsets(subsets, MAX_COMPARED_SUBSETS)
    kappas = {name: subset.clean for name, subset in subsets.items() if subset.images >= MIN_IMAGES}
    if gap := _find_clear_gap(kappas):
        _, lower, higher = gap
        yield (
            f"By {kind}, clean kappa is only {kappas[lower].value:.2f} for {lower}, against "
            f"{kappas[higher].value:.2f} for {higher}."
        )
    gaps = []
    for attacker in dict.fromkeys(attacker for subset in subsets.values() for attacker in subset.beaten):
        rates = {name: subset.beaten[attacker] for name, subset in subsets.items() if subset.found >= MIN_IMAGES}
        if gap := _find_clear_gap(rates):
            size, lower, higher = gap
            comparison = f"{rates[higher].value:.0%} for {higher}, against {rates[lower].value:.0%} for {lower}"
            gaps.append((size, f"By {kind}, the {attacker} ASR is {comparison}."))
    if gaps:
        yield max(gaps)[1]


def _explain_corruptions(findings: Findings) -> Iterator[str]:
    """Name the most harmful level of each kind of corruption."""
    group, clean_kappa = findings.headline.get("everyday"), findings.clean.kappa.value or 0
    if group is None:
        return
    worst_by_kind: dict[str, tuple[float, str]] = {}
    for kappa, name in sorted((scores.all.kappa.value or 0, name) for name, scores in group.attacks.items()):
        worst_by_kind.setdefault(name.rpartition("-")[0], (kappa, name))
    drops = [
        f"{kappa:.2f} under {name}" for kappa, name in worst_by_kind.values() if clean_kappa - kappa >= MIN_KAPPA_CHANGE
    ]
    if drops:
        yield f"Corruptions lower kappa from {clean_kappa:.2f} to {', '.join(drops)}."


def _dominates(fraction: float, white_noise_fraction: float) -> bool:
    has_high_odds = fraction * (1 - white_noise_fraction) >= MIN_ODDS_RATIO * white_noise_fraction * (1 - fraction)
    return has_high_odds and fraction - white_noise_fraction >= MIN_EXCESS_ENERGY


def _describe_band(low: float, high: float) -> str:
    if not low:
        return f"low frequencies, with periods above {1 / high:g} pixels"
    if high == BAND_EDGES[-1]:
        return f"high frequencies, with periods of up to {1 / low:g} pixels"
    return f"middle frequencies, with periods of {1 / high:g} to {1 / low:g} pixels"


def _describe_spectrum(spectrum: Spectrum) -> Iterator[str]:
    power, frequencies = np.array(spectrum.power), compute_frequencies()
    bands = []
    for low, high in combinations(BAND_EDGES, 2):
        in_band = (low <= frequencies) & (frequencies < high)
        fraction, white_noise_fraction = float(power[in_band].sum() / power.sum()), float(in_band.mean())
        if _dominates(fraction, white_noise_fraction):
            text = (
                f"{_describe_band(low, high)} ({fraction:.0%} of the energy; {white_noise_fraction:.0%} in white noise)"
            )
            bands.append((fraction * np.log(fraction / white_noise_fraction), text))  # This favors a narrow band.
    if bands:
        yield max(bands)[1]
    chroma = spectrum.chroma_fraction
    for component, fraction, white_noise_fraction in (
        ("color rather than brightness", chroma, WHITE_NOISE_CHROMA_FRACTION),
        ("brightness rather than color", 1 - chroma, 1 - WHITE_NOISE_CHROMA_FRACTION),
    ):
        if _dominates(fraction, white_noise_fraction):
            yield f"{component} ({fraction:.0%}; {white_noise_fraction:.0%} in white noise)"


def _explain_spectra(findings: Findings, diagnosis: Diagnosis) -> Iterator[str]:
    """Only gradients and training adapt a spectrum to the detector. A random search keeps the spectrum it is given."""
    white_box = findings.headline.get("white-box")
    gradient_attacks = white_box.attacks if white_box else {}
    hidden_counts = {name: scores.hidden for group in findings.attackers for name, scores in group.attacks.items()}
    candidates = []
    for attack, spectrum in diagnosis.spectra.items():
        is_adaptive = attack in gradient_attacks or findings.settings.train_queries.get(attack)
        if is_adaptive and spectrum.images >= MIN_IMAGES and (features := list(_describe_spectrum(spectrum))):
            text = (
                f"The {spectrum.images} successful perturbations of {attack} show what the detector is sensitive to: "
                f"{', and '.join(features)}."
            )
            candidates.append((attack in gradient_attacks, hidden_counts[attack], text))
    if candidates:
        yield max(candidates)[-1]


def build_explanation(findings: Findings) -> list[str]:
    diagnosis = findings.diagnosis
    if diagnosis is None:
        return []
    sentences = list(_explain_clean_errors(findings, diagnosis))
    if findings.clean.found:
        for kind, subsets in findings.list_groupings():
            sentences += _explain_subsets(subsets, kind)
        sentences += [*_explain_corruptions(findings), *_explain_spectra(findings, diagnosis)]
    return sentences
