"""The solvers' names, and the checks of what `Problem` and `solve` are given."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from cupyops.proximal.solvers.cg import LeastSquares
from cupyops.proximal.solvers.coils import PockChambolleForCoils
from cupyops.proximal.solvers.fista import Fista
from cupyops.proximal.solvers.machine import Machine
from cupyops.proximal.solvers.method import Method
from cupyops.proximal.solvers.mlem import Mlem
from cupyops.proximal.solvers.model import Model
from cupyops.proximal.solvers.penalty import Admm, HalfQuadraticSplitting
from cupyops.proximal.solvers.primal_dual import LinearizedAdmm, PockChambolle
from cupyops.runtime import checks

USUAL_MAX_ITERS = 5000

SOLVERS: dict[str, type[Method]] = {
    "pc": PockChambolle,
    "pock_chambolle": PockChambolle,
    "admm": Admm,
    "ladmm": LinearizedAdmm,
    "linearized_admm": LinearizedAdmm,
    "hqs": HalfQuadraticSplitting,
    "half_quadratic_splitting": HalfQuadraticSplitting,
    "cg": LeastSquares,
    "fista": Fista,
    "mlem": Mlem,
    "richardson_lucy": Mlem,
}

_ONLY_NONE = "metric", "convlog"  # ProxImaL's options that do more unless they are None

# These only pick ProxImaL's implementation.
IGNORED = (
    "implem",
    "try_diagonalize",
    "absorb",
    "merge",
    "try_split",
    "try_fast_norm",
    "scale",
    "scaled",
    "psi_fns",
    "omega_fns",
    "lin_solver",
    "lin_solver_options",
    "test_norm",
    "show_graph",
    *_ONLY_NONE,
)


class Stopping(NamedTuple):
    max_iters: int
    conv_check: int
    eps_abs: float
    eps_rel: float

    @property
    def can_converge(self) -> bool:
        return bool(self.eps_abs or self.eps_rel)

    def for_pc(self) -> "Stopping":
        """Return the stopping for "pc" after another method, which may need fewer iterations."""
        most = max(self.max_iters, USUAL_MAX_ITERS) if self.can_converge else self.max_iters
        return self._replace(max_iters=most, conv_check=PockChambolle.conv_check)

    def runs(self) -> Iterator[int]:
        """Yield the iterations up to each check."""
        for start in range(0, self.max_iters, self.conv_check):
            yield min(self.conv_check, self.max_iters - start)


def stopping(
    kind: type[Method],
    max_iters: float = USUAL_MAX_ITERS,
    conv_check: float | None = None,
    eps_abs: float = 0.0,
    eps_rel: float | None = None,
) -> Stopping:
    return Stopping(
        count("max_iters", max_iters, 0),
        count("conv_check", kind.conv_check if conv_check is None else conv_check, 1),
        checks.number("eps_abs", eps_abs, 0, checks.LARGEST),
        checks.number("eps_rel", kind.eps_rel if eps_rel is None else eps_rel, 0, checks.LARGEST),
    )


def stopping_among(kind: type[Method], given: Mapping[str, Any]) -> Stopping:
    """Return the stopping that a solve's keywords ask for, and leave the others alone."""
    return stopping(kind, **{name: given[name] for name in given.keys() & Stopping._fields})


def method_named(solver: str) -> type[Method]:
    checks.choice("solver", solver, tuple(SOLVERS))
    return SOLVERS[solver]


def method_for(solver: str, model: Model, steps: Mapping[str, float]) -> type[Method]:
    """Return the method that runs a solver on this model.

    With steps by hand, the multipliers start at 0 as in the textbook.
    """
    kind = SOLVERS[solver]
    has_coils = kind is PockChambolle and not steps and PockChambolleForCoils.suits(model)
    return PockChambolleForCoils if has_coils else kind


def best_for(model: Model, machine: Machine) -> str:
    """Return the most special method that takes a problem, or else the most robust one."""
    names = "cg", "fista", "mlem", "admm"
    return next(name for name in names if not SOLVERS[name].obstacle(model, machine))


def check_fits(solver: str, model: Model, machine: Machine) -> None:
    if obstacle := SOLVERS[solver].obstacle(model, machine):
        best = best_for(model, machine)
        others = f'"{best}" or ' if best != "admm" else ""
        raise ValueError(f'The solver {solver!r} {obstacle}. Use {others}"pc", which takes any.')


def unignored(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in _ONLY_NONE:
        if options.get(name) is not None:
            raise ValueError(
                f"{name} must be None. Use solve's callback, or problem.result.history."
            )
    return {name: value for name, value in options.items() if name not in IGNORED}


def steps_by_hand(solver: str, options: Mapping[str, Any]) -> dict[str, float]:
    """Check the step options, and return those that are not None."""
    allowed, steps = SOLVERS[solver].options, {}
    for name, value in unignored(options).items():
        if name not in allowed:
            owner = next((key for key, each in SOLVERS.items() if name in each.options), None)
            raise TypeError(
                f"{name} is not an option of the solver {solver!r}, whose steps are "
                f"{', '.join(allowed) or 'all chosen for you'}."
                f"{f' It belongs to {owner!r}.' if owner else ''}"
            )
        if value is not None:
            steps[name] = _step(name, value)
    if steps.get("rho_0", 0) > steps.get("rho_max", checks.LARGEST):
        raise ValueError(f"rho_0={steps['rho_0']:g} exceeds rho_max={steps['rho_max']:g}.")
    return steps


def count(name: str, value: Any, lowest: int) -> int:
    """Check a whole number, which may be written as 1e4."""
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())):
        raise TypeError(f"{name}={value!r} must be a whole number.")
    if value < lowest:
        raise ValueError(f"{name}={value!r} must be at least {lowest}.")
    return int(value)


def _step(name: str, value: Any) -> float:
    if name == "max_inner_iters":
        return count(name, value, 1)
    step = checks.number(name, value, 1 if name == "rho_scale" else 0, checks.LARGEST)
    if not step and name != "theta":
        raise ValueError(f"{name}=0 must be positive. Leave it out to have it chosen.")
    return step
