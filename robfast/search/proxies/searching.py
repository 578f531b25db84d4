"""A search model that climbs a proxy, while the user's own model judges every step."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from robfast.core.threat import Threat
from robfast.model.stand_ins import through
from robfast.search.proxies.contest import unless_failing, winners
from robfast.search.proxies.finding import find_proxies
from robfast.search.proxies.forms import Proxy
from robfast.search.readying import calibration_of
from robfast.search.search_model import SearchModel
from robfast.search.smoothing import SmoothedForm, SmoothedModel


@dataclass(frozen=True, kw_only=True, eq=False)
class ProxySearch(SearchModel):
    """`exact` is the proxy. The outputs are the user's model's, with the proxy's gradient. For a
    classifier the proxy's own scores follow them, as those from before a squash would."""

    proxy: Proxy

    @property
    def has_own_gradient(self) -> bool:
        return False

    @property
    def is_squashed(self) -> bool:
        return self.judge.objective.has_classes

    def form(self, is_exact: bool) -> SmoothedForm:
        return self.outputs

    def unsquashed(self, images: Tensor) -> Tensor:
        return self.outputs(images, images.new_zeros(len(images)))

    def outputs(self, images: Tensor, widths: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            own_outputs = self.judge.model(images.detach().clone()).float()
        if not (images.requires_grad or self.is_squashed):
            return own_outputs
        scores = self.exact(images, widths)[:, -self.judge.classes :].float()
        outputs = through(own_outputs, scores)
        return torch.cat([outputs, scores], 1) if self.is_squashed else outputs


def proxy_search(first: SearchModel, proxy: Proxy, threat: Threat, seed: int) -> ProxySearch:
    calibration = calibration_of(first.judge, proxy.scores, threat, seed)
    return ProxySearch(
        judge=first.judge,
        exact=SmoothedModel(proxy.scores, calibration.smoothing),
        calibration=calibration,
        proxy=proxy,
    )


def proxy_searches(first: SearchModel, threat: Threat, seed: int) -> Iterator[ProxySearch]:
    """Those that add to the `first` search, the strongest first."""
    proxies = find_proxies(first, threat)
    for proxy in winners(first, threat, proxies) if proxies else ():
        search = unless_failing(partial(proxy_search, first, proxy, threat, seed))
        if search:
            yield search
