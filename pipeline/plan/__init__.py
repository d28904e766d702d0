"""The planner. It fuses a graph into passes, and chooses tiles that fit in memory. Nothing runs."""

from pipeline.plan.model import ROUTES, PassPlan, Plan, Route, RouteChoice, Setting
from pipeline.plan.passes import Level, Pass, Resources, Target, fused
from pipeline.plan.planner import make_plan
from pipeline.plan.search import plan_pass

__all__ = [
    "ROUTES",
    "Level",
    "Pass",
    "PassPlan",
    "Plan",
    "Resources",
    "Route",
    "RouteChoice",
    "Setting",
    "Target",
    "fused",
    "make_plan",
    "plan_pass",
]
