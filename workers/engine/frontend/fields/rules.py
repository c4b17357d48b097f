"""Rules that say what becomes of each field of a request. One that no rule names is refused."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from podline.workers.protocol.replica_messages import Refusal

type Body = dict[str, Any]


class Feature(Enum):
    """What only some servers have. Each value finishes the sentence that refuses a field."""

    PRIORITIES = "needs a server with --scheduling-policy priority"
    TOOL_PARSER = "needs a server with --enable-auto-tool-choice and --tool-call-parser"
    EXPERTS = "needs a server with --enable-return-routed-experts"
    IMAGES = "needs a model that reads images, and this one takes only text"
    DOCUMENTS = "needs a chat template that reads documents, and this model's does not"
    TEMPLATE = "is not supported for gpt-oss, whose prompts Harmony writes"
    HARMONY = "is only for gpt-oss, whose prompts Harmony writes"


class Server(NamedTuple):
    features: Container[Feature]
    template_names: Container[str] | None  # the words in its chat template, if those are known


class Objection(Exception):
    """Collects its place in the body on its way out, so that a good request pays for no paths."""

    def __init__(self, verdict: str, word: str | None = None, is_unknown: bool = False) -> None:
        self.verdict, self.word, self.is_unknown = verdict, word, is_unknown
        self.steps: list[str | int] = []  # from the inside out

    def refusal(self, route: str) -> Refusal:
        while isinstance(self.steps[0], int):  # A list's item goes by the list's name.
            del self.steps[0]
        name, *outer = (step[:100] if isinstance(step, str) else step for step in self.steps)
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in reversed(outer))[1:]
        subject = f"option {name!r}" if self.word is None else f"{name} {self.word[:100]!r}"
        subject += f" in {place}" if place else ""
        message = f"{route} has no {subject}." if self.is_unknown else f"The {subject} {self.verdict}."
        return Refusal(message, f"{place}.{name}" if place else str(name))


class Rule:
    def check(self, value: Any, server: Server) -> None:
        """Takes any value. vLLM goes on to check types and ranges."""


HONOURED = Rule()
NO_EFFECT = Rule()  # It is about billing, caches, speed or records, and never about the answer.


@dataclass(frozen=True, eq=False)
class Refused(Rule):
    advice: str = ""
    unless: Callable[[Any], bool] = lambda value: not value  # The value asks for what happens anyway.

    def check(self, value: Any, server: Server) -> None:
        if not self.unless(value):
            raise Objection(f"is not supported. {self.advice}".removesuffix(". "))


REFUSED = Refused()
REFUSED_EVEN_IF_EMPTY = Refused(unless=lambda value: False)


def only(neutral: Any) -> Refused:
    return Refused(unless=lambda value: value == neutral)


@dataclass(frozen=True, eq=False)
class Requires(Rule):
    feature: Feature
    rule: Rule = HONOURED
    unless: Callable[[Any], bool] = lambda value: not value

    def check(self, value: Any, server: Server) -> None:
        if self.feature in server.features:
            self.rule.check(value, server)
        elif not self.unless(value):
            raise Objection(self.feature.value)


class Nested(Rule):
    """Holds for an object, or for each item of a list, or of a batch of lists."""

    def check(self, value: Any, server: Server, depth: int = 0) -> None:
        if not isinstance(value, list):
            return self.check_one(value, server)
        if depth == 2:
            raise Objection("has too many levels of lists")
        if value and isinstance(value[0], int):  # Token ids have no fields, and there can be millions.
            return None
        for number, item in enumerate(value):
            try:
                self.check(item, server, depth + 1)
            except Objection as objection:
                objection.steps.append(number)
                raise
        return None

    def check_one(self, value: Any, server: Server) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Object(Nested):
    fields: Mapping[str, Rule]
    reaches_template: bool = False  # vLLM hands its other keys to the chat template.

    def check_one(self, value: Any, server: Server) -> None:
        for name, each in value.items() if isinstance(value, dict) else ():
            try:
                if each is None:
                    continue
                if rule := self.fields.get(name):
                    rule.check(each, server)
                elif not self.reaches_template:
                    raise Objection("", is_unknown=True)
                elif server.template_names is not None and name not in server.template_names:
                    raise Objection("is not read by this model's chat template")
            except Objection as objection:
                objection.steps.append(name)
                raise


@dataclass(frozen=True, eq=False)
class Variants(Nested):
    """A rule for each word that a field can be, or that an object can have as its `tag`."""

    rules: Mapping[str, Rule]
    tag: str = "type"
    untagged: str | Callable[[Body], str] | None = None  # what an object without the tag is taken for
    other: Rule | None = None  # for any other word
    takes_text: bool = False  # A string is then text, and not one of the words.

    def word_of(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return None if self.takes_text else value
        if (word := value.get(self.tag)) is not None:
            return word
        return (self.untagged(value) if callable(self.untagged) else self.untagged) or ""

    def check_one(self, value: Any, server: Server) -> None:
        if (word := self.word_of(value)) is None:
            return
        try:
            (self.rules.get(str(word)) or self.other or REFUSED_EVEN_IF_EMPTY).check(value, server)
        except Objection as objection:
            if not objection.steps and objection.word is None:  # It is to the variant, and not to a field.
                objection.word = str(word)
                if isinstance(value, dict):
                    objection.steps.append(self.tag)
            raise


def classed(honoured: str = "", no_effect: str = "", refused: str = "", **others: Rule) -> dict[str, Rule]:
    groups = (honoured, HONOURED), (no_effect, NO_EFFECT), (refused, REFUSED)
    return {name: rule for names, rule in groups for name in names.split()} | others


def fields(honoured: str = "", no_effect: str = "", refused: str = "", **others: Rule) -> Object:
    return Object(classed(honoured, no_effect, refused, **others))


def words(honoured: str = "", no_effect: str = "", refused: str = "", **others: Rule) -> Variants:
    return Variants(classed(honoured, no_effect, refused, **others))


class RouteRules(NamedTuple):
    """A step refuses fields that contradict each other, or puts one in a form that vLLM honours.

    It returns whether it has changed the body.
    """

    body: Object
    steps: tuple[Callable[[Body, Server], bool | None], ...] = ()


def objects_in(value: Any) -> Iterator[Body]:
    """Steps run before vLLM has checked any type, and leave a wrong one for it to report."""
    return (each for each in (value if isinstance(value, list) else ()) if isinstance(each, dict))


def refuse_beside(body: Body, neutral_values: Mapping[str, tuple[Any, ...]], reason: str) -> None:
    for name, neutral in neutral_values.items():
        if (value := body.get(name)) and value not in neutral:
            raise Refusal(f"The option {name!r} has no effect {reason}.", name)
