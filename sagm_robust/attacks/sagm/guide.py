"""Another model's gradient as SAGM's starting belief, with a weight fitted to the answers."""

import torch
from torch import Tensor

from sagm_robust.attacks.sagm.breeding import rms_one
from sagm_robust.attacks.sagm.canvas import Canvas
from sagm_robust.attacks.steps import cosine
from sagm_robust.attacks.walkers import Walkers
from sagm_robust.core.errors import InputError
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.region import Region
from sagm_robust.core.scorer import Model, Scorer
from sagm_robust.core.threat import Threat, per_image, unit
from .knobs import P


class Guide:
    """`state.hint` is the prior's way downhill, and `state.weight` how far the model agrees."""

    def __init__(self, prior: Model, oracle: Oracle, canvas: Canvas) -> None:
        self.oracle, self.canvas, self.draws = oracle, canvas, oracle.draws.fork("prior")
        self.scorer = Scorer(prior)

    def opening(self, state: Walkers) -> Tensor:
        """The first query: an example that fools the prior, if it carries over."""
        threat, delta = self.oracle.threat, torch.zeros_like(state.clean)
        velocity = torch.zeros_like(delta)
        state.hint = torch.zeros_like(state.delta)
        for step in range(P.tsteps):
            gradient = self._downhill(state, delta)
            velocity.add_(unit(gradient, "l2"))
            delta += P.tstep * per_image(state.radii, delta) * threat.steepest(velocity)
            delta = (threat.shrink(delta, state.radii) + state.clean).clamp_(0, 1) - state.clean
        state.agreement, state.evidence = (torch.zeros_like(state.radii) for _ in range(2))
        state.weight = torch.zeros_like(state.radii)
        return state.clean + delta

    def refresh(self, state: Walkers) -> None:
        self._downhill(state, state.images - state.clean)

    def blend(self, state: Walkers, downhill: Tensor) -> Tensor:
        return downhill + P.gw*state.weight[:, None] * state.hint

    def weigh(self, state: Walkers, trial: Walkers, gains: Tensor) -> None:
        """Least squares of the gains that came true on those that the prior promised."""
        promised = (state.hint * trial.step).sum(1)
        state.agreement += promised * gains / trial.variance
        state.evidence += promised**2 / trial.variance
        state.weight = (state.agreement / (state.evidence + P.bv*state.levels[:, -1].exp() + 1e-20)).relu_()

    def _downhill(self, state: Walkers, delta: Tensor) -> Tensor:
        """The gradient at a jittered point. Averaged over such points, it transfers better."""
        rows, threat = state.rows, self.oracle.threat
        noise = threat.steepest(self.draws.normal(rows, *delta.shape[1:]).to(delta))
        images = state.clean + delta * (1-P.gkeep*self.draws.uniform(rows,*[1]*(delta.ndim-1))) + P.jit * per_image(state.radii, noise) * noise
        weights = self.oracle.goal.pressure(state.logits.gather(1,state.classes[:,1:]) - state.logits.gather(1,state.classes[:,:1]))
        if P.soft==2 or (P.soft==1 and not state.losses.isfinite().any()): weights=None
        parts=[]
        for i in torch.arange(len(rows)).split(self.oracle.batch_size):
          with torch.enable_grad():
            x=images[i].clamp(0,1).requires_grad_()
            z=self.scorer(x)
            if weights is None: l=-self.oracle.goal[rows[i]].soft_margin(z)
            else:
                z=z.gather(1,state.classes[i]); l=((z[:,1:]-z[:,:1])*weights[i])
            parts.append(torch.autograd.grad(l.sum(),x)[0])
        gradient=torch.cat(parts)
        state.hint.lerp_(self.canvas.pooled(gradient)*(gradient[0].numel()/self.canvas.size), 1-P.mu)
        return gradient
