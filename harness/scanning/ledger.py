"""The rows of a scan, as calls of sites come in. Each row keeps its worst call."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..core.arrays import floats_in
from ..core.dtypes import FORMATS
from ..core.errors import describe
from ..core.origins import Origin
from ..core.program import Program, plain_arithmetic
from ..core.records import SITE_LIMIT, Site
from ..recording.operators import dtype_of, instances, with_tensors
from . import faults
from .gathering import SiteCall
from .lineage import FirstOverflow
from .measuring import SiteProgram, TooLargeError
from .tracking import Tracker
from .verdicts import judged

UNFUSING = "To see the step, scan again after torch.backends.mha.set_fastpath_enabled(False)."
_GRAVITY = {"pass": 0, "untested": 1, "fail": 2}


class Ledger:
    def __init__(self, dtype: str | None) -> None:
        """With no `dtype`, each site has its own narrowest."""
        self.dtype = dtype
        self.rows: dict[tuple[str, str, str], Site] = {}
        self._reported: set[FirstOverflow] = set()

    def add(self, call: SiteCall, tracker: Tracker) -> None:
        steps = Program([call.scores, *call.results]).steps
        dtypes = [FORMATS[each.dtype] for each in steps if each.varies and each.dtype in FORMATS]
        dtype = min(dtypes, key=lambda each: each.precision, default=FORMATS["float32"]).name
        site = self._blank(call.module, call.origin, call.described(), dtype)
        site = replace(site, shape=call.scores.shape, calls=call.calls)
        overflow = next(filter(None, (each.overflow for each in call.results.values())), None)
        if overflow and (overflow.given or set(steps).isdisjoint(overflow.steps)):
            return self._enter(self._spoilt(site, overflow))
        if overflow:
            self._reported.add(overflow)
        known = self.rows.get(_key(site))
        if known and (not call.results or known.verdict == "fail"):
            self.rows[_key(site)] = replace(known, calls=known.calls + site.calls)
            return None
        try:
            with plain_arithmetic():
                site = judged(
                    site, SiteProgram(call, tracker.lineage.shortcuts), tracker, bool(overflow)
                )
        except TooLargeError:
            site = replace(site, symptom="its rows can't be judged apart, and it is too large")
        except Exception as error:  # the model must run on
            site = replace(site, symptom=f"it can't be run again in float64: {describe(error)}")
        if overflow and site.verdict == "untested":
            self._reported.discard(overflow)
            self.spread(overflow)
        return self._enter(site)

    def _blank(self, module: str, origin: Origin, kind: str, dtype: str) -> Site:
        return Site(module, origin.place, kind, self.dtype or dtype, site_line=origin.place)

    def _enter(self, site: Site) -> None:
        known = self.rows.get(_key(site))
        if known:
            worst = max(known, site, key=lambda each: _GRAVITY[each.verdict])
            most = ("largest_score", "error", "input_error", "masked_mass")
            figures: dict[str, Any] = {
                name: float(np.fmax(getattr(known, name), getattr(site, name))) for name in most
            }
            headroom = float(np.fmin(known.headroom, site.headroom))
            site = replace(worst, calls=known.calls + site.calls, headroom=headroom, **figures)
        self.rows[_key(site)] = site

    def _spoilt(self, site: Site, overflow: FirstOverflow) -> Site:
        self.spread(overflow)
        source = overflow.module or "the model"
        if overflow.given:
            source = "the model's own inputs or weights"
        return replace(site, symptom=f"its input holds NaN or an infinity, from {source}")

    def spread(self, overflow: FirstOverflow) -> None:
        """It has reached a site or a result. If it arose in no site, it gets a row of its own."""
        if overflow in self._reported:
            return
        self._reported.add(overflow)
        origin, name = overflow.origin, faults.words(overflow.origin, overflow.name)
        site = self._blank(overflow.module, origin, "overflow", overflow.dtype)
        if overflow.given:
            return self._enter(replace(site, symptom=f"{name} is given NaN or an infinity"))
        symptom = f"{name} is the first step to give NaN or an infinity, and it is in no softmax"
        remedy = "Keep that step's values in range, or give it a dtype with a wider range."
        return self._enter(
            faults.blamed(replace(site, error=math.inf), origin, "overflow", symptom, remedy)
        )

    def unseen(self, module: str, origin: Origin, why: str) -> None:
        site = self._blank(module, origin, "unseen", "")
        advice = "To judge that, pass a plain model as --against"
        self._enter(replace(site, symptom=f"{why}, which the scan can't see into. {advice}"))

    def fused_layer(
        self,
        module: str,
        origin: Origin,
        operator: Any,
        args: Any,
        kwargs: Any,
        got: torch.Tensor,
        earlier: FirstOverflow | None,
    ) -> FirstOverflow | None:
        """Only its result can be judged. Returns the source of any NaN in that."""
        site = self._blank(module, origin, "attention", dtype_of(got))
        if earlier:
            self._enter(self._spoilt(site, earlier))
            return earlier
        args, kwargs = with_tensors(lambda x: floats_in(x, "float64"), [args, kwargs])
        true = instances(torch.Tensor, operator(*args, **kwargs))[0]
        got, true = (x.to_padded_tensor(0) if x.is_nested else x for x in (got, true))
        error = float(((got - true).abs().sum() / true.abs().sum()).nan_to_num(math.inf, math.inf))
        empty = got.isnan().any() and true.isnan().any()
        site = replace(site, error=error, shape=tuple(got.shape), verdict="pass")
        symptom = f"PyTorch's fused layer {faults.off(error)}"
        if empty:
            symptom += ", as a row has every key masked"
            site = faults.blamed(site, origin, "masking", symptom, faults.EMPTY_ROW)
        elif error > SITE_LIMIT:
            cause = "overflow" if error == math.inf else "low-precision"
            site = faults.blamed(site, origin, cause, symptom, UNFUSING)
        self._enter(site)
        overflow = FirstOverflow(module, "fused layer", site.dtype, origin, (), False)
        self._reported.add(overflow)
        return overflow if error == math.inf else None


def _key(site: Site) -> tuple[str, str, str]:
    return site.module, site.site_line, site.kind
