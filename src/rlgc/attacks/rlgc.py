"""RLGC: a trained policy chooses the action of every pixel's agent, given the detector's last prediction."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchQueries, BatchQuery, PerturbationAttack
from rlgc.attacks.policy_step import step_agents
from rlgc.attacks.surrogate_search import SurrogateSearch
from rlgc.data.tiles import OVERLAP
from rlgc.detectors.detector import Detector
from rlgc.detectors.prediction import Predictions
from rlgc.learning.compact import PERIOD, RECEPTIVE_RADIUS
from rlgc.learning.environment import State
from rlgc.learning.policy import Policy
from rlgc.storage.headers import PolicyGoal
from rlgc.surrogate.network import has_backbone
from rlgc.tensors import IMAGE_DIMS, select_rows
from rlgc.threat_model import Criterion, Evaluation, Goal


@dataclass(frozen=True)
class PolicyAttack(PerturbationAttack):
    policy: Policy | None = field(default=None, repr=False)
    """By default the audit provides it."""
    policy_kind: ClassVar[str]
    """The `Policy.attack` of the policies that suit it."""
    policy_goal: ClassVar[PolicyGoal] = "hide"


@dataclass
class Episode:
    """The progress of one sub-policy, or of the surrogate model, on one image."""

    sub_policy_index: int = 0
    step_count: int = 0
    confidence: float = math.inf
    whole_image: bool = False
    """Whether the agents outside the mask act too."""
    uses_surrogate: bool = False
    """Whether the surrogate model has taken over from the policy."""


def _select_where(condition: Tensor, if_true: Predictions, if_false: Predictions) -> Predictions:
    maps = torch.where(condition.view(-1, 1, 1, 1), if_true.maps, if_false.maps)
    if if_true.scores is None or if_false.scores is None:
        return Predictions(maps, None)
    return Predictions(maps, torch.where(condition, if_true.scores, if_false.scores))


@dataclass(frozen=True)
class RLGC(PolicyAttack):
    """Each sub-policy acts from the clean image until it stalls. Then the next one does.

    With a surrogate model, that continues instead: once the first sub-policy stalls, or has used its queries.
    Only the agents in the mask act, until a low kappa is not yet an evasion: a positive score or new false positives
    may have their cause anywhere.
    """

    name: str = "rlgc"
    stalled: float = 0.7
    """A sub-policy has stalled when a step leaves more than this fraction of the detector's confidence."""
    fewest_steps: int = 2
    """The minimum number of steps for each sub-policy."""
    surrogate: Detector | None = field(default=None, repr=False)
    """By default the audit trains one, unless the policy succeeds on all its validation crops."""
    load_fallback: Callable[[], Detector] | None = field(default=None, repr=False)
    """Provides a surrogate model for a policy that seldom needs one. Its first call may train it."""
    surrogate_skips_forgeries: bool = field(default=False, repr=False)
    """Whether the surrogate model acts on authentic images only."""
    goal: ClassVar[Goal] = Goal.EVASION
    policy_kind = "rlgc"

    def _compute_confidences(self, batch: AttackBatch, predictions: Predictions) -> Tensor:
        """A score counts while it is positive, on a logarithmic scale, since it is often close to 1."""
        masks, (maps, scores) = batch.masks, predictions
        confidences = (maps * masks).sum(IMAGE_DIMS) / masks.sum(IMAGE_DIMS)
        if scores is None:
            return confidences
        positive_scores = scores * (scores > batch.criterion.score_threshold)
        return confidences - torch.log1p(-positive_scores.clamp_max(1 - 1e-6))

    def _needs_whole_image(self, evaluation: Evaluation, criterion: Criterion) -> bool:
        return self.policy_goal == "hide" and criterion.is_success(evaluation.kappa)

    def _should_use_surrogate(
        self, evaluation: Evaluation, batch: AttackBatch, query_count: int, *, has_stalled: bool, is_finished: bool
    ) -> bool:
        """Return whether the surrogate model takes over. `is_finished` means stalled after the minimum of steps."""
        if self.surrogate and (has_backbone(self.surrogate) or self.policy_goal == "flood"):
            is_skipped = self.surrogate_skips_forgeries and evaluation.counts.actual_positives
            return not is_skipped and (has_stalled or 3 * query_count >= batch.budget)
        # A substitute is no more reliable than the policy, which therefore gets its full steps first.
        is_detected = evaluation.positive_by_score or not batch.criterion.is_success(evaluation.kappa)
        has_failed = is_finished or 2 * query_count >= batch.budget
        return bool(self.surrogate or self.load_fallback) and is_detected and has_failed

    def _advance_episode(
        self, episode: Episode, confidence: float, evaluation: Evaluation, batch: AttackBatch, query_count: int
    ) -> Episode:
        """Return the episode after a step. A new sub-policy's episode starts from the clean image."""
        assert self.policy
        min_steps = max(self.fewest_steps, math.ceil(batch.epsilon / self.policy.config.stride))
        advanced = replace(episode, step_count=episode.step_count + 1, confidence=confidence)
        if episode.uses_surrogate:  # Only its first query is restricted to the mask.
            return replace(advanced, whole_image=True)
        has_stalled = confidence > self.stalled * episode.confidence
        is_finished = has_stalled and advanced.step_count >= min_steps
        if self._should_use_surrogate(evaluation, batch, query_count, has_stalled=has_stalled, is_finished=is_finished):
            whole_image = episode.whole_image or self._needs_whole_image(evaluation, batch.criterion)
            return Episode(whole_image=whole_image, uses_surrogate=True)
        if advanced.step_count < min_steps:
            return advanced
        if not episode.whole_image and self._needs_whole_image(evaluation, batch.criterion):
            return replace(advanced, step_count=0, whole_image=True)
        if has_stalled and episode.sub_policy_index + 1 < len(self.policy.sub_policies):
            return Episode(episode.sub_policy_index + 1)
        return advanced

    def _act(self, state: State, sub_policy_index: int) -> Tensor:
        assert self.policy
        return self.policy.act(state, torch.Generator(), sub_policy_index)

    def _step_policy(
        self, batch: AttackBatch, episodes: list[Episode], images: Tensor, predictions: Predictions
    ) -> Tensor:
        """Return a copy of `images` after one action of the agents, on those that the policy still attacks."""
        whole_image = batch.masks.new_tensor([episode.whole_image for episode in episodes]).view(-1, 1, 1, 1)
        uses_surrogate = batch.masks.new_tensor([episode.uses_surrogate for episode in episodes]).view(-1, 1, 1, 1)
        acting_batch = replace(batch, masks=(batch.masks | whole_image) & ~uses_surrogate)
        indices = [episode.sub_policy_index for episode in episodes]
        return step_agents(self._act, acting_batch, images, predictions, indices, self.policy_goal, RECEPTIVE_RADIUS)

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        assert batch.clean
        images, predictions = batch.images, batch.clean
        episodes = [Episode(confidence=value) for value in self._compute_confidences(batch, predictions).tolist()]
        searches = [
            SurrogateSearch(self.surrogate, batch.select([row]), self.policy_goal) if self.surrogate else None
            for row in range(len(batch))
        ]
        for query_count in itertools.count(1):
            images = self._step_policy(batch, episodes, images, predictions)
            for row, episode in enumerate(episodes):
                if not episode.uses_surrogate:
                    continue
                if (search := searches[row]) is None:
                    assert self.load_fallback
                    search = searches[row] = SurrogateSearch(
                        self.load_fallback(), batch.select([row]), self.policy_goal
                    )
                    search.record_query(images[[row]], predictions.select([row]))
                images[row] = search.propose_query(episode.whole_image)[0]

            response = yield BatchQuery(images)
            batch, previous_episodes = response.batch, select_rows(episodes, response.kept_rows)
            images, searches = images[response.kept_rows], select_rows(searches, response.kept_rows)
            for row, search in enumerate(searches):
                if search:
                    search.record_query(images[[row]], response.predictions.select([row]))
            confidences = self._compute_confidences(batch, response.predictions).tolist()
            episodes = [
                self._advance_episode(episode, confidence, evaluation, batch, query_count)
                for episode, confidence, evaluation in zip(
                    previous_episodes, confidences, response.evaluations, strict=True
                )
            ]
            assert batch.clean
            restarts = batch.masks.new_tensor([episode == Episode(episode.sub_policy_index) for episode in episodes])
            images = torch.where(restarts.view(-1, 1, 1, 1), batch.images, images)
            predictions = _select_where(restarts, batch.clean, response.predictions)


@dataclass(frozen=True)
class FloodingRLGC(RLGC):
    """A false-positive attack by the agents outside the mask. Its surrogate model also lowers the map in the mask."""

    name: str = "rlgc-flood"
    stalled: float = 0.9
    goal = Goal.UNTARGETED
    attacks_authentic = True
    policy_kind = "rlgc-flood"
    policy_goal = "flood"

    def _compute_confidences(self, batch: AttackBatch, predictions: Predictions) -> Tensor:
        """The detector's confidence that the authentic pixels are authentic, on a logarithmic scale."""
        authentic, (maps, scores) = ~batch.masks, predictions
        mean_probabilities = (maps * authentic).sum(IMAGE_DIMS) / authentic.sum(IMAGE_DIMS).clamp_min(1)
        confidences = -(mean_probabilities + 1e-9).log()
        return confidences if scores is None else confidences - (scores + 1e-9).log()


@dataclass(frozen=True)
class PaperRLGC(PolicyAttack):
    """The paper's agents sample their actions. As published they act everywhere, and after the repair in the mask."""

    name: str = "rlgc-paper"
    policy_kind = "rlgc-paper"
    single_image = True  # Each image samples from a generator of its own.

    def _sample_actions(self, state: State, generator: torch.Generator) -> Tensor:
        """An EfficientNet pools over its whole input, so it receives patches of its training size."""
        assert self.policy
        crop_size = self.policy.training.crop if self.policy.training and self.policy.config.encoder else None
        if crop_size is None:
            return self.policy.act(state, generator)
        patch_size = crop_size + -crop_size % PERIOD  # Periodic patterns stay in phase from patch to patch.
        height, width = state.image.shape[2:]
        padding = (0, -width % patch_size, 0, -height % patch_size)
        padded = F.pad(torch.cat([state.image, state.mask], 1), padding, mode="replicate")
        patches = F.unfold(padded, patch_size, stride=patch_size)[0].T.unflatten(1, (-1, patch_size, patch_size))
        images, masks = patches.split(3, 1)
        actions = self.policy.act(State(images, images, masks, masks), generator)
        folded = F.fold(actions.flatten(1).T[None], padded.shape[2:], patch_size, stride=patch_size)
        return folded[..., :height, :width]

    def run_batch(self, batch: AttackBatch) -> BatchQueries:
        assert batch.clean and self.policy
        generator = torch.Generator().manual_seed(int(batch.rngs[0].integers(2**62)))
        acting_batch = batch if self.policy.config.repair_period else replace(batch, masks=torch.ones_like(batch.masks))
        images, predictions = batch.images, batch.clean

        def act(state: State, sub_policy_index: int) -> Tensor:
            return self._sample_actions(state, generator)

        while True:
            images = step_agents(act, acting_batch, images, predictions, [0], "hide", OVERLAP)
            predictions = (yield BatchQuery(images)).predictions
