"""Turns the formulas of a volume's pixel into those of a plane that moves along one axis.

Each value gets a lag: it is computed for the plane that lies so many behind the newest. A neighbour
on that axis is then the same thread's value from an earlier step, and needs no halo.
"""

from dataclasses import replace

from cupyops.compiler.emit.indices import Atom, Derived, Index
from cupyops.compiler.emit.ir import (
    Kept,
    Load,
    Named,
    Neighbour,
    Operation,
    Place,
    Select,
    Store,
    Value,
    operands,
)
from cupyops.compiler.emit.sizes import Shape
from cupyops.compiler.emit.stages import COMMON, FIXED, Stages


class Stream:
    """One turn on a plane, as `stages`. Its results lie `lag` planes behind its inputs.

    A turn starts from the `inputs`, which the first gets from memory and each other from the turn
    before it. The rest of what it reads is `earlier`: its own values from the step before.
    """

    def __init__(self, volume: Stages, axis: int) -> None:
        self.volume, self.axis, formulas = volume, axis, volume.formulas
        self.inputs = {value: Kept() for value in volume.of(FIXED) if volume.is_held(value)}
        self.earlier: dict[Kept, Value] = {}  # each with its value at the next step
        self.passed: dict[Kept, Value] = {}  # each input with its value in the next turn
        self.lags: dict[Value, int] = {}  # of the values that are stored or summed

        self._lags = self._choose_lags()
        self.lag = max(self._lags.get(value, 0) for value in volume.results)
        self.span = volume.reach[0][axis] + self.lag  # the steps by which a turn lengthens a run
        newest, lags = formulas.coordinates[axis], range(1, max(self._lags.values()) + 1)
        self.planes = [newest, *[replace(newest, name=f"{newest.name}_lag{n}") for n in lags]]
        self._values: dict[tuple[Value, int], Value] = {(v, 0): k for v, k in self.inputs.items()}
        self._neighbours: dict[tuple[Value, Shape], Value] = {}
        for value in volume.values:
            if volume.stage[value] >= 0:
                self._values[value, self._lags[value]] = self._moved(value, self._lags[value])

        stores, summands = {}, []
        if volume.repeat:
            following = {load: formulas.stores[store] for load, store in formulas.state.items()}
            for value, kept in self.inputs.items():
                self.passed[kept] = self._at(following.get(value, value), self.lag)
        else:
            stores = {self._store(s, v): self._result(v) for s, v in formulas.stores.items()}
            summands = [(k, self._result(value)) for k, value in formulas.summands]
        known = formulas.names | {v: v.source.name for v in volume.values if isinstance(v, Load)}
        names = {new: known[old] for (old, _), new in self._values.items() if old in known}
        plane = formulas._replace(stores=stores, summands=summands, state={}, names=known | names)
        self.stages = Stages(plane, False, [*self.passed.values(), *self.earlier.values()])

    def _choose_lags(self) -> dict[Value, int]:
        """A result is computed as early as it can be. Any other value waits for its first use, so
        that few are held from one step to the next."""
        volume, lags = self.volume, dict.fromkeys(self.inputs, 0)
        computed = [value for value in volume.values if volume.stage[value] >= 0]
        for value in computed:
            latest = max((lags.get(each, 0) for each in operands(value)), default=0)
            lags[value] = max(latest + self._ahead(value), 0)
        for value in reversed(computed):
            if value not in volume.results:
                lags[value] = min(lags[user] - self._ahead(user) for user in volume.users[value])
        return lags

    def _ahead(self, value: Value) -> int:
        """Return by how many planes a value's operands lie ahead of it."""
        return value.offset[self.axis] if isinstance(value, Neighbour) else 0

    def _at(self, value: Value, lag: int) -> Value:
        """Return a value of the volume for the plane at a lag, which is no less than its own."""
        if self.volume.stage[value] == COMMON:
            return value
        if (value, lag) not in self._values:
            kept = self._values[value, lag] = Kept()
            self.earlier[kept] = self._at(value, lag - 1)
        return self._values[value, lag]

    def _moved(self, value: Value, lag: int) -> Value:
        """Return the formula of a value on the plane at a lag."""
        new = tuple(self._at(each, lag - self._ahead(value)) for each in operands(value))
        match value:
            case Neighbour(_, offset):
                aside = tuple(0 if axis == self.axis else d for axis, d in enumerate(offset))
                read = Neighbour(new[0], aside) if any(aside) else new[0]
                return self._neighbours.setdefault((new[0], aside), read)
            case Select(conditions):
                tests = [
                    each._replace(subject=self._index(each.subject, lag)) for each in conditions
                ]
                return Select((*tests,), *new)
            case Load(source, place):
                return Load(source, self._place(place, lag))
        assert isinstance(value, Operation)
        return replace(value, operands=new)

    def _result(self, value: Value) -> Value:
        """Return a result under a name of its own, since one value may serve at two lags."""
        lag = self._lags.get(value, 0)
        self.lags[result := Named("result", self._at(value, lag))] = lag
        return result

    def _store(self, store: Store, value: Value) -> Store:
        return Store(store.target, self._place(store.place, self._lags.get(value, 0)))

    def _place(self, place: Place, lag: int) -> Place:
        return place._replace(point=tuple(self._index(index, lag) for index in place.point))

    def _index(self, index: Index, lag: int) -> Index:
        return Index(tuple((self._atom(atom, lag), k) for atom, k in index.terms), index.constant)

    def _atom(self, atom: Atom, lag: int) -> Atom:
        if isinstance(atom, Derived):
            return replace(atom, arguments=tuple(self._index(i, lag) for i in atom.arguments))
        return self.planes[lag] if atom is self.planes[0] else atom
