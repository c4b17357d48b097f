"""Questions to fit a draft model on, and others to judge it by. The two share no topic."""

_FORMS = (
    "Explain {} to a beginner.",
    "Write a short story about {}.",
    "What are the most important facts about {}?",
    "Give me some advice about {}.",
    "Write an email to a friend about {}.",
    "Why do people care about {}?",
)
_TOPICS = """
    volcanoes, gardening, chess, the moon, bread baking, electric cars, jazz, ancient Rome, sleep, bees,
    public libraries, running, climate, photography, saving money, the ocean, databases, dogs, trains, coffee,
    painting, vaccines, football, rainforests, learning French, job interviews, bridges, the internet,
    camping, poetry, solar power, dinosaurs, moving house, the violin, recycling, democracy, swimming, robots,
    tea, deserts, algebra, museums, cycling, friendship, earthquakes, cooking rice, the stock market, whales,
    meditation, maps, theatre, farming, airplanes, memory, winter, castles, programming, rivers, newspapers,
    cats, magnets, teamwork, festivals, chocolate, glaciers, sailing, owls, pottery, taxes, telescopes
"""
_HELD_OUT = 6


def _questions(topics: list[str]) -> list[str]:
    return [form.format(topic.strip()) for topic in topics for form in _FORMS]


FITTING_QUESTIONS = _questions(_TOPICS.split(",")[:-_HELD_OUT])
HELD_OUT_QUESTIONS = _questions(_TOPICS.split(",")[-_HELD_OUT:])
