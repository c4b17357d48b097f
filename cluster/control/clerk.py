"""Takes changes in, and sees that the database has each before anyone is told that it was made.

While a server runs, the registry says what holds, and the database has a copy for the next start.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import ray

from podline.cluster.config.revision import Recipe
from podline.cluster.config.tenants import describe_tenant_changes
from podline.cluster.control import steering
from podline.cluster.control.changes import describe_changes, describe_tuning
from podline.cluster.control.checks import Checked, Given, Running, check
from podline.cluster.control.launch import Launch
from podline.cluster.control.view import Member
from podline.cluster.database.store import Database
from podline.cluster.replica.slices import free_chips
from podline.cluster.state.calls import (
    DATABASE_SECONDS,
    Apply,
    Commit,
    End,
    ReadUsage,
    Reply,
    ToController,
    Undo,
    WriteUsage,
)
from podline.cluster.state.catalog import REPLACING, Catalog, Config, RolloutState, StoredConfig
from podline.cluster.state.desired import DesiredState
from podline.cluster.state.registry import Registry
from podline.runner.errors import SetupError
from podline.workers.protocol.admin_tasks import AWAKE, AdapterTask
from podline.workers.protocol.link import Endpoint
from podline.workers.protocol.replica_messages import Refusal

logger = logging.getLogger("ray.serve")

_POLL_SECONDS, _BEAT_SECONDS = 0.1, 5


class Clerk:
    def __init__(self, launch: Launch, registry: Registry, database: Database) -> None:
        self._launch, self._registry, self._database = launch, registry, database
        self._recipes: dict[tuple[str, int], Recipe] = {}
        self._endpoint: Endpoint | None = None
        self.changing_catalog = threading.Lock()
        self._storing, self._checking = threading.Lock(), threading.Lock()
        self._is_behind = True  # The database may differ from the registry.
        self._has_ended = False

    def recipe(self, model: str, number: int) -> Recipe:
        if (recipe := self._recipes.get((model, number))) is None:
            recipe = self._recipes[model, number] = self._registry.recipe(model, number)
        return recipe

    def recipe_of(self, member: Member, catalog: Catalog) -> Recipe | None:
        outlines = listing.revisions.values() if (listing := catalog.listings.get(member.model)) else ()
        numbers = [each.number for each in outlines if each.build == member.build]
        return self.recipe(member.model, max(numbers)) if numbers else None

    def take_over(self, endpoint: Endpoint) -> None:
        """A server that is running needs no database for this."""
        if self._registry.has_tunings_without_database():
            raise SetupError(
                "Podline 0.1.0 has loaded adapters or weights into this application, and kept them in no "
                "database. Delete the application, deploy it again, and load them anew."
            )
        self._endpoint, catalog = endpoint, self._registry.catalog.read()
        self._database.owner = catalog.owner or secrets.token_hex(8)
        if catalog.settled.models:
            self._registry.catalog.amend(lambda now: replace(now, controller=endpoint))
        else:
            self._start()

    def run(self, closed: threading.Event) -> None:
        if self._registry.catalog.read().token != self._launch.token:
            self._roll_to_launch()
        due = 0.0
        while not closed.wait(_POLL_SECONDS):
            catalog = self._registry.catalog.value
            is_reached = catalog.rollout.is_under_way and catalog.rollout.is_reached
            if catalog.controller == self._endpoint and (
                time.monotonic() > due or (is_reached and not catalog.database_fault)
            ):
                with contextlib.suppress(Refusal, ray.exceptions.RayError):
                    self._keep_up()
                due = time.monotonic() + _BEAT_SECONDS

    def answer(self, call: ToController) -> Reply:
        match call:
            case Apply(content, folder, is_dry):
                with _holding(self._checking, 0, Refusal("Another config is being checked.", status=409)):
                    catalog = self._at_rest()
                    checked = self._check(content, folder or self._launch.folder, catalog)
                    return self._begin(checked, catalog.settled.number, is_dry=is_dry)
            case Undo():
                with _holding(self._checking, 0, Refusal("Another config is being checked.", status=409)):
                    return self._undo()
            case Commit():
                self._commit(call)
            case End():
                self.forget_run()
            case WriteUsage(ingress, rows):
                self._database.write_usage(ingress, rows)
            case ReadUsage(first, last, by_model):
                return Reply(usage=tuple(self._database.read_usage(first, last, by_model)))
        return Reply()

    def forget_run(self) -> None:
        with self._database_turn():
            self._database.forget_run()
            self._has_ended = True

    def _start(self) -> None:
        """After any end but an orderly one, the same launch comes back with what was last acknowledged."""
        launch = self._launch
        last_launch, stored = self._claim()
        recipes = launch.recipes or self._check(launch.config, launch.folder, Catalog()).recipes
        digest, number = launch.digest_with(recipes), stored.number + 1 if stored else 1
        recipes, notes = [each.numbered(number) for each in recipes], []
        config = StoredConfig(number, stored and stored.number, recipes, launch.config.tenants)
        if stored and last_launch == digest:
            renewed = [each.numbered(number, each) for each in stored.recipes]
            config = stored if renewed == stored.recipes else stored._replace(number=number, recipes=renewed)
            notes.append(f"An earlier run has not ended in order, so its config {stored.number} is back.")
        for recipe in config.recipes:
            desired = self._prepare(recipe, self._with_tuning(recipe, DesiredState()), is_new=True)
            if found := describe_tuning(desired.tuning):
                notes.append(f"{recipe.name} has {found} back.")
        notes += ["--fresh would discard that."] * bool(notes)
        bases = {(each.name, each.base) for each in config.recipes}
        for recipe in (
            each for each in (stored.recipes if stored else ()) if (each.name, each.base) not in bases
        ):
            if left := describe_tuning(self._database.tuning(recipe.name, recipe.base)):
                notes.append(f"{recipe.name} had {left}, on other files. `podline undo` brings them back.")
        for note in notes:
            logger.warning(note)
        first = Catalog(
            0, self._endpoint, self._database.owner, launch.token, is_restored=last_launch == digest
        )
        first = steering.begin(first, config.outlined(), notes, digest)
        self._registry.catalog.amend(lambda now: replace(first, serial=now.serial))

    def _claim(self) -> tuple[str, StoredConfig | None]:
        """Under Ray Serve nobody is there to try again, as after the loss of a head."""
        config = self._launch.config
        deadline = time.monotonic() + (0 if self._launch.is_commands else config.recovery_timeout)
        while True:
            try:
                return self._database.claim(config.fresh)
            except Refusal as refusal:
                if time.monotonic() > deadline:
                    raise SetupError(str(refusal)) from None
                logger.warning("%s", refusal)
                time.sleep(_BEAT_SECONDS)

    def _roll_to_launch(self) -> None:
        """`serve deploy` has brought it to a server that is running."""
        launch = self._launch
        with self._checking:
            catalog, digest = self._registry.catalog.read(), launch.digest_with(launch.recipes or [])
            try:
                checked = self._check(launch.config, launch.folder, catalog)
                self._begin(checked, catalog.settled.number, digest)
            except (SetupError, Refusal) as error:
                logger.error("The new config is refused, and the server stays as it was: %s", error)
                cause, self._is_behind = str(error), True
                self._amend(lambda now: replace(now, token=launch.token, launch=digest, refusal=cause))

    def _undo(self) -> Reply:
        catalog = self._registry.catalog.read()
        if catalog.rollout.state == RolloutState.ROLLING:
            with self._database_turn():  # or it might be acknowledged meanwhile
                if (catalog := self._registry.catalog.read()).rollout.state == RolloutState.ROLLING:
                    self._amend(lambda now: steering.undo(now, "It was undone before it had ended."))
                    number = catalog.rollout.goal.number
                    return Reply(
                        202,
                        rollout=number,
                        changes=(f"The roll-out of config {number} is called off.",),
                        is_called_off=True,
                    )
        previous = self._at_rest().settled.previous
        with self._database_turn():
            stored = previous and self._database.config(previous)
        if not stored:
            raise Refusal("There is no config before this one.", status=409)
        return self._begin(self._check(stored, None, catalog), stored.previous)

    def _at_rest(self) -> Catalog:
        if (rollout := (catalog := self._registry.catalog.read()).rollout).is_under_way:
            message = f"Config {rollout.goal.number} is still {rollout.state}."
            raise Refusal(f"{message} Wait for it, or call it off with `podline undo`.", status=409)
        return catalog

    def _check(self, given: Given, folder: str | None, catalog: Catalog) -> Checked:
        recipes = self._recipes_of(catalog.settled)
        desired = {name: self._registry.desired(name).read() for name in recipes}
        launch, has_tenants = self._launch, bool(catalog.settled.tenants)
        return check(given, folder, Running(launch.config, recipes, desired, launch.is_one_host, has_tenants))

    def _begin(self, checked: Checked, previous: int | None, launch: str = "", is_dry: bool = False) -> Reply:
        with self._database_turn():
            catalog = self._registry.catalog.read()
            number, old = catalog.rollout.goal.number + 1, self._recipes_of(catalog.settled)
            new = {each.name: each.numbered(number, old.get(each.name)) for each in checked.recipes}
            changed = [each for name, each in new.items() if each != old.get(name)]
            self._database.beat()
            desired = {
                each.name: self._with_tuning(each, self._registry.desired(each.name).read())
                for each in changed
            }
            chips = free_chips() if ray.cluster_resources().get("TPU") else None
            changes = describe_changes(old, new, desired, chips, not self._launch.is_one_host)
            changes += describe_tenant_changes(catalog.settled.tenants, checked.tenants)
            token = self._launch.token if launch else catalog.token
            if is_dry or not (changes or catalog.rollout.is_under_way):
                self._is_behind |= bool(launch)
                if launch:
                    ended = replace(catalog.rollout, launch="")  # Its failure is not this launch's.
                    self._amend(
                        lambda now: replace(now, token=token, launch=launch, refusal="", rollout=ended)
                    )
                return Reply(changes=tuple(changes + checked.notes))
            for recipe in changed:
                self._prepare(recipe, desired[recipe.name], is_new=recipe.name not in old)
            goal = StoredConfig(number, previous, list(new.values()), checked.tenants).outlined()
            changes += checked.notes
            self._amend(lambda now: replace(steering.begin(now, goal, changes, launch), token=token))
        logger.info("Rolling out config %d: %s", number, "; ".join(changes))
        return Reply(202, rollout=number, changes=tuple(changes))

    def _with_tuning(self, recipe: Recipe, desired: DesiredState) -> DesiredState:
        """With what the database has for the recipe's weights, unless those are in use already."""
        if recipe.base == desired.base or recipe.base in desired.other_bases:
            return desired
        stored = DesiredState(base=recipe.base, **self._database.tuning(recipe.name, recipe.base)._asdict())
        others = desired.other_bases | {recipe.base: stored.with_modules(recipe.adapters).tuning}
        return replace(desired, other_bases=others)

    def _prepare(self, recipe: Recipe, prepared: DesiredState, is_new: bool) -> DesiredState:
        """Puts into the registry what the revision's replicas and front ends will look for."""
        self._registry.put_recipe(recipe)
        self._recipes[recipe.name, recipe.number] = recipe

        def change(desired: DesiredState) -> DesiredState:
            desired = replace(desired, other_bases=prepared.other_bases | desired.other_bases)
            return replace(desired.on(recipe.base), pause=None, sleep=AWAKE) if is_new else desired

        return self._registry.desired(recipe.name).amend(change)

    def _keep_up(self) -> None:
        """Ends a roll-out that is reached, and otherwise only tells the database that the server lives."""
        with self._database_turn():
            catalog = self._registry.catalog.read()
            rollout = catalog.rollout
            is_ending = rollout.is_under_way and rollout.is_reached
            if is_ending and rollout.state == RolloutState.UNDOING:  # The database never heard of it.
                catalog, is_ending, self._is_behind = self._amend(steering.finish), False, True
            if not (is_ending or self._is_behind):
                self._database.beat()
                return
            ended = steering.finish(catalog) if is_ending else catalog
            recipes = self._recipes_of(ended.settled)

            def settle(name: str, desired: DesiredState) -> DesiredState:
                desired = desired.on(recipes[name].base).with_modules(recipes[name].adapters)
                listed = {each.base for each in catalog.listings[name].revisions.values()}
                return replace(
                    desired, other_bases={b: t for b, t in desired.other_bases.items() if b in listed}
                )

            cells = {name: self._registry.desired(name) for name in recipes}
            states = {
                name: settle(name, each.read()) if is_ending else each.read() for name, each in cells.items()
            }
            settled = ended.settled
            config = StoredConfig(settled.number, settled.previous, list(recipes.values()), settled.tenants)
            tunings = {(name, each.base): each.tuning for name, each in states.items()}
            self._database.save(tunings, config if ended.is_stored else None, ended.launch)
            if is_ending:
                for name, cell in cells.items():
                    cell.amend(lambda desired, name=name: settle(name, desired))  # type: ignore[misc]
                self._drop_unused_recipes(self._amend(steering.finish))
            self._is_behind = False

    def _commit(self, commit: Commit) -> None:
        model, base, task = commit

        def change(desired: DesiredState) -> DesiredState:
            if desired.base != base or self._registry.catalog.read().is_replacing(model):
                raise Refusal(REPLACING, status=409)
            if isinstance(task, str):
                if task not in desired.adapters:
                    raise Refusal(f"No adapter is named {task[:256]!r}.", status=404)
                return desired.without_adapter(task)
            if desired.proposals.get(task, 0) < time.time():
                raise Refusal("The ingress stalled, and lost its lock on this change.", status=503)
            return (
                desired.with_adapter(task)
                if isinstance(task, AdapterTask)
                else replace(desired, weights=task)
            )

        with self._database_turn():
            cell = self._registry.desired(model)
            tuning, was_behind, self._is_behind = change(cell.read()).tuning, self._is_behind, True
            self._database.save({(model, base): tuning})
            cell.amend(change)
            self._is_behind = was_behind

    @contextlib.contextmanager
    def _database_turn(self) -> Iterator[None]:
        """One change at a time, so that the database and the registry get them in the same order."""
        busy = Refusal("The database does not answer, so nothing has changed.", status=503)
        with _holding(self._storing, DATABASE_SECONDS, busy):
            if self._has_ended:
                raise Refusal("The server is stopping.", status=503)
            try:
                yield
            finally:
                fault = self._database.fault
                if fault != self._registry.catalog.value.database_fault:
                    self._amend(lambda now: replace(now, database_fault=fault))

    def _amend(self, change: Callable[[Catalog], Catalog]) -> Catalog:
        def as_leader(catalog: Catalog) -> Catalog:
            if catalog.controller != self._endpoint:
                raise Refusal("The controller is being replaced. Try again shortly.", status=503)
            return change(catalog)

        with self.changing_catalog:
            return self._registry.catalog.amend(as_leader)

    def _recipes_of(self, config: Config) -> Mapping[str, Recipe]:
        return {name: self.recipe(name, each.number) for name, each in config.models.items()}

    def _drop_unused_recipes(self, catalog: Catalog) -> None:
        for name, number in list(self._recipes):
            if name not in catalog.listings or number not in catalog.listings[name].revisions:
                self._registry.remove_recipe(name, number)
                del self._recipes[name, number]


@contextlib.contextmanager
def _holding(lock: threading.Lock, seconds: float, otherwise: Refusal) -> Iterator[None]:
    if not lock.acquire(timeout=seconds):
        raise otherwise
    try:
        yield
    finally:
        lock.release()
