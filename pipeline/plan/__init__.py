"""A chain, layouts and a budget in; tiles, a route and projected memory, or a refusal, out.

Nothing runs.
"""

from pipeline.plan.model import ROUTES, Plan, Problem, Resources, Route, RouteChoice, Setting
from pipeline.plan.search import make_plan

__all__ = [
    "ROUTES",
    "Plan",
    "Problem",
    "Resources",
    "Route",
    "RouteChoice",
    "Setting",
    "make_plan",
]
